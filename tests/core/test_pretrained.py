import pytest
from huggingface_hub import constants, snapshot_download

from lorapipe.core import pretrained
from lorapipe.core.pretrained import fetch_tokenizer_files, find_model_file, read_model_config
from lorapipe.errors import UserError
from tests.support.hub import COMMIT, serving, use_hub


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "_absent_from_hub", set())
    with serving(llama) as hub:
        use_hub(hub.url, tmp_path, monkeypatch.setattr)
        yield hub


@pytest.mark.parametrize("how", ["503", "no connection"])
@pytest.mark.parametrize(
    "read",
    [
        lambda: read_model_config("owner/tiny", COMMIT),
        lambda: find_model_file("owner/tiny", "generation_config.json", COMMIT),
        lambda: fetch_tokenizer_files("owner/tiny", COMMIT),
    ],
    ids=["config", "optional file", "chat template"],
)
def test_an_outage_is_not_taken_for_a_missing_file(hub, how, read):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        find_model_file("owner/tiny", name, COMMIT)
    hub.is_down = lambda: True
    if how == "no connection":
        hub.shutdown()
        hub.server_close()
    with pytest.raises(UserError, match=r"the Hub cannot be reached.*HF_HUB_OFFLINE=1"):
        read()


def test_a_wrong_name_is_not_taken_for_an_outage(hub):
    with pytest.raises(UserError, match="no such folder or Hub model"):
        read_model_config("nobody/tiny")


@pytest.mark.parametrize("explains", [True, False], ids=["the Hub", "a mirror with a bare 404"])
def test_the_hub_is_asked_once_for_a_file_whether_it_has_it_or_not(hub, llama, explains):
    hub.explains = explains
    for _ in range(2):
        hub.requests.clear()
        assert find_model_file("owner/tiny", "processor_config.json", COMMIT) is None
        assert find_model_file("owner/tiny", "config.json", COMMIT).read_text() == (llama / "config.json").read_text()
    assert hub.requests == []


def test_a_model_that_was_downloaded_whole_needs_no_hub(hub):
    snapshot_download("owner/tiny")
    hub.is_down = lambda: True
    assert find_model_file("owner/tiny", "processor_config.json") is None
    assert find_model_file("owner/tiny", "generation_config.json").exists()


def test_offline_the_cache_is_all_that_there_is(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model_file("owner/tiny", "generation_config.json", COMMIT) is None
