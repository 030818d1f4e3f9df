"""What the user watches: a bar on a terminal, and plain lines in a log."""

import time
from collections import deque

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from lorapipe.config import Config
from lorapipe.core.batch import Step
from lorapipe.core.console import clock, console
from lorapipe.core.escaping import one_line
from lorapipe.core.state import Metrics

RECENT_STEPS = 200
"""The time left comes from the pace of so many steps, with the evals and saves between them."""


class ProgressDisplay:
    def __init__(self, config: Config, start_step: int, total_steps: int, label: str = "") -> None:
        self._label = label
        self._steps_per_print = config.steps_per_print
        self._total_steps = total_steps
        self._began = time.monotonic()
        self._step_ends = deque([self._began], maxlen=RECENT_STEPS + 1)
        self._bar = Progress(
            TextColumn(
                "{task.description}",
                style="bold",
                markup=False,
                table_column=Column(max_width=40 if label else 20, no_wrap=True),
            ),
            BarColumn(bar_width=None),
            TextColumn("{task.completed}/{task.total}  {task.fields[status]}", markup=False),
            console=console,
            refresh_per_second=2,
            expand=True,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task(
            label or one_line(config.run_name or "Training"), total=total_steps, completed=start_step, status=""
        )
        self._bar.start()

    def train_step(self, step: Step, scalars: dict[str, float]) -> None:
        self._step_ends.append(time.monotonic())
        loss = f"loss {scalars['loss']:z.4f}" if "loss" in scalars else "skipped"
        loss += f"  reward {scalars['reward']:.4f}" if "reward" in scalars else ""
        speed = f"{scalars['tokens_per_second']:,.0f} tokens/s"
        if console.is_interactive:
            self._bar.update(self._task, completed=step.number, status=f"{loss}  {speed}  {self._time(step)}")
        elif step.number % self._steps_per_print == 0 or step.is_last:
            norm = f"  grad norm {scalars['grad_norm']:.3g}" if "grad_norm" in scalars else ""
            console.print(
                f"{self._label}step {step.number}/{self._total_steps}  epoch {scalars['epoch']:.2f}  {loss}{norm}"
                f"  lr {scalars['lr']:.2e}  {speed}  {self._time(step)}"
            )

    def evaluation(self, step_number: int, results: dict[str, Metrics], seconds: float) -> None:
        if len(self._step_ends) == 1:
            self._step_ends[0] = time.monotonic()  # An eval before training says nothing of the pace.
        losses = [
            f"{one_line(name)} {metric} {found.scalars[metric]:.4f}"
            for name, found in results.items()
            if (metric := "reward" if "reward" in found.scalars else "loss") in found.scalars
        ]
        console.print("  ".join([f"{self._label}eval at step {step_number}", *losses, f"took {clock(seconds)}"]))

    def close(self) -> None:
        self._bar.stop()

    def _time(self, step: Step) -> str:
        if step.is_last:
            return f"took {clock(self._step_ends[-1] - self._began)}"
        pace = (self._step_ends[-1] - self._step_ends[0]) / (len(self._step_ends) - 1)
        return f"{clock(pace * max(0, self._total_steps - step.number))} left"
