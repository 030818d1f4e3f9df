"""Files that can be read in two ways: stray quotes, and objects that are either a row or a wrapper around rows."""

import bz2
import csv
import gzip
import io
import json
import tarfile

import pytest

from lorapipe.dataloader.readers import json_stream
from lorapipe.errors import UserError
from tests.dataloader.reading import rows_of
from tests.dataloader.support import reply, report_of, user

ROWS = [{"prompt": "Q", "completion": "A"}, {"prompt": "R", "completion": "B"}]


@pytest.mark.parametrize("delimiter", "\t,;|")
@pytest.mark.parametrize(
    "lines",
    [
        'Begin a speech.~"Friends, Romans\nHow long is it?~About 12"\n',
        'Begin a speech.~"Friends\nA fish?~Cod, or ling\n\nHow long is it?~About 12"\n',
        '"Friends~A speech\nIs it 12"~Yes\n',
        '"Friends~A speech\nHow long is it?~About 12"\n',
    ],
)
def test_a_stray_quote_does_not_join_rows(tmp_path, delimiter, lines):
    (tmp_path / "a.tsv").write_text(f"prompt~completion\nQ~A\n{lines}R~B\n".replace("~", delimiter))
    with pytest.raises(UserError, match=r"a.tsv, line 3: a quote opens here and closes on line [46]"):
        rows_of(tmp_path / "a.tsv")


@pytest.mark.parametrize(
    ("delimiter", "quoting", "replies"),
    [
        (",", csv.QUOTE_MINIMAL, ["Dear Jo\nYes, gladly", "Total:\n1,200 pounds"]),
        (",", csv.QUOTE_MINIMAL, ["x = 1\nprint(x,x)", "Two\nlines"]),
        ("\t", csv.QUOTE_MINIMAL, ["def f():\n\treturn 1", 'Say "a"\nb\tc']),
        ("\t", csv.QUOTE_ALL, ["Sizes\nsmall\tlarge"]),
    ],
)
def test_cells_of_several_lines_stay_whole(tmp_path, delimiter, quoting, replies):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([ROWS[0], *(("Q", text) for text in replies)])
    assert [row["completion"] for row in rows_of(tmp_path / "a.csv")] == replies


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.csv", "Énoncé;Réponse\nQ;A\n", 1),
        ("a.csv", "Export\n\nÉnoncé;Réponse;text\nQ;A;T\n", 3),
        ("a.jsonl", '{"Énoncé": "Q", "Réponse": "A"}\n', 1),
    ],
)
def test_a_header_in_a_code_page_is_refused_for_its_encoding(space, name, text, line):
    with pytest.raises(UserError, match=rf"line {line}: the encoding .*Windows-1252.* save the file as UTF-8"):
        space.prepare(space.write(name, text.encode("cp1252")), columns={"prompt": "Énoncé", "completion": "Réponse"})


def test_a_code_page_in_the_name_of_an_unread_column_does_no_harm(space):
    data = space.prepare(space.write("a.csv", "prompt,completion,Année\nQ,A,1\n".encode("cp1252")))
    assert space.trained(data.train) == [["A<|im_end|>"]]
    assert report_of(data).unused_columns == ["Ann?e"]


def test_a_header_is_found_below_any_number_of_empty_lines(tmp_path):
    (tmp_path / "a.csv").write_text("\n" * 50 + "prompt,completion\nQ,A\n")
    assert rows_of(tmp_path / "a.csv") == ROWS[:1]


def test_what_a_spreadsheet_puts_around_the_rows_is_not_trained(space):
    data = space.prepare(space.write("a.csv", "prompt,completion,cost\n,,USD\nTotal,4,1\nQ,A,2\n, ,0\n"))
    assert space.trained(data.train) == [["4<|im_end|>"], ["A<|im_end|>"]]
    assert (report_of(data).read, report_of(data).dropped) == (4, {"no prompt and no reply": 2})
    for total in ('Total,,"1,204.75"', "TOTAL:,7,3"):
        with pytest.raises(UserError, match="line 3: the last row looks like a row of totals"):
            rows_of(space.write("a.csv", f"prompt,completion,cost\nQ,7,2\n{total}\n,,\n"))
    with pytest.raises(UserError, match="Markdown code fence"):
        rows_of(space.write("a.csv", "```csv\ntext\nA line.\n```\n"))


def tar_of(content):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("rows.jsonl"), io.BytesIO(content))
    return packed.getvalue()


@pytest.mark.parametrize(
    ("pack", "cause"),
    [(bz2.compress, "bzip2"), (tar_of, "tar archive"), (lambda data: gzip.compress(gzip.compress(data)), "twice")],
)
def test_other_packing_is_named(tmp_path, pack, cause):
    (tmp_path / "a.jsonl.gz").write_bytes(pack(b'{"text": "a"}'))
    with pytest.raises(UserError, match=cause):
        rows_of(tmp_path / "a.jsonl.gz")


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "wrapper",
    [
        {"data": ROWS},
        {"count": 123456789.25, "tags": ["a", {"b": []}], "my rows": ROWS, "about": {"data": [1]}},
        {"features": [{"name": "prompt"}], "rows": ROWS, "empty": []},
    ],
)
def test_a_wrapper_gives_its_rows(tmp_path, monkeypatch, wrapper, indent):
    (tmp_path / "a.json").write_text(json.dumps(wrapper, indent=indent))
    for block in (3, 14, 2**20):
        monkeypatch.setattr(json_stream, "_BLOCK", block)
        assert rows_of(tmp_path / "a.json") == ROWS


TURNS = [{"speaker": "Ann", "text": "Hello."}, {"speaker": "Bo", "text": "Hi."}]


@pytest.mark.parametrize(
    "rows",
    [
        *(
            [{key: TURNS}]
            for key in ("conversations", "Conversation", "contents", "input", "history", "dialog", "turns")
        ),
        [{"data": [{"role": "user", "text": "Hello."}]}],
        [{"data": [user("Q"), reply("A")]}],
        [{"shots": ROWS, "prompt": "S", "completion": "C"}],
        [{"data": ROWS}, {"data": ROWS}],
    ],
)
def test_a_row_is_not_taken_for_a_wrapper(space, rows):
    assert rows_of(space.write("a.json", rows)) == rows


def test_what_stands_beside_the_rows_is_named(space):
    path = space.write("a.json", json.dumps({"version": 2, "data": ROWS, "license": "none"}))
    assert report_of(space.prepare(path, ignore_columns=["License"])).unused_columns == ["version"]
    with pytest.raises(UserError, match="'system' stands beside the rows in 'data'"):
        rows_of(space.write("a.json", json.dumps({"system": "Be brief.", "data": ROWS})))
    path = space.write("a.json", json.dumps({"train": ROWS[:1], "test": ROWS[1:]}))
    with pytest.raises(UserError, match=r"several lists of rows, \['train', 'test'\]"):
        rows_of(path)
    assert rows_of(path, ignore_columns=("test",)) == ROWS[:1]


def test_faults_in_a_wrapper_are_those_of_its_rows(space):
    with pytest.raises(UserError, match=r"line 7 \(row 2\): the columns \['x'\]"):
        space.prepare(space.write("a.json", json.dumps({"data": [ROWS[0], {"x": 1}]}, indent=1)))
    with pytest.raises(UserError, match=r"\(row 1\): the columns \['x', 'y'\]"):
        space.prepare(space.write("a.json", json.dumps({"data": [{"x": "a", "y": "b"}]})))
    with pytest.raises(UserError, match="may be cut off"):
        rows_of(space.write("a.json", json.dumps({"data": ROWS})[:-2]))
