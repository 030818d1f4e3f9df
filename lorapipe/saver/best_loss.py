"""Which eval losses can be compared, and which of them `best_loss/` has to beat."""

from pathlib import Path

from lorapipe.config import Config
from lorapipe.config.schema.table import OnResume
from lorapipe.saver import resume_policy
from lorapipe.saver.checkpoints import Progress
from lorapipe.saver.exports import BEST, read_export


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


def loss_to_beat(run_folder: Path, progress: Progress, *, is_export_due: bool) -> float | None:
    """That of `best_loss/`, which may be newer than the checkpoint, or older if the disk failed a better one."""
    export = read_export(run_folder / BEST)
    losses = [export.best_loss if export else None, progress.eval_losses.get(0)]
    # Version 0.1.0 recorded no `eval_losses`, so its best loss may be that of step 0.
    if is_export_due or not (export or progress.eval_losses):
        losses.append(progress.best_loss)
    return min((loss for loss in losses if loss is not None), default=None)
