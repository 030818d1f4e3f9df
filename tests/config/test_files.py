import codecs

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lorapipe.config import load_config
from lorapipe.errors import UserError

TEXT = """\
model = 'owner/model'  # it's on the Hub
output_dir = "out"
run_name = 'café'
chat_template = '''
seed = 1
[optimizer] {{ x }}'''
target_modules = [
    'q_proj',  # seed = 2
    "v_proj",
]
seed = 3

[[datasets]]
dataset_path = 'train.jsonl'
columns = {text = 'body'}
"""


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode() + b"\x1a",
        TEXT.encode() + "# déjà vu".encode("cp1252"),
    ],
    ids=lambda data: str(len(data)),
)
def test_any_way_of_saving_gives_the_same_config(load, folder, data):
    (folder / "saved.toml").write_bytes(data)
    config, source = load_config("saved.toml")
    assert config == load(TEXT, whole=True)
    assert (config.run_name, config.seed) == ("café", 3)
    assert source.text.startswith(TEXT)


def test_lines_are_counted_through_strings_lists_and_entries(mistakes):
    text = TEXT.replace("seed = 3", "seed = 'x'") + "[[datasets]]\nmax_rows = 0\n"
    assert [line.partition(":")[0] for line in mistakes(text, whole=True)] == ["line 11", "line 16", "line 17"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run_name = \u201cx\u201d", "smart quotes"),
        ("run_name = \u2018x\u2019", "smart quotes"),
        ("seed\u00a0= 1", "NO-BREAK SPACE"),
        ("lora_alpha = 2e\u22124", "MINUS SIGN"),
        ('tokenizer = "C:\\Users\\me"', "Windows path in single quotes"),
        ('tokenizer = "C:\\temp\\new"', "Windows path in single quotes"),
        ("tokenizer = 'C:\\models'", "Windows path: use /"),
        ("use_dora = True", "lower case"),
        ("max_steps = None", "Leave the line out"),
        ("max_steps =", "Leave the line out"),
        ("max_steps: 5", "not with a colon"),
        ("max_steps = 5,", "nothing but a # comment"),
        ("max_steps = 1,000", "write a number as"),
        ("lora_dropout = .1", "write a number as"),
        ("lr_scheduler = cosine", "lr_scheduler = 'cosine'"),
        ("run_name = 'x", "not closed"),
        ("add_tokens = ['a' 'b']", "comma"),
        ("```toml", "Markdown"),
        ("// note", "a comment begins with #"),
        ("model = 'again'", "already set on line 1"),
        ("[optimizer", "not TOML"),
        ("seed = " + "[" * 5000, "nested 32 deep"),
    ],
    ids=lambda value: value[:30],
)
def test_a_line_that_is_not_toml_gets_its_cause(mistakes, line, words):
    (found,) = mistakes(line)
    assert found.startswith("line 3: ")
    assert words in found


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (TEXT.encode("cp1252"), "line 3: .* Save the file as UTF-8"),
        (TEXT.replace("café", "x").replace("{{ x }}", "é").encode("cp1252"), "line 6: .* Save the file as UTF-8"),
        (b"PK\x03\x04\x00\x00\x08", "not a text file"),
        (b"#" * (2 << 20), "1 MiB at most"),
    ],
    ids=["cp1252", "cp1252 in a long string", "binary", "huge"],
)
def test_a_file_that_cannot_be_read(folder, data, words):
    (folder / "saved.toml").write_bytes(data)
    with pytest.raises(UserError, match=words):
        load_config("saved.toml")


def test_a_missing_config_gets_a_suggestion(load):
    load()
    with pytest.raises(UserError, match=r"no such file\. Did you mean 'config\.toml'"):
        load_config("confg.toml")
    with pytest.raises(UserError, match="Is a directory"):
        load_config(".")


@settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(TEXT)), st.integers(0, 3), st.text("[]{}'\"\\#=.,:\n a0\u2019", max_size=3))
def test_any_slip_of_the_hand_loads_or_gets_a_message(load, start, removed, typed):
    try:
        assert load(TEXT[:start] + typed + TEXT[start + removed :], whole=True).datasets
    except UserError as error:
        assert len(str(error).splitlines()) > 1


def test_paths_are_found_in_the_working_directory_first(folder):
    beside = folder / "configs [old]"
    for name in "model/config.json", "train.jsonl", "a/1.txt", "corpus.bin", "corpus.idx", "chat.jinja":
        (beside / name).parent.mkdir(exist_ok=True, parents=True)
        (beside / name).touch()
    sources = "train.jsonl", "a/*.txt", "corpus", "owner/data"
    (beside / "run.toml").write_text(
        "model = 'model'\ntokenizer = 'owner/name'\noutput_dir = 'a'\ncache_dir = 'a'\nchat_template = 'chat.jinja'\n"
        "init_adapter = 'a'\nresume_from_checkpoint = 'a'\n"
        + "".join(f"[[datasets]]\ndataset_path = '{source}'\n" for source in sources)
    )
    config, _ = load_config("configs [old]/run.toml")
    assert (config.model, config.tokenizer) == (str(beside / "model"), "owner/name")
    assert (config.output_dir, config.cache_dir) == (folder / "a", str(folder / "a"))
    assert config.init_adapter == config.resume_from_checkpoint == str(beside / "a")
    assert config.chat_template == str(beside / "chat.jinja")
    assert [entry.dataset_path for entry in config.datasets] == [
        str(folder / "train.jsonl"),
        str(beside / "a/*.txt"),
        str(beside / "corpus"),
        "owner/data",
    ]


def test_the_home_folder_is_expanded(load, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    config = load("cache_dir = '~/cache'", "datasets.0.dataset_path=~/train.jsonl")
    assert (config.cache_dir, config.datasets[0].dataset_path) == (str(folder / "cache"), str(folder / "train.jsonl"))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model=/no/such/model", "no such folder."),
        ("model=owner/a..b", "no such folder"),
        ("datasets.0.dataset_path=owner/set-", "no such file or folder"),
        ("model=./train.jsonl", "this is a file"),
        ("model=https://huggingface.co/owner/name/tree/main", "'owner/name'"),
        ("datasets.0.dataset_path=trian.jsonl", "Did you mean 'train.jsonl'?"),
        ("datasets.0.dataset_path=*.csv", "no file matches"),
        ("datasets.0.dataset_path=./half", "half.idx is missing"),
        ("datasets.0.dataset_path=$DATA/a.txt", "not expanded"),
        ("datasets.0.dataset_path=./" + "x" * 5000, "no such file"),
        ("chat_template=chat.jinja", "no such file"),
        ("init_adapter=runs/final", "no such folder"),
        ("resume_from_checkpoint=earlier", "no such folder"),
        ("output_dir=train.jsonl/runs", "is a file, not a folder"),
        ("output_dir=", "write key=value"),
        ("cache_dir=''", "the path is empty"),
    ],
    ids=lambda value: value[:40],
)
def test_a_missing_file_is_named(mistakes, folder, override, words):
    (folder / "half.bin").touch()
    (found,) = mistakes("", override)
    assert words in found


@pytest.mark.parametrize(("stored", "typed"), [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9")])
def test_a_name_is_found_however_its_accents_are_encoded(load, folder, stored, typed):
    (folder / f"{stored}.jsonl").touch()
    path = load("", f"datasets.0.dataset_path={typed}.jsonl").datasets[0].dataset_path
    assert (folder / f"{stored}.jsonl").samefile(path)
