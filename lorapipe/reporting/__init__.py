"""Where a run's metrics go: the terminal, `metrics.jsonl`, TensorBoard and Weights & Biases."""

from lorapipe.reporting.reporter import Reporter
from lorapipe.reporting.summary import Summary

__all__ = ["Reporter", "Summary"]
