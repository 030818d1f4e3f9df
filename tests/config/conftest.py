import pytest

from lorapipe.config import load_config
from lorapipe.errors import UserError

REQUIRED = "model = 'owner/model'\noutput_dir = 'out'\n"
DATASET = "[[datasets]]\ndataset_path = 'train.jsonl'\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory, with a data file in it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.jsonl").write_text('{"text": "a"}\n')
    return tmp_path


@pytest.fixture
def load(folder):
    """Loads `text` between the required keys: it begins on line 3, and `dataset` adds to the one dataset."""

    def load(text="", *overrides, dataset="", whole=False, **options):
        path = folder / "config.toml"
        path.write_text(text if whole else f"{REQUIRED}{text}\n{DATASET}{dataset}\n", encoding="utf-8")
        return load_config(path, overrides=overrides, **options)[0]

    return load


@pytest.fixture
def mistakes(load):
    """The lines of the message, one for each mistake."""

    def mistakes(*arguments, **options):
        with pytest.raises(UserError) as caught:
            load(*arguments, **options)
        return [line.strip() for line in str(caught.value).splitlines()[1:]]

    return mistakes
