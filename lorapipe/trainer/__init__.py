"""Builds the parts of a run, hands them to each other, and drives the loop."""

from lorapipe.trainer.build import build_run, load_data
from lorapipe.trainer.run import Run, train

__all__ = ["Run", "build_run", "load_data", "train"]
