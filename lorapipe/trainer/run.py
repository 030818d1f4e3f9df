"""The training loop."""

import time
from dataclasses import dataclass

from lorapipe.config import Config
from lorapipe.core.batch import Position
from lorapipe.dataloader import PipelineDataLoader
from lorapipe.distributed.context import RankContext
from lorapipe.errors import RewardError, StepAbandoned
from lorapipe.reporting import Reporter, Summary
from lorapipe.saver import Saver
from lorapipe.saver.exports import BEST, FINAL
from lorapipe.trainer.evaluator import Evaluator
from lorapipe.trainer.memory import MemoryWatch
from lorapipe.trainer.samples import SampleWriter
from lorapipe.trainer.step import TrainStep


@dataclass(frozen=True)
class Run:
    """The parts that the loop drives. Every rank has its own, and all ranks call them in step."""

    config: Config
    context: RankContext
    loader: PipelineDataLoader
    train_step: TrainStep
    evaluator: Evaluator
    saver: Saver
    reporter: Reporter
    memory: MemoryWatch
    samples: SampleWriter | None = None

    def evaluate(self, step_number: int) -> None:
        results, seconds = self.evaluator.run(step_number)
        if results:
            self.reporter.evaluation(step_number, results, seconds)
        if losses := {name: each.scalars["loss"] for name, each in results.items() if "loss" in each.scalars}:
            self.saver.note_eval(step_number, losses)
        if self.samples:
            self.reporter.samples(step_number, self.samples.run(step_number))


def train(run: Run) -> Summary:
    start, began = run.saver.restore(), time.monotonic()
    # The trackers close last, so that no save waits for them.
    with run.reporter:
        with run.context.watching(), run.memory.explaining():
            try:
                _take_steps(run, start)
            except StepAbandoned:
                run.saver.stop_here()
            except RewardError as error:
                run.saver.stop_here()
                raise RewardError(f"{error}\n{_how_to_go_on(run.saver)}") from None
        # The watchdog is off here, since an upload may take long without being a stall.
        if not run.saver.has_stopped:
            run.saver.finish()
        return _summarize(run.saver, start, time.monotonic() - began)


def _take_steps(run: Run, start: Position) -> None:
    if start.step == 0 and run.evaluator.is_due_first():
        run.evaluate(0)
    elif run.saver.owes_eval:
        run.evaluate(start.step)
        run.saver.export_if_best()
    for step in run.loader.steps(start):
        metrics = run.train_step(step, detailed=run.reporter.logs(step))
        run.reporter.train_step(step, metrics)
        if step.number == start.step + 1:
            run.memory.compare(has_optimizer_state=start.step > 0 and run.config.load_optimizer_states)
        try:
            if run.evaluator.is_due(step):
                run.evaluate(step.number)
        except (StepAbandoned, RewardError):
            run.saver.after_step(step, metrics.scalars, owes_eval=True)
            raise
        run.saver.after_step(step, metrics.scalars)
        if run.saver.has_stopped:
            return


def _how_to_go_on(saver: Saver) -> str:
    if not saver.position.step:
        return "Nothing had been trained yet."
    return f"The run is saved after step {saver.position.step}. Mend that, and add --resume_from_checkpoint to go on."


def _summarize(saver: Saver, start: Position, seconds: float) -> Summary:
    eval_losses, best_step = saver.results()
    return Summary(
        folder=saver.folder,
        steps=range(start.step + 1, saver.position.step + 1),
        seconds=seconds,
        eval_losses=eval_losses,
        best=saver.folder / BEST if best_step else None,
        best_step=best_step,
        final=None if saver.has_stopped else saver.folder / FINAL,
        is_adapter=saver.model.is_adapter,
    )
