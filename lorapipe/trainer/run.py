"""The training loop."""

from dataclasses import dataclass

from lorapipe.config import Config
from lorapipe.dataloader import PipelineDataLoader
from lorapipe.distributed.context import RankContext
from lorapipe.reporting import Reporter
from lorapipe.saver import Saver
from lorapipe.trainer.evaluator import Evaluator
from lorapipe.trainer.memory import MemoryWatch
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

    def evaluate(self, step_number: int) -> None:
        results, seconds = self.evaluator.run()
        self.reporter.evaluation(step_number, results, seconds)
        self.saver.note_eval(step_number, {name: metrics.scalars["loss"] for name, metrics in results.items()})


def train(run: Run) -> None:
    start = run.saver.restore()
    with run.reporter, run.context.watching(), run.memory.explaining():
        if start.step == 0 and run.evaluator.is_due_first():
            run.evaluate(0)
        for step in run.loader.steps(start):
            metrics = run.train_step(step, detailed=run.reporter.logs(step))
            run.reporter.train_step(step, metrics)
            if step.number == start.step + 1:
                run.memory.compare(has_optimizer_state=start.step > 0 and run.config.load_optimizer_states)
            if run.evaluator.is_due(step):
                run.evaluate(step.number)
            run.saver.after_step(step, metrics.scalars)
            if run.saver.has_stopped:
                return
    # The watchdog is off here, since an upload may take long without being a stall.
    run.saver.finish()
