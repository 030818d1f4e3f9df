"""Builds the parts of a run, hands them to each other, and drives the loop."""

from lorapipe.trainer.build import build_job, load_data
from lorapipe.trainer.run import Run, train
from lorapipe.trainer.sweep import conclude_sweep

__all__ = ["Run", "build_job", "conclude_sweep", "load_data", "train"]
