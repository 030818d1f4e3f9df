"""Choosing what a run goes on from, and checking that it can."""

import logging
from dataclasses import dataclass
from pathlib import Path

from lorapipe.config import Config
from lorapipe.config.schema.table import OnResume
from lorapipe.core.atomic import read_json
from lorapipe.core.batch import Position
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from lorapipe.saver.checkpoints import (
    PROGRESS,
    Checkpoint,
    DamagedCheckpointError,
    Progress,
    checkpoint_step,
    list_checkpoints,
    open_checkpoint,
    peek_progress,
)
from lorapipe.saver.exports import FINAL, read_export
from lorapipe.saver.resume_policy import Change, compare, policy_for, recipe_digest, settings, weight_fingerprints
from lorapipe.saver.run_folder import RESOLVED_CONFIG, last_started, list_runs, lock_run_folder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resume:
    position: Position
    run_folder: Path
    """The folder that the run comes from. `Saver.folder` is the one that it goes on in."""
    checkpoint: Checkpoint | None = None
    """None when the run starts over, or has finished and has nothing left to load."""
    branches: bool = False
    """Whether the run goes on in a new folder, and leaves the old one as it is."""
    damaged: tuple[Path, ...] = ()


@dataclass(frozen=True)
class _Search:
    run_folder: Path
    candidates: list[Path]
    """Newest first."""
    branches: bool


def saved_commit(config: Config) -> str | None:
    """The Hub commit of the run that is to be resumed. It decides the tokenizer, so it is needed before the data is
    known, and is read ahead of the checks that `find_resume` makes."""
    run = _locate(config, recipe=None) if config.resume_from_checkpoint else None
    for saved in filter(None, map(peek_progress, run.candidates if run else ())):
        if (saved.settings.get("model"), saved.settings.get("model_revision")) == (config.model, config.model_revision):
            return saved.resolved.get("model_revision")
    return None


def find_resume(config: Config, ranks: Ranks, *, data_fingerprint: str, plan_version: int) -> Resume | None:
    """What `resume_from_checkpoint` points to; None for a new run. Collective, and it changes nothing of the run."""
    if not config.resume_from_checkpoint:
        return None
    weights = ranks.run_on_rank0(lambda: weight_fingerprints(config))
    recipe = recipe_digest(config, data_fingerprint, weights)
    search = ranks.run_on_rank0(lambda: _search(config, recipe))
    if search is None:
        return None
    checkpoint, damaged = _newest_whole(search, ranks)

    def conclude() -> Resume:
        if finished := _finished_without_checkpoint(search, checkpoint, recipe):
            logger.info(f"{search.run_folder} has finished. Raise epochs or max_steps to train on.")
            return Resume(finished, search.run_folder)
        if checkpoint is None:
            logger.warning(f"{search.run_folder} ended before its first checkpoint, and starts again from step 0.")
            return Resume(Position(), search.run_folder)
        _check_changes(checkpoint, config, weights, data_fingerprint, plan_version)
        return Resume(checkpoint.progress.position, search.run_folder, checkpoint, search.branches, damaged)

    return ranks.run_on_rank0(conclude)


def _search(config: Config, recipe: str) -> _Search | None:
    search = _locate(config, recipe)
    if search is None:
        logger.warning(f"There is nothing to resume in {config.output_dir.resolve()}, so a new run starts.")
    elif not search.branches:
        # Saver takes the lock for good; this only spares the user from loading a model first.
        lock_run_folder(search.run_folder).release()
    return search


