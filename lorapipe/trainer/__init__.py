"""Builds the parts of a run, hands them to each other, and drives the loop."""

from lorapipe.trainer.run import train

__all__ = ["train"]
