"""`lorapipe data`, and the short form that training prints."""

import io
import json
import logging

import pytest
from rich.console import Console

from lorapipe.cli import build_parser
from lorapipe.dataloader import PipelineDataLoader, audit, print_samples, print_summary
from lorapipe.errors import UserError
from tests.dataloader.support import chat
from tests.support.runs import write_config

HOSTILE = "[red]x[/blue] \x1b[2J\x1b]0;title\x07\x9b\r\u202e"
ROWS = [chat("Q", "A"), chat("Q", "A" * 90), chat("Q" * 90, "A"), chat("Q2", HOSTILE)]


@pytest.fixture
def command(space, capsys):
    def command(config, *flags):
        paths = {"model": space.model, "output_dir": space.folder / "runs", "cache_dir": space.folder / "cache"}
        path = write_config(space.folder / "config.toml", paths | config)
        args = build_parser().parse_args(["data", "--config", str(path), *map(str, flags)])
        assert args.run(args) == 0
        return capsys.readouterr().out

    return command


def test_the_audit_shows_statistics_faults_and_samples(space, command):
    config = {
        "datasets": [space.entry(ROWS, name="talk", sequence_len=80)],
        "eval_datasets": [space.entry(ROWS[:1], name="check")],
        "batch_size_tokens": 100,
    }
    output = command(config, "--debug_dataset", 3)
    for line in (
        "talk: 3 rows, 160 tokens, 61% trained, longest 80",
        "truncated: 1",
        "dropped, no trained token within sequence_len = 80: 1",
        "replies without a stop token: 1",
        "rows shared with eval set check: 1",
        "check (eval): 1 row, 23 tokens",
        "steps per epoch: 2",
        "packing efficiency: ",
        "talk, row 4:",
        "assistant\n[[A<|im_end|>]]\n",
        r"[[[red]x[/blue] \x1b[2J\x1b]0;title\x07\x9b\r\u202e<|im_end|>]]",
    ):
        assert line in output
    assert sum(line.endswith("#") for line in output.splitlines()) == 4
    assert not (space.folder / "runs").exists()


def test_the_dump_holds_the_training_rows_and_can_be_trained_on(space, command):
    pairs = [{"prompt": f"Q{number}", "chosen": "A", "rejected": "BB"} for number in range(5)]
    entry, dump = space.entry(pairs, name="pairs", eval_size=1), space.folder / "out/dump.jsonl"
    command({"datasets": [entry]}, "--dump", dump)
    rows = [json.loads(line) for line in dump.read_text().splitlines()]
    assert [row["dataset"] for row in rows] == ["pairs"] * 4
    assert rows[0]["labels"][-4:] == [-100, *rows[0]["input_ids"][-3:-1], -100]
    original, dumped = (space.mix(each, rl={"method": "dpo"}) for each in (entry, space.entry(dump)))
    assert original.fingerprint == dumped.fingerprint
    with pytest.raises(UserError, match="would overwrite"):
        command({"datasets": [entry]}, "--dump", entry["dataset_path"])


def test_a_dump_does_not_overwrite_a_file_of_a_datasets_folder(space, command):
    file = space.write("folder/a.jsonl", ROWS[:1])
    before = file.read_bytes()
    with pytest.raises(UserError, match="would overwrite"):
        command({"datasets": [space.entry(file.parent)]}, "--dump", str(file))
    assert file.read_bytes() == before


def test_a_terminal_gets_colour_and_no_escape_code_from_the_data(space, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        audit, "console", Console(file=screen, force_terminal=True, color_system="standard", no_color=False)
    )
    data = space.prepare(ROWS[3:])
    print_samples(data, space.tokenizer, 1)
    assert "\x1b[32m[red]x[/blue] \\x1b[2J" in screen.getvalue()
    assert not any(code in screen.getvalue() for code in ("\x1b[2J", "\x07", "\x9b", "\r", "\u202e"))


def test_errors_carry_no_escape_code_from_the_data(space):
    for row in ({HOSTILE: "a"}, {"messages": [{"role": HOSTILE, "content": "a"}]}):
        with pytest.raises(UserError) as refusal:
            space.prepare([row])
        assert str(refusal.value).replace("\n", "").isprintable()


def test_the_short_form_warns_of_faults_only(space, caplog):
    entries = [space.entry(ROWS, name="long", sequence_len=80), space.entry(ROWS[:1], name="fine")]
    data = space.mix(*entries)
    with caplog.at_level(logging.INFO, "lorapipe"):
        print_summary(data, PipelineDataLoader(data.train, space.config(*entries), micro_batches_per_step=3))
    (warning,) = (record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    assert warning.startswith("long: truncated: 1; dropped")
    assert "fine: 1 row, 23 tokens" in caplog.text
    assert "steps per epoch: 2" in caplog.text
