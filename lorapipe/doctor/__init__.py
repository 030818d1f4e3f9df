"""`lorapipe doctor`: whether these GPUs and these libraries train correctly."""

from lorapipe.doctor.checks import run_checks

__all__ = ["run_checks"]
