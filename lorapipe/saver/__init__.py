"""Run folders, checkpoints and exports."""

from lorapipe.saver.resume import Resume, find_resume, saved_commit
from lorapipe.saver.saver import Saver
from lorapipe.saver.tokenizer_files import ExportedTokenizer

__all__ = ["ExportedTokenizer", "Resume", "Saver", "find_resume", "saved_commit"]
