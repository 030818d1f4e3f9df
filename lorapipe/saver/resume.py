"""Choosing what a run goes on from, and checking that it can."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from lorapipe.config import Config
from lorapipe.core.atomic import read_json
from lorapipe.core.batch import Position
from lorapipe.core.phases import phase
from lorapipe.core.run_files import DIVERGED, FINAL, PROGRESS
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from lorapipe.saver.checkpoints import (
    Checkpoint,
    DamagedCheckpointError,
    Progress,
    checkpoint_step,
    list_checkpoints,
    open_checkpoint,
)
from lorapipe.saver.exports import read_export
from lorapipe.saver.resume_changes import check_changes
from lorapipe.saver.resume_policy import is_same_recipe, recipe_digest, weight_fingerprints
from lorapipe.saver.run_folder import Start, last_started, list_runs, lock_run_folder, read_start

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
    commit: str | None = None
    """Of the Hub model that the run began with."""

    @property
    def has_finished(self) -> bool:
        """With `final/` ahead of every checkpoint, so that there is nothing to load and nothing to train."""
        return self.position.step > 0 and not self.checkpoint


@dataclass(frozen=True)
class _Search:
    run_folder: Path
    candidates: list[Path]
    """Newest first."""
    branches: bool


def find_resume(config: Config, ranks: Ranks, *, will_write: bool = True) -> Resume | None:
    """What `resume_from_checkpoint` points to; None for a new run. Collective, and it changes nothing of the run.

    It needs no data, since the commit that it finds decides the tokenizer. `check_resume` must follow.
    """
    search = ranks.run_on_rank0(lambda: _search(config, will_write)) if config.resume_from_checkpoint else None
    if search is None:
        return None
    with phase("Checking the checkpoint"):
        checkpoint, damaged = _newest_whole(search, ranks)
    commit = ranks.run_on_rank0(lambda: _saved_commit(config, search.run_folder, checkpoint))
    position = checkpoint.progress.position if checkpoint else Position()
    return Resume(position, search.run_folder, checkpoint, search.branches, damaged, commit)


def check_resume(resume: Resume, config: Config, ranks: Ranks, *, data_fingerprint: str, plan_version: int) -> Resume:
    """Refuse what may not change. A run that has finished since its checkpoint comes back at its end. Collective."""

    def conclude() -> Resume:
        weights = weight_fingerprints(config)
        if finished := _finished_without_checkpoint(resume, recipe_digest(config, data_fingerprint, weights)):
            logger.info(f"{resume.run_folder} has finished. Raise epochs or max_steps to train on.")
            return replace(resume, position=finished, checkpoint=None, damaged=())
        if resume.checkpoint:
            check_changes(resume.checkpoint, config, weights, data_fingerprint, plan_version)
        else:
            logger.warning(f"{resume.run_folder} ended before its first checkpoint, and starts again from step 0.")
        return resume

    return ranks.run_on_rank0(conclude)


def has_diverged(resume: Resume, config: Config, data_fingerprint: str) -> bool:
    """Whether the run's last start diverged, under this very recipe."""
    start, recipe = read_start(resume.run_folder), recipe_digest(config, data_fingerprint, weight_fingerprints(config))
    return start.ending == DIVERGED and start.recipe == recipe


def has_saved(run: Path) -> bool:
    """Whether the run has a checkpoint or a final export to go on from."""
    return bool(list_checkpoints(run) or read_export(run / FINAL))


def _saved_commit(config: Config, run_folder: Path, checkpoint: Checkpoint | None) -> str | None:
    record = checkpoint.progress if checkpoint else read_start(run_folder)
    keys = record.settings if isinstance(record, Progress) else record.config
    is_same_model = (keys.get("model"), keys.get("model_revision")) == (config.model, config.model_revision)
    commit = record.resolved.get("model_revision")
    return commit if is_same_model and isinstance(commit, str) else None


def _search(config: Config, will_write: bool) -> _Search | None:
    search = _locate(config)
    if search is None:
        logger.warning(f"There is nothing to resume in {config.output_dir.resolve()}, so a new run starts.")
    elif will_write and not search.branches:
        # Saver takes the lock for good; this only spares the user from loading a model first.
        lock_run_folder(search.run_folder).release()
    return search


def _locate(config: Config) -> _Search | None:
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
        latest = place if is_run else latest_run(list_runs(place), config)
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


def latest_run(runs: list[Path], config: Config) -> Path | None:
    """Of those with this `run_name`, or if there is none, of all. The one that was started last must come first."""
    starts = {run: _start_of(run) for run in runs}
    named = {run: start for run, start in starts.items() if start.config and start.run_name == config.run_name}
    latest = _latest_of(named or starts, config)
    if latest and not named and starts[latest].run_name != config.run_name:
        names = config.run_name, starts[latest].run_name
        wanted, found = (f"is named '{name}'" if name else "has no name" for name in names)
        logger.warning(
            f"No run in {latest.parent} {wanted} (run_name), so the newest is taken: {latest.name}, which {found}. "
            "To start a new run instead, leave out resume_from_checkpoint."
        )
    return latest


def _start_of(run: Path) -> Start:
    """Where the record of the start is damaged, the newest checkpoint still knows the run's name."""
    start, checkpoints = read_start(run), list_checkpoints(run)
    if start.config or not checkpoints:
        return start
    keys = read_json(checkpoints[-1] / PROGRESS).get("settings")
    return Start(config={"run_name": keys.get("run_name")}) if isinstance(keys, dict) else start


def _latest_of(starts: dict[Path, Start], config: Config) -> Path | None:
    """The latest run that saved anything to go on from, unless a later one of this very config died too soon to."""
    saved = next(filter(has_saved, starts), None)
    for run, start in starts.items():
        # A second start of the same training only forgot the flag, and must not hide the first one's checkpoint.
        is_repeat = saved is not None and start.training == starts[saved].training
        if run == saved or (start.config and is_same_recipe(start.config, config) and not is_repeat):
            return run
    return None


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


def _finished_without_checkpoint(resume: Resume, recipe: str) -> Position | None:
    """Where the run ended, if it did so after its last checkpoint and the config asks for nothing new."""
    checkpoint = resume.checkpoint
    final = None if resume.branches else read_export(resume.run_folder / FINAL)
    if final is None or (checkpoint and checkpoint.progress.position.step >= final.position.step):
        return None
    if final.recipe == recipe:
        return final.position
    if checkpoint is None:
        raise UserError(
            f"{resume.run_folder} finished under another config or on other rows, and has no checkpoint to go on from. "
            "Leave out resume_from_checkpoint to start a new run; with init_adapter (or model, for a full fine-tune) "
            f"set to '{resume.run_folder / FINAL}', it starts from those weights."
        )
    return None
