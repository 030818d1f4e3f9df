"""Comparing runs by what their folders hold. It changes no file there, and needs neither torch nor the runs' data."""

from lorapipe.comparison.ranking import Comparison
from lorapipe.comparison.run import Run, State

__all__ = ["Comparison", "Run", "State"]
