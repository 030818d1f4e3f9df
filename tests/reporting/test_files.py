import json
import math
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as ServerAccumulator
from tensorboard.context import RequestContext
from tensorboard.data.server_ingester import SubprocessServerDataIngester, get_server_binary
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG
from tensorboard.util.grpc_util import ChannelCredsType

from lorapipe.core.state import Metrics
from tests.distributed.waiting import wait_for

TRAIN, EVAL = "train/loss", "eval/[red]set/loss"


def entries(run):
    lines = (run.folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def curve(run, tag):
    """The points of a tag, which must be the same in `metrics.jsonl` and in both of TensorBoard's Python readers."""
    points = [(entry["step"], entry[tag]) for entry in entries(run) if tag in entry]
    script, server = (reader(str(run.folder)).Reload() for reader in (EventAccumulator, ServerAccumulator))
    scalars = script.Scalars(tag) if tag in script.Tags()["scalars"] else []
    tensors = server.Tensors(tag) if tag in server.Tags()["tensors"] else []
    assert [(event.step, event.value) for event in scalars] == points
    assert [(event.step, event.tensor_proto.float_val[0]) for event in tensors] == points
    return points


def served(run, tag):
    """The points that the `tensorboard` command shows by default. Its server ends when `ingester` is freed."""
    ingester = SubprocessServerDataIngester(
        get_server_binary(), str(run.folder), reload_interval=0, channel_creds_type=ChannelCredsType.LOCAL
    )
    ingester.start()

    def read():
        found = ingester.data_provider.read_scalars(
            RequestContext(), experiment_id="", plugin_name="scalars", downsample=100
        )
        return [(point.step, point.value) for point in found.get(".", {}).get(tag, [])]

    wait_for(read)
    return read()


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


def test_the_overview_is_there_once_and_has_both_losses_in_one_chart(run):
    for start_step in (0, 0, 1):
        with run.reporter(start_step) as reporter:
            run.train(reporter, start_step + 1)
    (event,) = ServerAccumulator(str(run.folder)).Reload().Tensors(CONFIG_SUMMARY_TAG)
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
    assert (served(run, TRAIN), served(run, EVAL)) == (curve(run, TRAIN), curve(run, EVAL))


@pytest.mark.parametrize("seconds_ahead", [-1000, 0, 1000])
def test_resuming_doubles_no_step_of_version_0_1_whatever_its_clock_said(run, seconds_ahead):
    with run.reporter() as reporter:
        run.train(reporter, 1, 2, 3, 4, 5)
    next(run.folder.glob("events.*")).unlink()
    name = f"events.out.tfevents.{int(time.time()) + seconds_ahead}.lorapipe"
    shutil.copyfile(Path(__file__).parent / "stored/five_steps.events", run.folder / name)
    for run.base, start in (10, 2), (20, 3):
        with run.reporter(start_step=start) as reporter:
            run.train(reporter, start + 1, start + 2)
    assert served(run, TRAIN) == curve(run, TRAIN) == [(1, 1), (2, 2), (3, 13), (4, 24), (5, 25)]


def test_a_running_tensorboard_forgets_the_dropped_steps(run):
    server = ServerAccumulator(str(run.folder), size_guidance={"tensors": 0})
    for start, end in (0, 5), (2, 3):
        with run.reporter(start_step=start) as reporter:
            run.train(reporter, *range(start + 1, end + 1))
        server.Reload()
        time.sleep(1)  # As between real starts, the next file's name then has a later time.
    assert [event.step for event in server.Tensors(TRAIN)] == [1, 2, 3]


def test_starting_over_doubles_no_eval_before_training(run):
    for run.base in 10, 20:
        with run.reporter() as reporter:
            run.evaluate(reporter, 0)
            run.train(reporter, 1)
    assert (curve(run, TRAIN), curve(run, EVAL)) == ([(1, 21)], [(0, -20)])


@pytest.mark.parametrize("cut", [1, 5, 100])
def test_a_cut_off_end_is_dropped(run, cut):
    with run.reporter() as reporter:
        run.train(reporter, 1)
        reporter.evaluation(2, {"[red]set": Metrics(dict.fromkeys(["loss", "entropy", "perplexity"], 1))}, seconds=1)
    for path in run.folder.iterdir():
        path.write_bytes(path.read_bytes()[:-cut])
    with run.reporter(start_step=2) as reporter:
        run.train(reporter, 3)
    assert (curve(run, TRAIN), curve(run, EVAL)) == ([(1, 1), (3, 3)], [])
    assert served(run, TRAIN) == curve(run, TRAIN)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # That of the writer's thread.
@pytest.mark.parametrize("later", [[], [5]])
def test_a_full_disk_tears_and_loses_nothing(run, monkeypatch, later):
    # The limit also holds for the files that pytest captures output in.
    warnings = []
    monkeypatch.setattr("lorapipe.reporting.reporter.logger.warning", lambda *words: warnings.append(words[1]))
    monkeypatch.setattr("lorapipe.reporting.progress.console.quiet", True)
    with run.reporter() as reporter:
        run.train(reporter, 1)
        with disk_full_after((run.folder / "metrics.jsonl").stat().st_size + 10):
            run.evaluate(reporter, 1)
            run.train(reporter, 2, 3, 4)
        assert (curve(run, TRAIN), curve(run, EVAL)) == ([(1, 1)], [])
        assert warnings == ["metrics.jsonl", "TensorBoard"]
        run.train(reporter, *later)
    assert served(run, TRAIN) == curve(run, TRAIN) == [(number, number) for number in (1, 2, 3, 4, *later)]
    assert curve(run, EVAL) == [(1, -1)]
    assert len(list(run.folder.glob("events.*"))) == 2


def test_importing_the_reporter_loads_no_tensorboard():
    code = "import sys, lorapipe.reporting; sys.exit('tensorboard' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_tracker_that_hangs_holds_up_neither_training_nor_the_others(run, monkeypatch, caplog):
    freed = threading.Event()
    monkeypatch.setattr("lorapipe.reporting.reporter.WRITE_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr("lorapipe.reporting.reporter.TensorBoardRun.write", lambda *_: freed.wait())
    with run.reporter() as reporter:
        run.train(reporter, 1, 2, 3)
    freed.set()
    assert "TensorBoard does not answer" in caplog.text
    assert [json.loads(line)["step"] for line in (run.folder / "metrics.jsonl").read_text().splitlines()] == [1, 2, 3]
