"""Files as people save them give the clean file's rows, and broken ones get the file, the line and the cause."""

import gzip
import json
import struct

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from lorapipe.core.text import SAMPLE_BYTES
from lorapipe.dataloader.readers import delimited, json_files, json_stream, text
from lorapipe.dataloader.readers.files import open_text
from lorapipe.errors import UserError
from tests.dataloader.support import chat, json_lines, reply, report_of, user
from tests.support.tiny import byte_tokenizer

PAIRS = [("Code?", "007"), ("Café; or not?", "NA"), ('Say "hi", twice', "hi,\nhi"), ("Price?", "1.50")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = json_lines(ROWS)
CSV = 'prompt,completion\nCode?,007\n"Café; or not?",NA\n"Say ""hi"", twice","hi,\nhi"\nPrice?,1.50\n'


def with_delimiter(delimiter):
    return (
        CSV.replace(", t", "\0")
        .replace("hi,\n", "\1")
        .replace(",", delimiter)
        .replace("\0", ", t")
        .replace("\1", "hi,\n")
    )


def arrow_bytes(writer):
    table, sink = pa.Table.from_pylist(ROWS), pa.BufferOutputStream()
    with writer(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


def with_largest_window(data):
    """As `zstd --long=31` writes from a pipe."""
    settings = zstandard.ZstdCompressionParameters(window_log=31)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    return stream.compress(data) + stream.flush()


FILES = {
    "clean.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "crlf-blank.jsonl": "\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "joined.jsonl": "\ufeff" + LINES.replace("\n", "\n\ufeff", 1),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "case.JSONL": LINES.replace('"prompt"', '"Prompt"'),
    "no ending": LINES,
    "odd [v2] *é#%20.jsonl": LINES,
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.zst": zstandard.compress(LINES[:50].encode()) + zstandard.compress(LINES[50:].encode()),
    "short-frame.jsonl.zst": b"".join(map(zstandard.compress, (b"\xff", LINES.encode("utf-16")[1:]))),
    "long-window.jsonl.zst": with_largest_window(LINES.encode()),
    "clean.csv": CSV,
    "excel.csv": ("sep=;\n" + with_delimiter(";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": "My data, 2026\n\n" + CSV.replace("prompt,completion", " PROMPT ,Completion") + ",\n\n",
    "spaced.csv": with_delimiter(", "),
    "tabs.tsv": with_delimiter("\t").encode("utf-16"),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.parquet": arrow_bytes(pq.ParquetWriter),
    "a.parquet.gz": gzip.compress(arrow_bytes(pq.ParquetWriter)),
    "a.parquet.zst": zstandard.compress(arrow_bytes(pq.ParquetWriter)),
    "file.arrow.zst": zstandard.compress(arrow_bytes(pa.ipc.new_file)),
    "file.arrow": arrow_bytes(pa.ipc.new_file),
    "stream.arrow": arrow_bytes(pa.ipc.new_stream),
}


def expected(pairs=PAIRS):
    return [f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}<|im_end|>\n" for q, a in pairs]


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_clean_rows(space, name):
    assert space.texts(space.prepare(space.write(name, FILES[name])).train) == expected()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "story",
    [
        "\u201cIt was a dark night,\u201d she said.\n",
        "一 is one, and so on.\n",
        "\x1b[32mINFO\x1b[0m all is well\n" * 50,
        "Plain for longer than the sample. " * 200 + "Café.",
        "a" * (SAMPLE_BYTES - 1) + "😀 is cut by the sample's end in UTF-8.",
        "a" * (SAMPLE_BYTES // 2 - 1) + "😀 is cut by it in UTF-16.",
    ],
    ids=lambda story: str(len(story)),
)
def test_text_is_decoded_whatever_it_begins_with(tmp_path, story, encoding):
    (tmp_path / "a.txt").write_bytes(story.encode(encoding))
    with open_text(tmp_path / "a.txt") as file:
        assert file.read() == story


def test_a_reply_that_is_json_stays_text(space):
    pairs = [("Who?", '[{"role": "manager", "value": "high", "from": "Oslo"}]')]
    rows = [{"prompt": json.dumps([user(question)]), "completion": answer} for question, answer in pairs]
    assert space.texts(space.prepare(rows).train) == expected(pairs)


def test_odd_rows_are_kept_and_counted(space):
    data = space.prepare([chat("", "A"), chat("Q", "\x1b[32mA"), chat("Q\0", " ")])
    assert len(data.train) == 3
    assert report_of(data).notes == {
        "rows with an empty question": 1,
        "rows with NUL characters or terminal escape codes": 2,
        "empty replies": 1,
    }


def test_a_json_array_is_read_across_blocks(space, monkeypatch):
    monkeypatch.setattr(json_stream, "_BLOCK", 7)
    assert space.texts(space.prepare(space.write("a.json", json.dumps(ROWS, indent=1))).train) == expected()


def test_folders_and_globs(space):
    space.write("set [1]/a.jsonl", ROWS[:2])
    space.write("set [1]/more/b.jsonl", ROWS[2:])
    space.write("set [1]/README.md", "About the data.")
    space.write("set [1]/.ipynb_checkpoints/a.jsonl", ROWS[:1])
    for path in ("set [1]", "set [1]/**/*.jsonl"):
        assert space.texts(space.prepare(space.folder / path).train) == expected()


def test_a_folder_of_splits_trains_only_its_training_split(space):
    space.write("set/train-00000.jsonl", ROWS[:3])
    space.write("set/test.jsonl", ROWS[3:])
    assert space.texts(space.prepare(space.folder / "set").train) == expected(PAIRS[:3])
    assert space.texts(space.prepare(space.folder / "set", split="test").train) == expected(PAIRS[3:])
    with pytest.raises(UserError, match="Found: train, test"):
        space.prepare(space.folder / "set", split="dev")


def test_saved_folders(space):
    splits = {"train": datasets.Dataset.from_list(ROWS[:3]), "test": datasets.Dataset.from_list(ROWS[3:])}
    datasets.DatasetDict(splits).save_to_disk(space.folder / "saved")
    assert space.texts(space.prepare(space.folder / "saved").train) == expected(PAIRS[:3])
    assert space.texts(space.prepare(space.folder / "saved", split="test").train) == expected(PAIRS[3:])
    assert space.texts(space.prepare(space.folder / "saved/test").train) == expected(PAIRS[3:])
    with pytest.raises(UserError, match="Did you mean 'test'"):
        space.prepare(space.folder / "saved", split="tests")


def test_a_hub_dataset_is_asked_for_by_subset_and_split(space, monkeypatch):
    datasets.Dataset.from_list(ROWS).save_to_disk(space.folder / "hub")

    def load_dataset(path, name, split, **_):
        if (path, name, split) != ("owner/set", "main", "test"):
            raise ValueError("Unknown split")
        return datasets.load_from_disk(space.folder / "hub")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert space.texts(space.prepare("owner/set", subset="main", split="test").train) == expected()
    with pytest.raises(UserError, match=r"owner/set: .*Unknown split"):
        space.prepare("owner/set")


def test_a_table_does_not_give_one_call_the_arguments_of_another(space):
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"a": 1}, {"b": 2})]
    rows = [{"messages": [user("Q"), reply("", tool_calls=[call])]} for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), space.folder / "a.parquet")
    table, lines = (space.mix(space.entry(data), chat_template="chatml") for data in (space.folder / "a.parquet", rows))
    assert table.fingerprint == lines.fingerprint


