"""Where a run's metrics go: the terminal, `metrics.jsonl`, TensorBoard and Weights & Biases."""

from lorapipe.reporting.reporter import Reporter

__all__ = ["Reporter"]
