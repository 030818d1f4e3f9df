import itertools
import multiprocessing
import os
import time
from types import SimpleNamespace

import psutil
import pytest

from lorapipe.dataloader.tokenizing import build, cache, workers
from lorapipe.dataloader.tokenizing.store import StoreWriter
from lorapipe.distributed.processes import is_alive
from lorapipe.errors import UserError
from tests.dataloader.support import chat, json_lines
from tests.distributed.waiting import wait_for
from tests.support.runs import train

ROWS = [chat(f"Q{number}", f"A{number}") for number in range(40)]


@pytest.fixture
def builds(monkeypatch):
    calls = []
    monkeypatch.setattr(cache, "build_rows", lambda *arguments: (calls.append(1), build.build_rows(*arguments)))
    return calls


def test_the_key_is_content_tokenizer_template_and_settings(space, builds):
    path = space.write("a.jsonl", ROWS)
    first = space.prepare(path)
    assert space.prepare(space.write("moved.jsonl", ROWS), eval_size=0, name="x").fingerprint == first.fingerprint
    assert len(builds) == 1

    space.prepare(path, sequence_len=23)
    space.prepare(path, train_on="all")
    space.mix(space.entry(path), chat_template="tulu")
    space.mix(space.entry(path), add_tokens=["Q1"])
    assert len(builds) == 5

    before = path.stat()
    space.write("a.jsonl", json_lines(ROWS).replace("A7", "B7"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert space.trained(space.prepare(path).train)[7] == ["B7<|im_end|>"]


def test_an_interrupted_build_leaves_nothing_and_a_damaged_entry_is_rebuilt(space, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = space.write("a.jsonl", ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(StoreWriter, "finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            space.prepare(path)
    assert not [entry for entry in (space.folder / "cache").iterdir() if entry.is_dir()]

    texts = space.texts(space.prepare(path).train)
    next((space.folder / "cache").glob("*/input_ids.bin")).write_bytes(b"\0" * 8)
    assert space.texts(space.prepare(path).train) == texts
    assert len([entry for entry in (space.folder / "cache").iterdir() if entry.is_dir()]) == 1


def test_an_unusable_cache_folder_is_named(space):
    with pytest.raises(UserError, match="Set cache_dir"):
        space.mix(space.entry(ROWS), cache_dir=str(space.write("file", "") / "cache"))


def test_workers_give_the_rows_of_one_process_in_order(space, monkeypatch):
    alone = space.prepare(ROWS)
    monkeypatch.setattr(build, "_BATCH_ROWS", 2)
    monkeypatch.setattr(workers, "worker_count", lambda: 3)
    parallel = space.mix(space.entry(ROWS), cache_dir=str(space.folder / "other"))
    assert parallel.fingerprint == alone.fingerprint
    assert [row.index for row in parallel.train] == list(range(40))
    with pytest.raises(UserError, match="line 41"):
        space.prepare([*ROWS, {"messages": []}])


def test_workers_end_with_a_killed_run(monkeypatch):
    monkeypatch.setattr(workers, "worker_count", lambda: 3)
    encoder = SimpleNamespace(encode=lambda *_: time.sleep(0.05))
    results = workers.encode_all(encoder, itertools.repeat((0, [])))
    context = multiprocessing.get_context("fork")
    is_working = context.Event()

    def tokenize():
        list(itertools.islice(results, 20))
        is_working.set()
        time.sleep(60)

    run = context.Process(target=tokenize)
    run.start()
    assert is_working.wait(60)
    children = psutil.Process(run.pid).children()
    run.kill()
    assert len(children) == 3
    wait_for(lambda: not any(map(is_alive, children)))


def test_a_bad_row_ends_every_rank_with_one_message(space):
    entry = space.entry([*ROWS, {"messages": "oops"}])
    run = train(space.folder, {"model": space.model, "pipeline_stages": 2, "datasets": [entry]}, check=False)
    assert run.statuses == [2, 2]
    assert run.output.count("line 41") == 1
    assert "Traceback" not in run.output
