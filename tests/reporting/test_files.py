import json
import math
import re
import resource
import signal
from contextlib import contextmanager

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as ServerAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG

TRAIN, EVAL = "train/loss", "eval/[red]set/loss"


def entries(run):
    lines = (run.folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def event_files(run):
    return sorted(run.folder.glob("*tfevents*"))


def curve(run, tag):
    """The points of a tag, which must be the same in both formats. Events are read raw, so nothing hides a double."""
    events = [event for path in event_files(run) for event in LegacyEventFileLoader(str(path)).Load()]
    points = [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag]
    assert points == [(entry["step"], entry[tag]) for entry in entries(run) if tag in entry]
    return points


@contextmanager
def disk_full_after(size):
    """Writes are cut short at `size` bytes, and then fail."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_the_overview_is_written_once_and_has_both_losses_in_one_chart(run):
    for start_step in (0, 0, 1):
        with run.reporter(start_step) as reporter:
            run.train(reporter, start_step + 1)
    (event,) = EventAccumulator(str(run.folder)).Reload().Tensors(CONFIG_SUMMARY_TAG)
    (pattern,) = Layout.FromString(event.tensor_proto.string_val[0]).category[0].chart[0].multiline.tag
    assert [tag for tag in (TRAIN, EVAL, "train/loss_quantile_0.100") if re.match(pattern, tag)] == [TRAIN, EVAL]


def test_one_entry_for_each_logged_step(run):
    with run.reporter(logging_steps=3) as reporter:
        run.evaluate(reporter, 0)
        for number in range(1, 8):
            run.train(reporter, number)
            if number in (3, 4):
                run.evaluate(reporter, number)
    assert [entry["step"] for entry in entries(run)] == [0, 3, 4, 6, 7]
    assert entries(run)[1] == {
        "step": 3,
        "train/loss": 3,
        "train/grad_norm": 2,
        "train/lr": 0.5,
        "train/tokens_per_second": 1234.5,
        "train/epoch": 0.25,
        EVAL: -3,
        "eval/eval_time_sec": 1.5,
    }
    assert curve(run, TRAIN) == [(3, 3), (6, 6), (7, 7)]
    assert curve(run, EVAL) == [(0, 0), (3, -3), (4, -4)]


def test_a_step_is_on_disk_as_soon_as_it_is_reported(run):
    with run.reporter() as reporter:
        run.train(reporter, 1)
        assert curve(run, TRAIN) == [(1, 1)]
        run.evaluate(reporter, 1)
        assert curve(run, EVAL) == [(1, -1)]


def test_tensorboard_reads_the_histograms(run):
    with run.reporter() as reporter:
        run.train(reporter, 1)
    (event,) = EventAccumulator(str(run.folder)).Reload().Histograms("train/log_loss_hist")
    found = event.histogram_value
    assert (found.min, found.max, found.num, found.bucket_limit, found.bucket) == (0, 3, 6, [1, 3], [4, 2])


def test_other_ranks_only_know_which_steps_are_logged(run, capsys):
    with run.reporter(is_main=False, logging_steps=3) as reporter:
        run.train(reporter, 3)
        run.evaluate(reporter, 3)
        assert [number for number in range(1, 8) if reporter.logs(run.step(number))] == [3, 6, 7]
    assert not list(run.folder.iterdir())
    assert not capsys.readouterr().out


def test_values_that_json_lacks_are_null(run):
    with run.reporter() as reporter:
        run.train(reporter, 1, loss=math.nan, grad_norm=math.inf, perplexity=1e300)
    (entry,) = entries(run)
    assert (entry[TRAIN], entry["train/grad_norm"], entry["train/perplexity"]) == (None, None, 1e300)
    assert EventAccumulator(str(run.folder)).Reload().Scalars("train/perplexity")[0].value == math.inf


def test_resuming_doubles_no_step(run):
    for run.base, start, end in (0, 0, 6), (10, 4, 6), (20, 2, 3), (30, 3, 5):
        with run.reporter(start_step=start) as reporter:
            for number in range(start + 1, end + 1):
                run.train(reporter, number)
                run.evaluate(reporter, number)
    assert curve(run, TRAIN) == [(1, 1), (2, 2), (3, 23), (4, 34), (5, 35)]
    assert curve(run, EVAL) == [(1, -1), (2, -2), (3, -23), (4, -34), (5, -35)]
    assert [event.value for event in EventAccumulator(str(run.folder)).Reload().Scalars(TRAIN)] == [1, 2, 23, 34, 35]


def test_a_running_tensorboard_forgets_the_dropped_steps(run):
    server = ServerAccumulator(str(run.folder), size_guidance={"tensors": 0})
    for start, end in (0, 5), (2, 3):
        with run.reporter(start_step=start) as reporter:
            run.train(reporter, *range(start + 1, end + 1))
        server.Reload()
    assert [event.step for event in server.Tensors(TRAIN)] == [1, 2, 3]


def test_an_eval_of_the_resumed_step_joins_its_entry_once(run):
    with run.reporter() as reporter:
        run.train(reporter, 1, 2)
    for _ in range(2):
        with run.reporter(start_step=2) as reporter:
            run.evaluate(reporter, 2)
    assert len(entries(run)) == 2
    assert (curve(run, TRAIN), curve(run, EVAL)) == ([(1, 1), (2, 2)], [(2, -2)])


@pytest.mark.parametrize("cut", [1, 5, 100])
def test_a_cut_off_end_is_dropped(run, cut):
    with run.reporter() as reporter:
        run.train(reporter, 1, 2)
    for path in run.folder.iterdir():
        path.write_bytes(path.read_bytes()[:-cut])
    with run.reporter(start_step=2) as reporter:
        run.train(reporter, 3)
    assert curve(run, TRAIN) == [(1, 1), (3, 3)]


def test_a_full_disk_tears_and_loses_nothing(run, monkeypatch):
    # The limit also holds for the files that pytest captures output in.
    warnings = []
    monkeypatch.setattr("lorapipe.reporting.reporter.logger.warning", lambda *words: warnings.append(words[1]))
    monkeypatch.setattr("lorapipe.reporting.progress.console.quiet", True)
    with run.reporter() as reporter:
        run.train(reporter, 1)
        with disk_full_after((run.folder / "metrics.jsonl").stat().st_size + 10):
            run.evaluate(reporter, 1)
            run.train(reporter, 2, 3)
        assert (curve(run, TRAIN), curve(run, EVAL)) == ([(1, 1)], [])
        assert warnings == ["metrics.jsonl", "TensorBoard"]
    assert (curve(run, TRAIN), curve(run, EVAL)) == ([(1, 1), (2, 2), (3, 3)], [(1, -1)])
