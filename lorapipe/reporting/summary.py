"""The lines that a run ends with."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path

from lorapipe.core.console import clock


@dataclass(frozen=True)
class Summary:
    folder: Path
    steps: range
    """Those that this start took."""
    seconds: float
    eval_losses: dict[int, float | None]
    """The mean over the eval sets, by step. None where it was not finite."""
    best: Path | None
    best_step: int | None
    final: Path | None
    """None if the run was stopped, or has dropped out of its sweep."""
    is_adapter: bool

    def describe(self, config_flags: list[str], train_flags: list[str] | None) -> str:
        """The flags repeat this run. `train_flags` is None where that takes a launcher."""
        lines = [self._describe_steps(), *self._describe_losses()]
        lines += [f"Best export: {self.best} (step {self.best_step})"] if self.best else []
        lines += [f"Final export: {self.final}"] if self.final else []
        return "\n".join([*lines, self._next_command(config_flags, train_flags)])

    @property
    def _last_step(self) -> int:
        return self.steps.stop - 1

    @property
    def _losses(self) -> dict[int, float]:
        return {step: math.inf if loss is None else loss for step, loss in sorted(self.eval_losses.items())}

    @property
    def _is_worse(self) -> bool:
        """To the digits that are shown."""
        losses = [round(loss, 4) for loss in self._losses.values()]
        return bool(losses) and losses[-1] > losses[0]

    def _describe_steps(self) -> str:
        ending, count = "Finished" if self.final else "Stopped", len(self.steps)
        taken = f"{count:,} step{'s' * (count != 1)}{' since the resume' * (self.steps.start > 1)}"
        return f"{ending} after step {self._last_step}. {taken} took {clock(self.seconds)}."

    def _describe_losses(self) -> list[str]:
        if not (losses := self._losses):
            return []
        first, best, last = (
            self._loss_at(step) for step in (min(losses), min(losses, key=losses.__getitem__), max(losses))
        )
        if len(losses) == 1:
            return [f"Eval loss: {last}."]
        verdict = [f"The model got worse: its eval loss went from {first} to {last}."] * self._is_worse
        return [f"Eval loss: {first}, {last}. The best was {best}.", *verdict]

    def _loss_at(self, step: int) -> str:
        loss = self.eval_losses[step]
        moment = "the start" if step == 0 else "the end" if step == self._last_step and self.final else f"step {step}"
        return f"{'not finite' if loss is None else f'{loss:z.4f}'} at {moment}"

    def _next_command(self, config_flags: list[str], train_flags: list[str] | None) -> str:
        if not self.final:
            resume = ["--resume_from_checkpoint", str(self.folder)]
            if train_flags is None:
                return f"Next: launch the run as before, with {shlex.join(resume)}"
            return _next("lorapipe", "train", *config_flags, *train_flags, *resume)
        if self._is_worse and not self.best:
            advice = "No export beat the start. Try a lower optimizer.lr or fewer steps, and look at what was trained."
            return f"{advice}\n{_next('lorapipe', 'data', *config_flags)}"
        if self.is_adapter:
            return _next("lorapipe", "merge", self.best or self.final, self.folder / "merged")
        return _next("tensorboard", "--logdir", self.folder)


def _next(*words: str | Path) -> str:
    return f"Next: {shlex.join(map(str, words))}"
