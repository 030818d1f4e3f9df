"""The one object that the trainer hands its metrics to."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Protocol, Self

from lorapipe.config import Config
from lorapipe.core.batch import Step
from lorapipe.core.courier import Courier
from lorapipe.core.state import SAMPLE_KINDS, Metrics, Sample
from lorapipe.reporting.metrics_file import MetricsFile
from lorapipe.reporting.progress import ProgressDisplay
from lorapipe.reporting.samples_file import SamplesFile
from lorapipe.reporting.tensorboard_run import TensorBoardRun
from lorapipe.reporting.wandb_run import PATIENCE_SECONDS, WandbRun

logger = logging.getLogger(__name__)

WRITE_PATIENCE_SECONDS = 5.0
"""A launcher may allow only 30 s from its signal to the checkpoint."""


class Tracker(Protocol):
    def write(self, step: int, metrics: Metrics) -> None:
        """Takes whole tags. A step may come twice in a row: with its training, then with its eval."""

    def close(self, failed: bool) -> None: ...


class Reporter:
    """A context manager, which does nothing on ranks other than the main one.

    Entering it drops whatever the folder holds of the steps after `start_step`. No failure of a tracker is raised,
    and one that hangs is left to catch up by itself.
    """

    def __init__(
        self, config: Config, folder: Path, *, is_main: bool, start_step: int, total_steps: int, label: str = ""
    ) -> None:
        """The `label` tells the lines of a sweep's variants apart."""
        self.has_failed = False
        """Set it if the run fails and raises nothing."""
        self._config = config
        self._label = label
        self._folder = folder
        self._is_main = is_main
        self._start_step = start_step
        self._total_steps = total_steps
        self._display: ProgressDisplay | None = None
        self._trackers: dict[str, Tracker] = {}
        self._couriers: dict[str, Courier] = {}
        self._failing: set[str] = set()

    def __enter__(self) -> Self:
        if self._is_main:
            self._open("metrics.jsonl", lambda: MetricsFile(self._folder, self._start_step))
            for kind in SAMPLE_KINDS:
                self._open(f"{kind}.jsonl", partial(SamplesFile, self._folder, kind, self._start_step))
            self._open("TensorBoard", lambda: TensorBoardRun(self._folder, self._start_step))
            if self._config.wandb:
                self._open("Weights & Biases", lambda: WandbRun(self._config, self._folder))
            logger.info("Training to step %d, in %s", self._total_steps, self._folder)
            self._display = ProgressDisplay(self._config, self._start_step, self._total_steps, self._label)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._display:
            self._attempt("the terminal", self._display.close)
        for name, tracker in self._trackers.items():
            courier = self._couriers[name]
            if courier.drain(WRITE_PATIENCE_SECONDS):
                courier.send(partial(self._attempt, name, tracker.close, self.has_failed or kind is not None))
                if courier.drain(PATIENCE_SECONDS):
                    continue
            logger.warning("%s does not answer, and may lack the latest metrics.", name)

    def logs(self, step: Step) -> bool:
        """Whether this step's metrics are written. The same on all ranks."""
        return step.is_last or step.number % self._config.logging_steps == 0

    def train_step(self, step: Step, metrics: Metrics) -> None:
        """Call on every step, logged or not."""
        if self._display is None:
            return
        if self.logs(step):
            self._write(step.number, {"train": metrics})
            for kind, samples in metrics.samples.items():
                self.samples(step.number, samples, kind)
        self._attempt("the terminal", self._display.train_step, step, metrics.scalars)

    def evaluation(self, step_number: int, results: dict[str, Metrics], seconds: float) -> None:
        """Call after `train_step` of the same step, or with step 0."""
        if self._display is None:
            return
        groups = {f"eval/{name}": metrics for name, metrics in results.items()}
        self._write(step_number, groups | {"eval": Metrics({"eval_time_sec": seconds})})
        self._attempt("the terminal", self._display.evaluation, step_number, results, seconds)

    def samples(self, step_number: int, samples: list[Sample], kind: str = "samples") -> None:
        if samples:
            self._send(step_number, Metrics(samples={kind: samples}), only=(f"{kind}.jsonl", "TensorBoard"))

    def _open(self, name: str, make: Callable[[], Tracker]) -> None:
        self._couriers[name] = Courier(WRITE_PATIENCE_SECONDS)
        self._attempt(name, lambda: self._trackers.update({name: make()}))

    def _write(self, step_number: int, groups: dict[str, Metrics]) -> None:
        tagged = Metrics()
        for prefix, metrics in groups.items():
            tagged.scalars |= {f"{prefix}/{name}": float(value) for name, value in metrics.scalars.items()}
            tagged.histograms |= {
                f"{prefix}/{name}": value for name, value in metrics.histograms.items() if value.counts
            }
        self._send(step_number, tagged)

    def _send(self, step_number: int, metrics: Metrics, only: Collection[str] = ()) -> None:
        for name, tracker in self._trackers.items():
            if not only or name in only:
                self._couriers[name].send(partial(self._attempt, name, tracker.write, step_number, metrics))

    def _attempt(self, name: str, call: Callable[..., object], *arguments: object) -> None:
        """Days of training are worth more than their log. Each spell of failures is named once."""
        try:
            call(*arguments)
        except Exception as error:
            if name not in self._failing:
                self._failing.add(name)
                logger.warning("Cannot report to %s, and training goes on: %s: %s", name, type(error).__name__, error)
        else:
            self._failing.discard(name)
