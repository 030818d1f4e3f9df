"""Which eval losses can be compared, which of them `best_loss/` has to beat, and when they have ceased to fall."""

import math
from pathlib import Path

from lorapipe.config import Config
from lorapipe.core.key_marks import OnResume
from lorapipe.core.run_files import BEST
from lorapipe.saver import resume_policy
from lorapipe.saver.checkpoints import Progress
from lorapipe.saver.exports import read_export


def eval_fingerprint(config: Config, rows_fingerprint: str) -> str:
    """What the eval loss depends on, beyond the keys in `resume_policy.eval_digest`."""
    return f"{rows_fingerprint}/{config.attention_window()}"


def has_eval_changed(saved: Progress, now: Progress) -> bool:
    changes = resume_policy.compare(saved.settings, now.settings)
    if any(resume_policy.policy_of(change.key) in (OnResume.EVAL, OnResume.OBJECTIVE) for change in changes):
        return True
    if saved.eval_fingerprint is None:
        # Version 0.1.0 did not record its eval rows. Whatever changed the training rows may have changed them too.
        has_other_window = any(change.key == "sliding_window" for change in changes)
        return has_other_window or saved.data_fingerprint != now.data_fingerprint
    return saved.eval_fingerprint != now.eval_fingerprint


def is_out_of_patience(config: Config, eval_losses: dict[int, float | None]) -> bool:
    """It follows from the losses alone, which every checkpoint holds."""
    best, evals_since = math.inf, 0
    for _, loss in sorted(eval_losses.items()):
        if loss is not None and loss < best - config.early_stopping_min_delta:
            best, evals_since = loss, 0
        else:
            evals_since += 1
    return evals_since >= (config.early_stopping_patience or math.inf)


def loss_to_beat(run_folder: Path, progress: Progress, *, is_export_due: bool) -> float | None:
    """That of `best_loss/`, which may be newer than the checkpoint, or older if the disk failed a better one."""
    export = read_export(run_folder / BEST)
    losses = [export.best_loss if export else None, progress.eval_losses.get(0)]
    # Version 0.1.0 recorded no `eval_losses`, so its best loss may be that of step 0.
    if is_export_due or not (export or progress.eval_losses):
        losses.append(progress.best_loss)
    return min((loss for loss in losses if loss is not None), default=None)