GOOD = json.dumps(ROWS[0])
BROKEN = {
    "syntax.jsonl": (f'{GOOD}\n\n{{"prompt": "a", "completion": }}\n', "line 3: not valid JSON"),
    "first.jsonl": (f'{{"prompt": "a",\n{GOOD}\n', "line 1: not valid JSON"),
    "syntax.json": (f'[\n{GOOD},\n{{"prompt":\n oops}}]', "line 4: not valid JSON"),
    "cut.json": (f"[\n{GOOD},\n", "line 3: .*cut off"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b", "completion": "c"}', "line 1: the key 'prompt' occurs twice"),
    "twice.json": (f'[{GOOD},\n{{"prompt": "a", "prompt": "b"}}]', r"line 2 \(row 2\): the key 'prompt'"),
    "latin.jsonl": (LINES.encode("latin-1"), "line 2: .*save the file as UTF-8"),
    "bom-latin.jsonl": (b"\xef\xbb\xbf" + LINES.encode("latin-1"), "line 2: .*save the file as UTF-8"),
    "gbk.txt": ("one\n你好世界".encode("gbk"), "line 2: .*save the file as UTF-8"),
    "latin.csv": (CSV.encode("latin-1"), "line 3: .*save the file as UTF-8"),
    "latin.txt": ("one\ncafé".encode("latin-1"), "line 2: .*save the file as UTF-8"),
    "half.jsonl": ('{"prompt": "a", "completion": "\\ud83d"}', "line 1: .*surrogate"),
    "null.jsonl": ('{"prompt": "a", "completion": null}', "line 1: the column 'completion' is null"),
    "nan.jsonl": ('{"prompt": "a", "completion": NaN}', "line 1: 'completion' must be text"),
    "role.jsonl": ([{"messages": [{"role": "narrator", "content": "a"}]}], "line 1: message 1 .*'narrator'"),
    "image.jsonl": ([{"messages": [user([{"type": "image"}]), reply("a")]}], "line 1: .*only text"),
    "unanswered.jsonl": ([{"messages": [user("a")]}], "line 1: .*no reply"),
    "columns.jsonl": ([{"q": "a", "a": "b"}], r"line 1: .*columns = \{prompt = '...', completion = '...'\}"),
    "deep.jsonl": ('{"text": ' + "[" * 100 + "]" * 100 + "}", "line 1: .*deeper than the limit of 64"),
    "deeper.json": ("[" * 200_000, "line 1: .*deeper than the limit of 64"),
    "ragged.csv": ("prompt,completion\na,b\na,b,c\n", "line 3: the row has 3 cells and the header 2"),
    "short.csv": ("prompt,completion\na\n", "line 2: the row has 1 cells"),
    "quote.csv": ('prompt,completion\na,b\na,"b\nc,d\n', "line 3: a quote is not closed"),
    "kinds.csv": ("content,kind\nHello,text\nBye,image\n", r"line 2: the columns \['content', 'kind'\]"),
    "fence.json": (f"```json\n[{GOOD}]\n```", "line 1: not valid JSON: .* at '```json'; remove the Markdown"),
    "comma.jsonl": ('{"text": "a", }', "line 1: not valid JSON: .*comma"),
    "comment.jsonl": (f"// mine\n{GOOD}", "line 1: not valid JSON: .*JSON has no comments"),
    "python.csv": (f'prompt,completion\n"{[user("a")]}",b\n', "line 2: .*not as Python prints it"),
    "nul.txt": ("one\ntwo\0", "line 2: it holds a NUL"),
    "header.csv": ("prompt,prompt,completion\na,b,c\n", "line 1: two columns have one name"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "damaged or cut off"),
    "cut.jsonl.zst": (zstandard.compress(LINES.encode())[:-4], "damaged or cut off"),
    "cut-frame.jsonl.zst": (FILES["a.jsonl.zst"][:-4], "damaged or cut off"),
    "cut.parquet": (FILES["a.parquet"][:-30], "damaged"),
    "lfs.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "book.xlsx": (b"PK\x03\x04", "save it as CSV"),
    "empty.jsonl": ("\n", "holds no rows"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_cause(space, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        space.prepare(space.write(name, content))
    assert not [path for path in (space.folder / "cache").iterdir() if path.is_dir()]


@pytest.mark.parametrize("name", ["long.jsonl", "long.json", "long.csv"])
def test_a_row_past_the_size_limit_is_refused(space, monkeypatch, name):
    for module in (json_files, json_stream, delimited):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100)
    row = {"text": "a" * 200}
    content = {"long.jsonl": [row], "long.json": json.dumps([row]), "long.csv": "text\n" + row["text"]}[name]
    with pytest.raises(UserError, match="longer than the limit"):
        space.prepare(space.write(name, content))


def test_skipped_rows_are_counted_and_the_others_keep_their_numbers(space):
    path = space.write("a.jsonl", f"{GOOD}\n{{broken\n[1]\n{json.dumps(chat('Q', 'A'))}\n")
    data = space.prepare(path, on_bad_row="skip")
    assert [row.index for row in data.train] == [0, 3]
    assert report_of(data).dropped == {"bad rows, skipped": 2}
    assert "a.jsonl, line 2" in report_of(data).skipped[0]


def test_a_text_file_in_pieces_gets_the_tokens_of_the_whole(space, monkeypatch):
    from tokenizers import Tokenizer, models, normalizers, trainers
    from transformers import PreTrainedTokenizerFast

    story = "It was a dark night.\n\nThe rain fell,  and then it stopped. " * 20
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    backend.train_from_iterator([*story.split(" "), "a"], trainers.BpeTrainer(vocab_size=80, show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 50)
    data = space.mix(
        space.entry(space.write("a.txt", story.replace("\n", "\r\n")), sequence_len=64), tokenizer=tokenizer
    )
    ids = np.concatenate([row.sequences[0].input_ids for row in data.train])
    assert ids.tolist() == tokenizer.encode(story + "</s>")
    assert report_of(data).read == 1


def write_megatron(prefix, documents, dtype="<u2", code=8):
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(documents), len(documents) + 1)
    arrays = (lengths, offsets.astype("<i8"), np.arange(len(documents) + 1, dtype="<i8"))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    prefix.with_suffix(".bin").write_bytes(np.concatenate(documents).astype(dtype).tobytes())
    return prefix


@pytest.mark.parametrize(("suffix", "dtype", "code"), [("", "<u2", 8), (".bin", "<i4", 4), (".idx", "<i8", 5)])
def test_megatron_tokens_are_cut_into_rows(space, suffix, dtype, code):
    prefix = write_megatron(space.folder / "corpus", [[1, 2, 3], [4, 5, 6, 7, 8], [9]], dtype, code)
    rows = [row.sequences[0] for row in space.prepare(f"{prefix}{suffix}", sequence_len=4).train]
    assert [row.input_ids.tolist() for row in rows] == [[1, 2, 3, 4], [5, 6, 7, 8], [8, 9]]
    assert all(np.array_equal(row.input_ids, row.labels) for row in rows)


def test_megatron_files_are_blended_and_split(space):
    for name, token in (("a", 1), ("b", 2), ("c", 3)):
        write_megatron(space.folder / f"corpus_{name}", [[token, number] for number in range(40)])
    entries = [
        space.entry(space.folder / "corpus_[ab].*", sequence_len=2, eval_size=20, sample_weight=3),
        space.entry(space.folder / "corpus_c", sequence_len=2, dataset_type="megatron", max_rows=30),
    ]
    data = space.mix(*entries, dataset_combination_mode="interleave", tokenizer=byte_tokenizer())
    trained, held = (
        {tuple(row.sequences[0].input_ids) for row in rows} for rows in (data.train, data.evals["dataset0"])
    )
    assert [len(selection) for selection in data.train.selections] == [60, 20]
    assert (len(trained), len(held), trained & held) == (80, 20, set())


def test_megatron_faults(space):
    prefix = write_megatron(space.folder / "corpus", [[1, 2], [3, 999]])
    with pytest.raises(UserError, match=r"corpus.bin, sequence 2: the token id 999 is outside"):
        space.prepare(prefix)
    prefix.with_suffix(".bin").write_bytes(b"\0" * 6)
    with pytest.raises(UserError, match="6 bytes, but its index describes 8"):
        space.prepare(prefix)
    prefix.with_suffix(".idx").write_bytes(prefix.with_suffix(".idx").read_bytes()[:40])
    with pytest.raises(UserError, match="cut off"):
        space.prepare(prefix)
