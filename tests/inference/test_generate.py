"""`lorapipe generate` and `lorapipe.generate`: exports, interruptions and bad input."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import lorapipe
from lorapipe.cli import main
from lorapipe.inference.output_file import OutputFile
from tests.support.oracle import load_model, make_rows, save_adapter
from tests.support.replies import GREEDY, PROMPTS, generate, printed, read_rows, run_generate, stock_replies
from tests.support.runs import train, write_config, write_rows
from tests.support.tiny import save_tiny_model

QUESTIONS = [{"prompt": "Count to 9."}, {"prompt": "Why?"}]


def last_samples(run):
    return [{key: row[key] for key in row if key != "step"} for row in read_rows(run.folder / "samples.jsonl")[-2:]]


def test_an_export_that_has_left_its_run_answers_as_the_run_did(trained, tmp_path):
    moved = shutil.copytree(trained.folder / "final", tmp_path / "moved")
    flags = ["--adapter", moved, "--set", "sampling.temperature=0", "--set", "sampling.max_new_tokens=10"]
    run_generate(tmp_path, None, QUESTIONS, *flags, ranks=2)
    assert read_rows(tmp_path / "replies.jsonl") == last_samples(trained)


def test_from_python_an_export_has_its_runs_settings(trained, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    replies = lorapipe.generate(trained.folder / "final", ["Count to 9.", [{"role": "user", "content": "Why?"}]])
    assert replies == [row["completion"] for row in last_samples(trained)]
    with pytest.raises(lorapipe.UserError, match=r"is not a folder with an adapter_config\.json\. These are: .*final"):
        lorapipe.generate(trained.folder, ["Why?"])
    with pytest.raises(lorapipe.UserError, match="a list of prompts"):
        lorapipe.generate(trained.folder / "final", "Why?")


def test_the_export_of_a_full_fine_tune_is_the_model(llama, tmp_path):
    data = [{"dataset_path": write_rows(tmp_path / "rows.jsonl", make_rows())}]
    run = train(tmp_path, {"model": llama, "datasets": data, "full_fine_tune": True, "optimizer": {"lr": 0.01}})
    flags = [
        "--adapter",
        run.folder / "final",
        "--set",
        "sampling.temperature=0",
        "--set",
        "sampling.max_new_tokens=14",
    ]
    assert generate(tmp_path / "generate", None, *flags) == stock_replies(load_model(run.folder / "final"))


def signal_after_five_replies(number):
    add, added = OutputFile.add, []

    def add_and_signal(self, reply):
        add(self, reply)
        added.append(reply)
        if len(added) == 5:
            os.kill(os.getpid(), number)

    OutputFile.add = add_and_signal


@pytest.mark.parametrize(("number", "stages"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_an_interruption_leaves_whole_rows_and_the_same_command_goes_on(llama, tmp_path, number, stages):
    config = {"model": llama, "pipeline_stages": stages, "sampling": GREEDY | {"batch_size": 2}}
    rows, output = [{"input_ids": prompt} for prompt in PROMPTS], tmp_path / "replies.jsonl"
    expected = stock_replies(load_model(llama))
    run = run_generate(tmp_path, config, rows, prepare=partial(signal_after_five_replies, number), check=False)
    assert all(run.statuses)
    assert ("The same command goes on" in run.output) == (number == signal.SIGINT)
    written = [row["completion_ids"] for row in read_rows(output)]
    assert 4 <= len(written) < len(rows)
    assert written == expected[: len(written)]

    if number == signal.SIGKILL:
        other = run_generate(tmp_path, config | {"seed": 1}, rows, check=False)
        assert "holds the unfinished replies to other prompts or settings" in other.output
    assert "Going on from the" in printed(run_generate(tmp_path, config, rows))
    assert [row["completion_ids"] for row in read_rows(output)] == expected
    assert not list(tmp_path.glob("*.partial"))


def test_a_named_pipe_gets_every_row(llama, tmp_path):
    os.mkfifo(tmp_path / "replies.jsonl")
    with ThreadPoolExecutor() as pool:
        text = pool.submit((tmp_path / "replies.jsonl").read_text)
        run_generate(tmp_path, {"model": llama, "sampling": GREEDY}, [{"prompt": "日本\u2028"}] * 9)
    assert [line[:22] for line in text.result().splitlines()] == ['{"prompt": "日本\\u2028",'] * 9


def refusal(folder, config, rows, *flags):
    run = run_generate(folder, config, rows, *flags, check=False)
    assert set(run.statuses) == {2}
    assert run.output.count("error:") == 1
    assert "Loading" not in printed(run)
    assert not (folder / "replies.jsonl").exists()
    return run.output


def test_an_adapter_of_another_model_is_refused_before_loading(llama, tmp_path):
    for name, change, message in (
        ("same shapes", {"initializer_range": 0.2}, "was trained on"),
        ("moved, and narrower", {"intermediate_size": 96}, "does not fit this model"),
    ):
        other = save_tiny_model(tmp_path / name / "model", **change)
        adapter = save_adapter(other, tmp_path / name / "adapter")
        if "moved" in name:
            shutil.rmtree(other)
        assert message in refusal(tmp_path / name, {"model": llama}, QUESTIONS, "--adapter", adapter)


@pytest.mark.parametrize(
    ("keys", "prompt", "message"),
    [
        ({"pipeline_stages": 2}, "y" * 600, "line 1: the prompt leaves no room"),
        ({"sampling": {"cache_gib": 1e-5}}, "Why?", "cache_gib = 1e-05 is too little for a row of"),
        ({"gpu_memory_gib": 1e-4}, "Why?", "The model does not fit"),
        ({"zero_stage": 3}, "Why?", "zero_stage = 3 keeps no layer whole"),
    ],
)
def test_what_cannot_work_is_refused_before_loading(llama, tmp_path, keys, prompt, message):
    assert message in refusal(tmp_path, {"model": llama, **keys}, [{"prompt": prompt}])


def test_mistakes_in_the_flags_are_named(llama, tmp_path, capsys):
    config, prompts = write_config(tmp_path / "c.toml", {"model": llama}), write_rows(tmp_path / "p.jsonl", QUESTIONS)
    for flags, message in (
        (["--prompts", prompts, "--output", tmp_path / "o"], "Give --config, or an export"),
        (["--config", config, "--prompts", tmp_path / "q.jsonl", "--output", tmp_path / "o"], "no such file"),
        (["--config", config, "--prompts", prompts, "--output", prompts], "would overwrite an input"),
        (["--config", config, "--prompts", tmp_path, "--output", tmp_path / "o"], "or become one"),
        (["--config", config, "--prompts", tmp_path / "*.jsonl", "--output", prompts], "would overwrite an input"),
        (["--config", config, "--prompts", prompts, "--output", "."], "is a folder"),
    ):
        assert main(["generate", *map(str, flags)]) == 2
        assert message in capsys.readouterr().err
