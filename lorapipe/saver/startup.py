"""Putting a run's folder in order at a start. Rank 0 alone does this, under the folder's lock."""

import logging
import shutil
from pathlib import Path

from lorapipe.core.atomic import recover, set_aside
from lorapipe.core.run_files import BEST
from lorapipe.errors import UserError
from lorapipe.saver.checkpoints import checkpoint_folder, list_checkpoints
from lorapipe.saver.exports import ExportRecord, read_export
from lorapipe.saver.resume import Resume
from lorapipe.saver.run_folder import last_started, link_folder, list_logs
from lorapipe.saver.schedule import remove_request_files

logger = logging.getLogger(__name__)


def fill_branch(folder: Path, resume: Resume) -> None:
    """Give a new folder what the old one held at the checkpoint, so that it can be resumed on its own."""
    assert resume.checkpoint
    # A checkpoint that was copied somewhere has nothing to do with what lies beside it.
    if last_started(resume.run_folder):
        for log in list_logs(resume.run_folder):
            try:
                shutil.copyfile(log, folder / log.name)
            except OSError as error:
                logger.warning(f"Cannot copy {log}, so the new folder lacks its metrics: {error}")
        best = read_export(resume.run_folder / BEST)
        if best and best.position.step <= resume.position.step:
            link_folder(resume.run_folder / BEST, folder / BEST)
    link_folder(resume.checkpoint.folder, checkpoint_folder(folder, resume.position.step))
    logger.warning(
        f"{resume.run_folder} stays as it is, and the run goes on in {folder}. "
        "To resume it from there, use --resume_from_checkpoint with no folder."
    )


def tidy_for_resume(resume: Resume) -> None:
    folder = resume.run_folder
    whole = [checkpoint for checkpoint in list_checkpoints(folder) if checkpoint not in resume.damaged]
    if not resume.has_finished and whole[-1:] != ([resume.checkpoint.folder] if resume.checkpoint else []):
        raise UserError(f"Another run wrote to {folder} while this one was loading. Start this one again.")
    recover(folder)
    for checkpoint in resume.damaged:
        set_aside(checkpoint, f"{checkpoint.name}.damaged")
    remove_request_files(folder)


def set_aside_superseded(folder: Path, now: ExportRecord, *, has_eval_changed: bool) -> None:
    """Move the exports that this start would overwrite with something else. `now` is what it would record in one.

    `has_eval_changed` since the checkpoint, which stands in for a `best_loss/` that has no fingerprint of its eval.
    """
    step, recipe = now.position.step, now.recipe
    for export in sorted(folder.glob("[!.]*")):
        if "." in export.name or not (record := read_export(export)):
            continue
        if export.name == BEST:
            fingerprint = record.eval_fingerprint
            is_stale = fingerprint != now.eval_fingerprint if fingerprint else has_eval_changed
            # It stays the run's best under a new rate, say; but a run that starts over may be another model.
            is_superseded = is_stale or record.eval_digest != now.eval_digest or (step == 0 and record.recipe != recipe)
        else:
            is_superseded = record.position.step > step and record.recipe != recipe
        if is_superseded:
            moved = set_aside(export, f"{export.name}.superseded")
            logger.warning(f"{export.name} was made under other settings or data, and is now {moved}.")
