import json
from unittest.mock import MagicMock

import numpy as np
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from lorapipe.core.state import Histogram, Metrics


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
    yield
    wandb.teardown()


@pytest.fixture
def fake_run(monkeypatch):
    monkeypatch.setattr(wandb, "init", MagicMock(return_value=MagicMock(step=0)))
    return wandb.init.return_value


def records(path):
    """A `.wandb` file is a LevelDB log: 7-byte heads, and records that may be split at 32 KiB blocks."""
    data, offset, pieces = path.read_bytes(), 7, b""
    while offset < len(data):
        if -offset % 32768 < 7:
            offset += -offset % 32768
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        pieces += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_an_offline_run_gets_the_same_numbers(run, caplog):
    with run.reporter(run_name="mine", wandb={"project": "tests", "tags": ["a"]}) as reporter:
        run.evaluate(reporter, 0)
        run.train(reporter, 1, 2)
        run.evaluate(reporter, 2)
    wandb.teardown()
    assert "Cannot report" not in caplog.text
    (path,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    described = next(record.run for record in records(path) if record.HasField("run"))
    assert (described.project, described.display_name, list(described.tags)) == ("tests", "mine", ["a"])
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records(path)
        if record.HasField("history")
    ]
    for row, line in zip(rows, (run.folder / "metrics.jsonl").read_text().splitlines(), strict=True):
        entry = json.loads(line)
        assert entry == {tag: row["_step" if tag == "step" else tag] for tag in entry}
    assert (rows[1]["train/log_loss_hist.bins"], rows[1]["train/log_loss_hist.values"]) == ([0, 1, 3], [4, 2])


def test_two_runs_are_open_at_once_as_in_a_sweep(run, tmp_path_factory):
    other = type(run)(tmp_path_factory.mktemp("other"))
    with run.reporter(run_name="a", wandb={}) as first, other.reporter(run_name="b", wandb={}) as second:
        run.train(first, 1, 2)
        other.train(second, 1)
    wandb.teardown()
    for each, name, steps in (run, "a", 2), (other, "b", 1):
        found = list(records(next(each.folder.glob("wandb/offline-run-*/*.wandb"))))
        assert {record.run.display_name for record in found if record.HasField("run")} == {name}
        assert sum(record.HasField("history") for record in found) == steps


def test_resuming_goes_on_with_the_same_run(run, fake_run):
    with run.reporter(wandb={}) as reporter:
        run.train(reporter, 1, 2, 3)
    fake_run.step = 4
    with run.reporter(start_step=2, wandb={}) as reporter:
        run.train(reporter, 3, 4)
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (second["id"], second["resume"]) == (first["id"], "allow")
    assert [call.kwargs["step"] for call in fake_run.log.call_args_list] == [1, 2, 3, 4]


@pytest.mark.parametrize(("size", "sent_size"), [(40, 40), (512, 512), (513, 257), (1025, 342)])
def test_each_bin_that_is_sent_counts_the_values_between_its_edges(run, fake_run, size, sent_size):
    """W&B takes 512 bins at most."""
    values = np.random.default_rng(0).uniform(0, size**2, 20_000)
    counts, edges = np.histogram(values, np.arange(size + 1) ** 2)
    with run.reporter(wandb={}) as reporter:
        reporter.evaluation(0, {"a": Metrics({}, {"h": Histogram(edges.tolist(), counts.tolist())})}, 1)
    sent = fake_run.log.call_args.args[0]["eval/a/h"]
    assert (len(sent.histogram), sent.bins[0], sent.bins[-1]) == (sent_size, 0, size**2)
    assert sent.histogram == np.histogram(values, sent.bins)[0].tolist()


@pytest.mark.parametrize("call", ["init", "log", "finish"])
def test_a_failure_is_named_once_and_stops_nothing(run, fake_run, caplog, call):
    getattr(wandb if call == "init" else fake_run, call).side_effect = RuntimeError("no network")
    with run.reporter(wandb={}) as reporter:
        run.train(reporter, 1, 2)
    assert caplog.text.count("no network") == 1
    assert len((run.folder / "metrics.jsonl").read_text().splitlines()) == 2


def test_the_run_goes_to_the_entity(run, fake_run):
    with run.reporter(wandb={"project": "tests", "entity": "team"}) as reporter:
        run.train(reporter, 1)
    assert wandb.init.call_args.kwargs["entity"] == "team"
