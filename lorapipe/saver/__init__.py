"""Run folders, checkpoints and exports."""

from lorapipe.saver.resume import Resume, find_resume, saved_commit
from lorapipe.saver.saver import Saver

__all__ = ["Resume", "Saver", "find_resume", "saved_commit"]
