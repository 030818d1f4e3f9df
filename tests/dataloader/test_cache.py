import itertools
import multiprocessing
import os
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from lorapipe.dataloader.source import Source
from lorapipe.dataloader.tokenizing import build, cache, checksums, workers
from lorapipe.dataloader.tokenizing.store import StoreWriter
from lorapipe.distributed.processes import is_alive
from lorapipe.errors import LorapipeError, UserError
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


def flip_a_bit(path):
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove])
def test_damage_to_the_rows_labels_is_noticed(space, builds, damage):
    path = space.write("a.jsonl", [{"input_ids": [5, 6, number], "label": number > 7} for number in range(7, 10)])
    space.mix(space.entry(path), rl={"method": "kto"})
    damage(next((space.folder / "cache").glob("*/values.bin")))
    rows = space.mix(space.entry(path), rl={"method": "kto"}).train
    assert ([row.values["label"] for row in rows], len(builds)) == ([False, True, True], 2)


@pytest.mark.parametrize("always_hashed", [0, 2**20])
def test_damage_that_keeps_a_size_is_noticed(space, builds, monkeypatch, caplog, always_hashed):
    monkeypatch.setattr(checksums, "_ALWAYS_HASHED_BYTES", always_hashed)
    path = space.write("a.jsonl", ROWS)
    first = space.prepare(path).train
    wanted = space.texts(first), space.trained(first)
    for count, name in enumerate(("input_ids.bin", "labels.bin", "facts.bin", "report.json"), start=2):
        time.sleep(0.02)  # A tick of the file system's clock.
        flip_a_bit(next((space.folder / "cache").glob(f"*/{name}")))
        rows = space.prepare(path).train
        assert (space.texts(rows), space.trained(rows), len(builds)) == (*wanted, count)
    assert "its tokens in the cache are damaged" in caplog.text
    for count, text in enumerate(("{}", "[]", '{"report.json": 1}'), start=6):
        next((space.folder / "cache").glob("*/checksums.json")).write_text(text)
        assert (space.texts(space.prepare(path).train), len(builds)) == (wanted[0], count)


def test_large_cache_files_are_hashed_only_after_they_were_touched(space, builds, monkeypatch):
    path, hashed, digest = space.write("a.jsonl", ROWS), [], checksums._digest
    space.prepare(path)
    monkeypatch.setattr(checksums, "_ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(checksums, "_digest", lambda file: hashed.append(file) or digest(file))
    space.prepare(path)
    assert not hashed
    time.sleep(0.02)
    copy = shutil.copytree(space.folder / "cache", space.folder / "copy")
    for _ in range(2):
        space.mix(space.entry(path), cache_dir=str(copy))
    assert (len(hashed), len(builds)) == (4, 1)


def edit_before_reading(monkeypatch, path, versions):
    """Each build reads the next version of the file, and not the one that was hashed."""
    versions = iter(versions)

    def build_rows(*arguments):
        if version := next(versions, None):
            path.write_text(version)
        build.build_rows(*arguments)

    monkeypatch.setattr(cache, "build_rows", build_rows)


@pytest.mark.parametrize("has_clock", [True, False])
def test_a_file_edited_while_it_is_tokenized_spoils_no_entry(space, monkeypatch, has_clock):
    if not has_clock:
        monkeypatch.setattr(cache, "stamp", lambda _, now=time.time_ns(): [now])  # noqa: B008
        monkeypatch.setattr(cache, "_COARSEST_CLOCK_NS", 10**12)
    path = space.write("a.jsonl", ROWS)
    edit_before_reading(monkeypatch, path, [json_lines(ROWS).replace("A7", "B7")])
    assert space.trained(space.prepare(path).train)[7] == ["B7<|im_end|>"]
    assert space.trained(space.prepare(space.write("a.jsonl", ROWS)).train)[7] == ["A7<|im_end|>"]


def test_a_file_that_is_still_being_written_is_named(space, monkeypatch):
    path = space.write("a.jsonl", ROWS[:1])
    edit_before_reading(monkeypatch, path, [json_lines(ROWS)[:200], json_lines(ROWS)[:400]])
    with pytest.raises(UserError, match=r"a.jsonl keeps changing"):
        space.prepare(path)
    assert not [entry for entry in (space.folder / "cache").iterdir() if entry.is_dir()]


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


@pytest.mark.timeout(60)
@pytest.mark.parametrize("delay", [0, 0.002, 0.01, 0.03])
def test_a_killed_worker_ends_in_a_message_even_while_it_hands_back_its_result(monkeypatch, delay):
    def encode(index, _):
        if index == 12:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return bytes(2**23)

    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    encoder = SimpleNamespace(encode=encode, source=Source("a.jsonl"))
    with pytest.raises(LorapipeError, match=r"a.jsonl: a process that was tokenizing it was killed"):
        for _ in workers.encode_all(encoder, ((index, []) for index in itertools.count())):
            pass


def test_a_bad_row_ends_every_rank_with_one_message(space):
    entry = space.entry([*ROWS, {"messages": "oops"}])
    run = train(space.folder, {"model": space.model, "pipeline_stages": 2, "datasets": [entry]}, check=False)
    assert run.statuses == [2, 2]
    assert run.output.count("line 41") == 1
    assert "Traceback" not in run.output
