"""Whether and how a run fits, from the model's real layers run without weights, and from the data's lengths."""

from lorapipe.planner.advice import Forecast, advise
from lorapipe.planner.hardware import Device, Hardware
from lorapipe.planner.plan import Plan
from lorapipe.planner.planner import Planner, make_loader, tracing_errors
from lorapipe.planner.report import Report

__all__ = ["Device", "Forecast", "Hardware", "Plan", "Planner", "Report", "advise", "make_loader", "tracing_errors"]
