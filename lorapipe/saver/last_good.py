"""What to go back to when a run's loss or weights are no longer finite."""

import shlex
from pathlib import Path

from lorapipe.saver.checkpoints import list_checkpoints, peek_progress
from lorapipe.saver.exports import read_export


def describe_last_good(run_folder: Path, first_bad_step: int) -> str:
    saved = {folder: peek_progress(folder) for folder in list_checkpoints(run_folder)}
    checkpoints = [(own.position.step, folder) for folder, own in saved.items() if own and not own.not_finite_since]
    records = {folder: read_export(folder) for folder in run_folder.glob("[!.]*") if "superseded" not in folder.name}
    exports = [(record.position.step, folder) for folder, record in records.items() if record]

    lines = []
    if export := _newest(exports, first_bad_step):
        lines.append(f"The last good export is {export}")
    if checkpoint := _newest(checkpoints, first_bad_step):
        flag = f"--resume_from_checkpoint {shlex.quote(str(checkpoint))}"
        lines.append(f"To go on from the last good checkpoint, add {flag}")
    else:
        lines.append(f"No checkpoint was written before step {first_bad_step}.")
    # What the step before saved holds the very weights that then gave the bad loss.
    earlier = {_newest(folders, first_bad_step - 1) for folders in (exports, checkpoints)} - {None}
    if any(step == first_bad_step - 1 for step, _ in checkpoints + exports):
        way_out = f"go back to {' or '.join(sorted(map(str, earlier)))}" if earlier else "start a new run."
        lines.append(f"If the update of step {first_bad_step - 1} did the harm, {way_out}")
    return "\n".join(lines)


def _newest(folders: list[tuple[int, Path]], before_step: int) -> Path | None:
    return max((entry for entry in folders if entry[0] < before_step), default=(0, None))[1]
