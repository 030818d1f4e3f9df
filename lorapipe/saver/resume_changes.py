"""Allowing or refusing what has changed since a checkpoint."""

import logging

from lorapipe.config import Config
from lorapipe.core.key_marks import OnResume
from lorapipe.errors import UserError
from lorapipe.saver.checkpoints import Checkpoint, Progress
from lorapipe.saver.resume_policy import Change, compare, policy_for, settings

logger = logging.getLogger(__name__)

GO_ON_WITH_CHANGED_DATA = (
    "To go on with the run's weights and optimizer state on changed rows, add --set allow_changed_data=true"
)


def check_changes(
    checkpoint: Checkpoint, config: Config, weights: dict[str, str], data_fingerprint: str, plan_version: int
) -> None:
    saved = checkpoint.progress
    changes = [c for c in compare(saved.settings, settings(config)) if c.key != "resume_from_checkpoint"]
    refusals = []
    for change in changes:
        if reason := _objection(change, config, saved, weights, data_fingerprint):
            refusals.append(f"{change} ({reason})")
    for key, fingerprint in weights.items():
        if saved.weight_fingerprints.get(key, fingerprint) != fingerprint and key not in {c.key for c in changes}:
            refusals.append(f"{key}: the weights in that folder are not those that the run began with")
    has_other_rows = saved.data_fingerprint != data_fingerprint
    refuses_rows = has_other_rows and not config.allow_changed_data
    if refuses_rows:
        refusals.append(
            "the training data differs, in its rows, their tokens or which of those are trained. Either a file, a "
            "setting, the tokenizer or the chat template has changed, or this lorapipe corrects how the one that began "
            "the run read such rows. `lorapipe data` shows them as they are read now"
        )
    if saved.plan_version != plan_version and saved.position.offset:
        refusals.append(
            f"the run's batches were drawn by version {saved.plan_version} of the sampler, and this lorapipe has "
            f"version {plan_version} (finish the epoch with the lorapipe that began it)"
        )
    if refusals:
        start_key = "model" if saved.settings.get("full_fine_tune") else "init_adapter"
        raise UserError(
            _listed(f"Cannot resume from {checkpoint.folder}:", refusals)
            + (f"\n{GO_ON_WITH_CHANGED_DATA}" if refuses_rows else "")
            + "\nYou can put back what has changed. Or start a new run from the trained weights: leave out "
            f"resume_from_checkpoint, and set {start_key} to one of the exports in {checkpoint.folder.parent}."
        )
    logger.info(f"Resuming from {checkpoint.folder}.")
    if shown := [str(change) for change in changes if change.key != "rl.sampling"]:  # That one repeats [sampling].
        logger.info(_listed("These settings have changed, and apply from here on:", shown))
    if has_other_rows:
        caveat = " Unless only labels changed, this epoch may repeat some rows and miss others."
        caveat *= saved.position.offset > 0
        logger.warning(f"allow_changed_data = true: the run goes on with other training data than it had.{caveat}")
    if not config.load_optimizer_states:
        logger.warning("load_optimizer_states = false: the optimizer starts afresh, on this and on every resume.")


def _objection(
    change: Change, config: Config, saved: Progress, weights: dict[str, str], data_fingerprint: str
) -> str | None:
    match policy_for(change, config):
        case OnResume.FIXED:
            return "fixed for the length of a run"
        case OnResume.WEIGHTS if saved.weight_fingerprints.get(change.key, "") != weights.get(change.key):
            return "only the same weights may move to another folder"
        case OnResume.DATA if saved.data_fingerprint != data_fingerprint and not config.allow_changed_data:
            return "it changes the training rows"
        case OnResume.OPTIMIZER if config.load_optimizer_states:
            return "the saved optimizer state does not fit; load_optimizer_states = false drops it"
        case OnResume.PLAN if saved.position.offset:
            return "may change only at an epoch's end; gradient_accumulation_steps may change now"
    return None


def _listed(heading: str, items: list[str]) -> str:
    return "\n  ".join([heading, *items])
