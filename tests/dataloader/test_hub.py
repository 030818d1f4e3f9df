"""Hub datasets, read by the real `datasets` from a mock."""

import io
import random
import time

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lorapipe.dataloader.readers import Reader
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError
from tests.dataloader.mock_hub import MockHub
from tests.dataloader.reading import is_header
from tests.dataloader.support import chat, json_lines


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The libraries read their variables when they are imported, so their settings are changed instead."""
    with MockHub() as hub:
        files = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": files, "HF_HUB_CACHE": str(tmp_path / "hub")}
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_DATASETS_CACHE": tmp_path / "datasets"}
        settings |= {"DOWNLOADED_DATASETS_PATH": tmp_path / "downloads"}
        for name, value in (settings | {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield hub
        hub.shutdown()
    huggingface_hub.HfFileSystem.clear_instance_cache()


def shards(word, ending="jsonl", count=4, rows=3):
    files = {}
    for shard in range(count):
        chats = [chat("Q", f"{word}{shard * rows + number}") for number in range(rows)]
        pq.write_table(pa.Table.from_pylist(chats), table := io.BytesIO())
        files[f"train-{shard}.{ending}"] = table.getvalue() if ending == "parquet" else json_lines(chats).encode()
    return files


def replies(space, **keys):
    rows = space.prepare("owner/set", **keys).train
    return [text.removesuffix("<|im_end|>") for (text,) in space.trained(rows)]


@pytest.mark.parametrize("max_rows", [None, 2])
def test_a_revision_is_read(space, hub, max_rows):
    hub.commit(shards("old", count=1, rows=2), "v1")
    hub.commit(shards("new", count=1, rows=2), "main")
    assert replies(space, revision="v1", max_rows=max_rows) == ["old0", "old1"]
    assert replies(space, max_rows=max_rows) == ["new0", "new1"]
    with pytest.raises(UserError, match="owner/set: the Hub dataset has no revision 'v9'"):
        replies(space, revision="v9", max_rows=max_rows)
    with pytest.raises(UserError, match="owner/other: no such file or folder, and as a Hub dataset"):
        space.prepare("owner/other", max_rows=max_rows)


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_max_rows_fetches_only_the_first_files_and_only_once(space, hub, ending):
    hub.commit(shards("a", ending), "main")
    assert replies(space, max_rows=4) == ["a0", "a1", "a2", "a3"]
    assert not hub.sent[f"train-3.{ending}"]
    hub.sent.clear()
    assert len(replies(space, max_rows=4)) == 4
    assert not hub.sent
    hub.commit(shards("b", ending), "main")
    assert replies(space, max_rows=4) == ["b0", "b1", "b2", "b3"]


def test_max_rows_fetches_only_the_start_of_one_large_file(space, hub):
    noise = [random.Random(number).randbytes(10**6) for number in range(48)]
    table = pa.table({"prompt": ["Q"] * 48, "completion": [f"a{number}" for number in range(48)], "noise": noise})
    pq.write_table(table, file := io.BytesIO(), row_group_size=1, compression="none")
    hub.commit({"train.parquet": file.getvalue()}, "main")
    records = Reader(Source("owner/set"), 2, space.folder).records(is_header)
    assert [next(records).value["completion"] for _ in range(2)] == ["a0", "a1"]
    time.sleep(0.5)  # While rows are tokenized, nothing may be fetched in the background.
    assert hub.sent["train.parquet"] < file.tell() / 3


def test_streamed_rows_are_found_in_the_cache_without_the_hub(space, hub, monkeypatch):
    commit = hub.commit(shards("a"), "main")
    replies(space, max_rows=2)
    for library in (huggingface_hub.constants, datasets.config):
        monkeypatch.setattr(library, "HF_HUB_OFFLINE", True)
    (listing,) = space.prepare("owner/set", max_rows=2).train.selections[0].store.listings
    assert listing.remote == f"owner/set on the Hub, split train, commit {commit}"
    with pytest.raises(UserError, match="cannot be read from the Hub"):
        replies(space, max_rows=3)


def test_a_slice_or_a_sum_of_splits_is_read_with_max_rows(space, hub):
    hub.commit(shards("a") | {"test.jsonl": json_lines([chat("Q", "held")]).encode()}, "main")
    assert replies(space, split="test+train", max_rows=2) == ["held", "a0"]
    assert replies(space, split="train[4:]", max_rows=2) == ["a4", "a5"]


def test_local_files_have_no_revision(space):
    with pytest.raises(UserError, match="`revision` is for Hub datasets"):
        space.prepare([chat("Q", "A")], revision="v1")
