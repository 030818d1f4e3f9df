"""The runs' loss curves, as a picture. Only `--plot` imports this module, since matplotlib is slow to load."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lorapipe.comparison.ranking import Comparison
from lorapipe.comparison.run import Run, State
from lorapipe.comparison.settings import shown_settings
from lorapipe.comparison.table import folder_names, setting_lines
from lorapipe.errors import UserError

_LEGEND_CHARACTERS = 130
_MOST_MARKERS = 40
# A `$` in a folder's name or in a value must not begin a formula.
_PLAIN_TEXT: dict[Any, bool] = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


def write_plot(comparison: Comparison, path: Path) -> None:
    """In the format that the file's ending names."""
    formats = sorted(FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"})  # That one needs LaTeX.
    if (ending := path.suffix.lower().removeprefix(".")) not in formats:
        raise UserError(f"--plot {path}: the file's ending chooses the format, and is one of {', '.join(formats)}.")
    picture = io.BytesIO()
    with rc_context(_PLAIN_TEXT), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        draw(comparison).savefig(picture, format=ending, dpi=150, bbox_inches="tight")
    try:
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise UserError(f"--plot {path}: cannot be written: {error.strerror}.") from error


def draw(comparison: Comparison) -> Figure:
    runs = comparison.runs
    panels = {"Training loss": [run.curves.train_losses for run in runs]}
    if any(run.curves.eval_losses for run in runs):
        panels["Eval loss"] = [run.curves.eval_losses for run in runs]
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    colours = _colours(len(runs))
    all_axes = figure.subplots(1, len(panels), sharex=True, squeeze=False)[0]
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        axes.set(title=title, xlabel="step")
        _draw_curves(axes, runs, curves, colours)

    # The legend hangs below the figure, and the saved picture grows to hold it, however long it is.
    handles = [Line2D([], [], color=colour, linewidth=3) for colour in colours]
    labels = _labels(comparison)
    for caution in comparison.cautions:
        handles.append(Line2D([], [], linestyle="none"))
        labels.append(fill(caution, _LEGEND_CHARACTERS))
    figure.legend(handles, labels, loc="upper left", bbox_to_anchor=(0.02, 0), frameon=False, fontsize=9)
    return figure


def _draw_curves(axes: Axes, runs: Sequence[Run], curves: list[dict[int, float]], colours: list[Any]) -> None:
    # The best run is drawn last, to lie on top.
    for curve, colour in reversed(list(zip(curves, colours, strict=True))):
        steps = sorted(curve)
        marker = "o" if len(steps) <= _MOST_MARKERS else ""
        axes.plot(steps, [curve[step] for step in steps], color=colour, linewidth=1.2, marker=marker, markersize=3)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    # A diverged run may leave the picture, since it would flatten all the others.
    sound = [curve for run, curve in zip(runs, curves, strict=True) if run.state != State.DIVERGED]
    losses = [loss for curve in sound for loss in curve.values() if not math.isnan(loss)]
    if len(sound) < len(curves) and len(set(losses)) > 1:
        spread = max(losses) - min(losses)
        lowest = min(loss for curve in curves for loss in curve.values() if not math.isnan(loss))
        axes.set_ylim(lowest - 0.05 * spread, min(axes.get_ylim()[1], max(losses) + 0.5 * spread))


def _labels(comparison: Comparison) -> list[str]:
    """Each run's number in the table, its settings, and its folder if those do not tell it from another run."""
    shown = [shown_settings(run, comparison.keys) for run in comparison.runs]
    _, names = folder_names(comparison.runs)
    labels = []
    for number, (run, name, own) in enumerate(zip(comparison.runs, names, shown, strict=True), start=1):
        lines = [name] * (not own or shown.count(own) > 1) + setting_lines(own, _LEGEND_CHARACTERS)
        text = "\n".join(fill(line, _LEGEND_CHARACTERS) for line in lines)
        labels.append(f"#{number}  {text}" + f"  ({run.state})" * (run.state != State.FINISHED))
    return labels


def _colours(count: int) -> list[Any]:
    distinct = colormaps["tab10"]
    palette = distinct if count <= distinct.N else colormaps["turbo"].resampled(count)
    return [palette(index) for index in range(count)]
