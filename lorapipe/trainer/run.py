"""The training loop. It drives one run, or in a sweep one for each variant."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from lorapipe.config import Config
from lorapipe.core.batch import Position, Step
from lorapipe.core.run_files import BEST, FINAL
from lorapipe.core.state import Metrics
from lorapipe.dataloader import PipelineDataLoader
from lorapipe.distributed.context import RankContext
from lorapipe.errors import DivergedError, RewardError, StepAbandoned
from lorapipe.reporting import Reporter, Summary
from lorapipe.saver import Saver
from lorapipe.trainer.evaluator import Evaluator
from lorapipe.trainer.memory import MemoryWatch
from lorapipe.trainer.samples import SampleWriter
from lorapipe.trainer.step import TrainStep, take_steps

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Run:
    """The parts that train one model into one folder. Every rank has its own, and all ranks call them in step."""

    config: Config
    loader: PipelineDataLoader
    train_step: TrainStep
    evaluator: Evaluator
    saver: Saver
    reporter: Reporter
    samples: SampleWriter | None = None
    has_diverged: bool = False

    @property
    def goes_on(self) -> bool:
        return not (self.has_diverged or self.saver.has_stopped or self.saver.is_done)

    def evaluate_if_owed(self) -> None:
        """Before the first step of this start."""
        if self.saver.position.step == 0 and self.evaluator.is_due_first():
            self.evaluate(0)
        elif self.saver.owes_eval:
            self.evaluate(self.saver.position.step)
            self.saver.after_owed_eval()

    def evaluate(self, step_number: int) -> None:
        results, seconds = self.evaluator.run(step_number)
        if results:
            self.reporter.evaluation(step_number, results, seconds)
        if losses := {name: each.scalars["loss"] for name, each in results.items() if "loss" in each.scalars}:
            self.saver.note_eval(step_number, losses)
        if self.samples:
            self.reporter.samples(step_number, self.samples.run(step_number))

    @contextmanager
    def dropping_out(self) -> Iterator[None]:
        """A variant of a sweep that diverges in this block ends, and leaves the others to go on."""
        try:
            yield
        except DivergedError as error:
            if not self.saver.is_in_sweep:
                raise
            self.has_diverged = self.reporter.has_failed = True
            logger.warning("%s has diverged, and drops out. %s", self.saver.variant.name, error)

    def summarize(self, start: Position, seconds: float) -> Summary:
        saver = self.saver
        eval_losses, best_step = saver.results()
        return Summary(
            folder=saver.folder,
            steps=range(start.step + 1, saver.position.step + 1),
            seconds=seconds,
            eval_losses=eval_losses,
            best=saver.folder / BEST if best_step else None,
            best_step=best_step,
            final=None if saver.has_stopped or self.has_diverged else saver.folder / FINAL,
            is_adapter=saver.model.is_adapter,
        )


def train(runs: Sequence[Run], context: RankContext, memory: MemoryWatch) -> list[Summary]:
    starts, began = [run.saver.restore() for run in runs], time.monotonic()
    # The trackers close last, so that no save waits for them.
    with ExitStack() as trackers:
        for run in runs:
            trackers.enter_context(run.reporter)
        with context.watching(), memory.explaining():
            try:
                _take_steps(runs, memory)
            except StepAbandoned:
                _stop(runs)
            except RewardError as error:
                _stop(runs)
                raise RewardError(f"{error}\n{_how_to_go_on(runs)}") from None
        # The watchdog is off here, since an upload may take long without being a stall.
        for run in runs:
            if not run.saver.has_stopped and not run.has_diverged:
                with run.dropping_out():
                    run.saver.finish()
        return [run.summarize(start, time.monotonic() - began) for run, start in zip(runs, starts, strict=True)]


def _take_steps(runs: Sequence[Run], memory: MemoryWatch) -> None:
    """A kill between two variants' checkpoints leaves them at different steps, so each run draws its own."""
    for run in runs:
        with run.dropping_out():
            run.evaluate_if_owed()
    has_optimizer_state = any(run.saver.position.step and run.config.load_optimizer_states for run in runs)
    batches = {run: run.loader.steps(run.saver.position) for run in runs}
    while steps := {run: next(batches[run]) for run in runs if run.goes_on}:
        prepared = (run.train_step.prepare(step, detailed=run.reporter.logs(step)) for run, step in steps.items())
        metrics = dict(zip(steps, take_steps(prepared), strict=True))
        for run, step in steps.items():
            run.reporter.train_step(step, metrics[run])
        memory.compare_once(has_optimizer_state)
        _evaluate_and_save(runs, steps, metrics)


def _evaluate_and_save(runs: Sequence[Run], steps: dict[Run, Step], metrics: dict[Run, Metrics]) -> None:
    """If an eval is cut short, each run still records its step, and whether it owes an eval."""
    owing = [run for run, step in steps.items() if run.evaluator.is_due(step)]
    interruption = None
    try:
        while owing:
            owing[0].evaluate(steps[owing[0]].number)
            del owing[0]
    except (StepAbandoned, RewardError) as error:
        interruption = error
    quit_requests = [run.saver.takes_quit_request() for run in runs]
    for run, step in steps.items():
        with run.dropping_out():
            run.saver.after_step(step, metrics[run].scalars, owes_eval=run in owing, quits=any(quit_requests))
    if interruption:
        raise interruption


def _stop(runs: Sequence[Run]) -> None:
    for run in runs:
        if run.goes_on:
            with run.dropping_out():
                run.saver.stop_here()


def _how_to_go_on(runs: Sequence[Run]) -> str:
    if not (step := max(run.saver.position.step for run in runs)):
        return "Nothing had been trained yet."
    return f"The run is saved after step {step}. Mend that, and add --resume_from_checkpoint to go on."
