"""The comparison in the terminal. What does not fit beside the results moves below them, so that nothing is cut."""

import math
import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from lorapipe.comparison.record import Key
from lorapipe.comparison.run import Run
from lorapipe.comparison.settings import plain, shown_settings

_GAP = "  "


@dataclass(frozen=True)
class _Column:
    header: tuple[str, str]
    """Two lines, to keep the column narrow."""
    cells: Sequence[str]
    is_numeric: bool = False

    @property
    def width(self) -> int:
        return max(map(cell_len, [*self.header, *self.cells]))

    def lines(self) -> Iterator[str]:
        width = self.width
        for text in *self.header, *self.cells:
            padding = " " * (width - cell_len(text))
            yield padding + text if self.is_numeric else text + padding


@dataclass(frozen=True)
class RunTable:
    """Laid out by hand, because rich's table folds or cuts a cell that is too wide."""

    runs: Sequence[Run]
    keys: Sequence[Key]
    notes: Sequence[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # A line that is still too long is left to the terminal, so that it can be copied whole.
        yield Text("\n", no_wrap=True, overflow="ignore").join(self._lines(options.max_width))

    def _lines(self, width: int) -> Iterator[Text]:
        parent, names = folder_names(self.runs)
        shown = [shown_settings(run, self.keys) for run in self.runs]
        numbers = _Column(("", "#"), [str(number + 1) for number in range(len(self.runs))], is_numeric=True)
        settings = [_Column(("", key), [each[key] for each in shown]) for key in shown[0]]
        results = self._result_columns()
        whole = [numbers, _Column(("", "run"), names), *settings, *results]

        yield Text(f"Runs in {plain(str(parent))}, best first:")
        if _fits(whole, width):
            yield from _grid(whole)
        elif _fits(without_names := [numbers, *settings, *results], width):
            yield from _grid(without_names)
            yield from _listing(numbers, names)
        else:
            yield from _grid([numbers, *results])
            yield from _settings_below(numbers, names, shown, width)
        if self.notes:
            yield Text()
        for note in self.notes:
            yield Text(textwrap.fill(plain(note), width, subsequent_indent=_GAP, break_long_words=False), "yellow")

    def _result_columns(self) -> list[_Column]:
        runs, figures = self.runs, {}
        if any(run.best_eval or run.curves.eval_losses for run in runs):
            figures["best", "eval"] = [_loss(run.best_eval.loss if run.best_eval else None) for run in runs]
            figures["at", "step"] = [str(run.best_eval.step) if run.best_eval else "-" for run in runs]
            figures["last", "eval"] = [_loss(run.last_eval_loss) for run in runs]
        if not all(run.best_eval for run in runs):
            figures["train", "loss"] = [_loss(run.train_loss) for run in runs]
        figures["", "step"] = [str(run.step) for run in runs]
        figures["", "tokens/s"] = [_speed(run.tokens_per_second) for run in runs]
        columns = [_Column(header, cells, is_numeric=True) for header, cells in figures.items()]
        return [*columns, _Column(("", "state"), [run.state for run in runs])]


def folder_names(runs: Sequence[Run]) -> tuple[Path, list[str]]:
    """The folder that holds all the runs, and the path of each from there."""
    parent = Path(os.path.commonpath([run.folder.parent for run in runs]))
    return parent, [plain(str(run.folder.relative_to(parent))) for run in runs]


def setting_lines(settings: dict[str, str], width: int) -> list[str]:
    """As many settings on a line as fit. None is ever split."""
    lines: list[str] = []
    for key, value in settings.items():
        if lines and cell_len(joined := f"{lines[-1]}{_GAP}{key}={value}") <= width:
            lines[-1] = joined
        else:
            lines.append(f"{key}={value}")
    return lines


def _settings_below(numbers: _Column, names: list[str], shown: list[dict[str, str]], width: int) -> Iterator[Text]:
    """With a column for each run where that fits, and else with a paragraph for each."""
    by_run = [_Column(("", f"#{number}"), list(own.values())) for number, own in zip(numbers.cells, shown, strict=True)]
    if _fits(transposed := [_Column(("", "setting"), list(shown[0])), *by_run], width) and shown[0]:
        yield from _grid(transposed)
        yield from _listing(numbers, names)
        return
    yield Text()
    indent = " " * numbers.width + _GAP * 2
    for number, name, own in zip(numbers.cells, names, shown, strict=True):
        yield Text(f"{number:>{numbers.width}}{_GAP}{name}")
        yield from (Text(indent + line) for line in setting_lines(own, width - len(indent)))


def _listing(numbers: _Column, names: list[str]) -> Iterator[Text]:
    return _grid([numbers, _Column(("", "run"), names)])


def _fits(columns: list[_Column], width: int) -> bool:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1) <= width


def _grid(columns: list[_Column]) -> Iterator[Text]:
    for index, cells in enumerate(zip(*(column.lines() for column in columns), strict=True)):
        yield Text(_GAP.join(cells).rstrip(), "bold" if index < len(columns[0].header) else "")


def _loss(loss: float | None) -> str:
    if loss is None:
        return "-"
    return "NaN" if math.isnan(loss) else f"{loss:z.4f}" if abs(loss) < 1e4 else f"{loss:.1e}"


def _speed(speed: float | None) -> str:
    return "-" if speed is None else f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"
