"""No file of a folder is left out or taken in unseen."""

import logging
import os

import datasets
import pytest

from lorapipe.dataloader import PipelineDataLoader, audit, print_audit, print_summary
from lorapipe.errors import UserError
from tests.dataloader.reading import reader_of, rows_of
from tests.dataloader.support import chat, report_of


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"text": "a"}\n')
    return folder


def show(printer, space, data):
    config = space.config(space.entry("unused"))
    printer(data, PipelineDataLoader(data.train, config, micro_batches_per_step=1))


@pytest.mark.parametrize(
    ("read", "left_out", "split"),
    [
        (["Last Train.txt", "Rain.txt", "The Test.txt"], [], None),
        (["Last Train.txt", "Rain.txt"], [], "train"),
        (["Last Train.md", "The Test.md"], [], None),
        (["dev-diary.txt", "last_train.txt", "rain.txt"], [], None),
        (["Night Train/1.txt", "Test Pilots/1.txt"], [], None),
        (["contest.jsonl", "latest.jsonl", "restrain.jsonl"], [], None),
        (["extra.jsonl", "train.jsonl"], [], None),
        (["test-0.jsonl", "test-1.jsonl"], [], None),
        (["train.txt"], ["valid.txt"], None),
        (["wiki.train.txt"], ["wiki.test.txt"], None),
        (["train/Last Test.txt", "train/Rain.txt"], ["test/Last Train.txt"], None),
        (["Training Set.csv"], ["Testing Set.csv"], None),
        (["trainset.jsonl"], ["devData.jsonl", "held-out.jsonl"], None),
        (["math_eval_train.jsonl"], ["math_eval_test.jsonl"], None),
        (["data/train-00000-of-00001.jsonl.gz"], ["data/validation-00000-of-00001.jsonl.gz"], None),
        (["train.jsonl"], ["README.md", "metadata.json", "notes.txt", "test.jsonl"], None),
        (["train.jsonl"], ["extra.jsonl", "test.jsonl"], "train"),
        (["test.jsonl"], ["data.jsonl"], "test"),
        (["train_sft.jsonl"], ["test_sft.jsonl", "train_gen.jsonl"], "train_sft"),
        (["a.txt"], [".draft.txt", "License.txt", "b.docx", "c.jsonl.bz2"], None),
    ],
)
def test_each_file_is_read_or_named_as_left_out(tmp_path, read, left_out, split):
    listing = reader_of(fill(tmp_path, read + left_out), split=split).listing
    assert listing.read == [tmp_path / name for name in read]
    assert sorted(listing.left_out) == [tmp_path / name for name in left_out]


@pytest.mark.parametrize(
    "names",
    [
        ["data.jsonl", "test.jsonl"],
        ["data.csv", "Validation.CSV"],
        ["data.jsonl", "eval/0.jsonl"],
        ["chats.jsonl", "chats_holdout.jsonl"],
        ["corpus.txt", "corpus_test.txt"],
        ["corpus.txt", "test.txt"],
        ["more.jsonl", "test.jsonl", "train.jsonl"],
        ["train_and_test.jsonl", "train.jsonl"],
        ["dev.jsonl", "test.jsonl"],
        ["train/a.jsonl", "train/test.jsonl"],
    ],
    ids=" ".join,
)
def test_an_ambiguous_folder_is_refused_and_a_pattern_reads_it_all(tmp_path, names):
    with pytest.raises(UserError, match=r"is named for the .* split, and it is unclear .* a pattern such as"):
        reader_of(fill(tmp_path, names))
    listing = reader_of(tmp_path / "**/*").listing
    assert listing.read == sorted(tmp_path / name for name in names)
    assert "named as held out" in listing.warnings[0]


