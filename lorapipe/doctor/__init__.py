"""`lorapipe doctor`: whether these cards and these libraries train correctly."""

from lorapipe.doctor.examination import examine

__all__ = ["examine"]
