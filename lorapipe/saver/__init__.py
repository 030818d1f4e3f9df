"""Run folders, checkpoints and exports."""

from lorapipe.saver.after_export import check_command
from lorapipe.saver.resume import Resume, check_resume, find_resume, has_diverged
from lorapipe.saver.resume_changes import GO_ON_WITH_CHANGED_DATA
from lorapipe.saver.saver import Saver
from lorapipe.saver.sweep_folders import find_resumes, name_variant_folders
from lorapipe.saver.tokenizer_files import ExportedTokenizer

__all__ = [
    "GO_ON_WITH_CHANGED_DATA",
    "ExportedTokenizer",
    "Resume",
    "Saver",
    "check_command",
    "check_resume",
    "find_resume",
    "find_resumes",
    "has_diverged",
    "name_variant_folders",
]