def test_links_and_copies_are_not_passed_over(tmp_path):
    folder = fill(tmp_path / "set", ["a.jsonl", "a.jsonl.gz"])
    (folder / "more").symlink_to(fill(tmp_path / "elsewhere", ["b.jsonl"]))
    listing = reader_of(folder).listing
    assert listing.left_out == {folder / "more": "a link to a folder"}
    assert [warning.rpartition(": ")[2] for warning in listing.warnings] == ["more", "a.jsonl, a.jsonl.gz"]
    (folder / "gone.jsonl").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"gone.jsonl: cannot be read"):
        reader_of(folder).content()


@pytest.mark.timeout(30)
@pytest.mark.parametrize("path", ["set/rows.jsonl", "set", "set/*"])
def test_a_named_pipe_is_refused(space, path):
    fill(space.folder / "set", ["a.jsonl"])
    os.mkfifo(space.folder / "set/rows.jsonl")
    with pytest.raises(UserError, match=r"rows.jsonl: this is a pipe"):
        space.prepare(space.folder / path)


def test_a_saved_folder_lists_its_shards(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    fill(tmp_path / "saved/train", ["stale.arrow"])
    listing = reader_of(tmp_path / "saved").listing
    assert [path.name for path in listing.read] == ["data-00000-of-00001.arrow"]
    assert [path.name for path in listing.left_out] == ["test", "stale.arrow"]
    assert rows_of(tmp_path / "saved") == [{"text": "train"}]
    (tmp_path / "saved/dataset_dict.json").write_text("{")
    with pytest.raises(UserError, match=r"dataset_dict.json: the file is damaged"):
        reader_of(tmp_path / "saved")


def test_the_audit_lists_todays_files_though_the_tokens_are_cached(space, capsys, caplog):
    space.write("old/train.jsonl", [chat("Q", "A")])
    space.prepare(space.folder / "old")
    folder = (space.folder / "old").rename(space.folder / "new")
    data = space.prepare(fill(folder, ["test.jsonl", "more.xlsx"]))
    show(print_audit, space, data)
    assert [line.strip() for line in capsys.readouterr().out.splitlines()[1:4]] == [
        f"file: {folder}/train.jsonl",
        f"left out: {folder}/more.xlsx (not a known ending)",
        f"left out: {folder}/test.jsonl (the test split)",
    ]
    with caplog.at_level(logging.WARNING, "lorapipe"):
        show(print_summary, space, data)
    assert caplog.messages == ["dataset0: these are left out, and may be data: more.xlsx"]


def test_all_that_was_not_read_is_listed_and_warned_of(space, capsys, caplog):
    data = space.prepare([chat("Q", "A")])
    report_of(data).unused_columns = unread = ["messages[].rating", *(f"column{number}" for number in range(99))]
    show(print_audit, space, data)
    assert f"  not read: {', '.join(unread)}\n" in capsys.readouterr().out
    with caplog.at_level(logging.WARNING, "lorapipe"):
        show(print_summary, space, data)
    (warning,) = caplog.messages
    assert warning.startswith("dataset0: not read: messages[].rating, column0")
    assert "and 80 more" in warning
    assert "ignore_columns" in warning


def test_names_and_paths_stay_text(space, capsys, caplog):
    odd = "a\x1b[2J\x07\x9b\u202e"
    folder = space.write(f"{odd}/{odd}.jsonl", [chat("Q", "A") | {odd: 1}, chat("R", "B") | {odd: 1}]).parent
    data = space.prepare(fill(folder, [f"{odd}\nb.pdf"]), name=f"{odd}\nb", eval_size=1)
    with caplog.at_level(logging.INFO, "lorapipe"):
        show(print_audit, space, data)
        show(print_summary, space, data)
        audit.print_samples(data, space.tokenizer, 1)
    shown = [capsys.readouterr().out, *caplog.messages]
    assert r"a\x1b[2J\x07\x9b\u202e\nb: 1 row" in shown[0]
    for path in (space.write(f"{odd}.csv", 'text\n"a'), space.write(f"{odd}.parquet", "PAR1"), folder / "none"):
        with pytest.raises(UserError, match=r"a\\x1b\[2J") as refusal:
            space.prepare(path)
        shown.append(str(refusal.value))
    assert "".join(shown).replace("\n", "").isprintable()