def _locate(config: Config, recipe: str | None) -> _Search | None:
    given = config.resume_from_checkpoint
    place = (Path(given) if isinstance(given, str) else config.output_dir).resolve()
    if checkpoint_step(place) is not None or (place / PROGRESS).exists():
        if not place.is_dir():
            names = ", ".join(folder.name for folder in list_checkpoints(place.parent)) or "none"
            raise UserError(f"resume_from_checkpoint: {place} does not exist. The checkpoints beside it: {names}.")
        run_folder, checkpoints = place.parent, list_checkpoints(place.parent)
        candidates = checkpoints[: checkpoints.index(place) + 1] if place in checkpoints else [place]
    else:
        is_run = isinstance(given, str) and (last_started(place) or list_checkpoints(place))
        latest = place if is_run else _latest_run(place, recipe)
        if latest is None:
            if place != config.output_dir.resolve():
                raise UserError(
                    f"resume_from_checkpoint: {place} is neither a run's folder nor a checkpoint (global_stepN). "
                    "To start from an exported adapter, use init_adapter."
                )
            return None
        run_folder = latest
        candidates = checkpoints = list_checkpoints(run_folder)

    is_in_output_dir = last_started(run_folder) and run_folder.parent == config.output_dir.resolve()
    branches = bool(candidates) and (candidates != checkpoints or not is_in_output_dir)
    return _Search(run_folder, candidates[::-1], branches)


def _latest_run(output_dir: Path, recipe: str | None) -> Path | None:
    """The latest run that saved anything to go on from, unless a later one of this very config died too soon to."""
    runs = list_runs(output_dir)
    saved = next((run for run in runs if list_checkpoints(run) or read_export(run / FINAL)), None)
    same = [run for run in runs if recipe and read_json(run / RESOLVED_CONFIG).get("recipe") == recipe]
    if saved in same or not same:
        return saved
    return min(filter(None, [saved, same[0]]), key=runs.index)


def _newest_whole(search: _Search, ranks: Ranks) -> tuple[Checkpoint | None, tuple[Path, ...]]:
    damage: dict[Path, str] = {}
    for folder in search.candidates:
        try:
            checkpoint = open_checkpoint(folder, ranks)
        except DamagedCheckpointError as error:
            damage[folder] = str(error)
        else:
            for message in damage.values():
                logger.warning(f"{message} {folder.name} is used instead.")
            return checkpoint, tuple(damage)
    if damage:
        advice = "No whole checkpoint is left. Restore one from a copy, or start a new run from an export."
        raise UserError("\n".join([*damage.values(), advice]))
    return None, ()


def _finished_without_checkpoint(search: _Search, checkpoint: Checkpoint | None, recipe: str) -> Position | None:
    """Where the run ended, if it did so after its last checkpoint and the config asks for nothing new."""
    final = None if search.branches else read_export(search.run_folder / FINAL)
    if final is None or (checkpoint and checkpoint.progress.position.step >= final.position.step):
        return None
    if final.recipe == recipe:
        return final.position
    if checkpoint is None:
        raise UserError(
            f"{search.run_folder} finished under another config, and has no checkpoint to go on from. Leave out "
            f"resume_from_checkpoint to start a new run; with init_adapter (or model, for a full fine-tune) set to "
            f"'{search.run_folder / FINAL}', it starts from those weights."
        )
    return None


def _check_changes(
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
    if saved.data_fingerprint != data_fingerprint:
        refusals.append("the training data differs, in its files, its settings, the tokenizer or the chat template")
    if saved.plan_version != plan_version and saved.position.offset:
        refusals.append(
            f"the run's batches were drawn by version {saved.plan_version} of the sampler, and this lorapipe has "
            f"version {plan_version} (finish the epoch with the lorapipe that began it)"
        )
    if refusals:
        start_key = "model" if saved.settings.get("full_fine_tune") else "init_adapter"
        raise UserError(
            _listed(f"Cannot resume from {checkpoint.folder}:", refusals)
            + "\nPut that back as it was. Or start a new run from the trained weights: leave out "
            f"resume_from_checkpoint, and set {start_key} to one of the exports in {checkpoint.folder.parent}."
        )
    logger.info(f"Resuming from {checkpoint.folder}.")
    if changes:
        logger.info(_listed("These settings have changed, and apply from here on:", [str(c) for c in changes]))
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
        case OnResume.DATA if saved.data_fingerprint != data_fingerprint:
            return "it changes the training rows"
        case OnResume.OPTIMIZER if config.load_optimizer_states:
            return "the saved optimizer state does not fit; load_optimizer_states = false drops it"
        case OnResume.PLAN if saved.position.offset:
            return "may change only at an epoch's end; gradient_accumulation_steps may change now"
    return None


def _listed(heading: str, items: list[str]) -> str:
    return "\n  ".join([heading, *items])
