"""The Saver: everything that a run writes, from its first step to its last."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self, TypeVar

from lorapipe.config import Config, ConfigSource
from lorapipe.config.schema.table import OnResume
from lorapipe.core.atomic import StorageError, discard, set_aside, writing_to
from lorapipe.core.batch import Position, Step
from lorapipe.core.state import Exportable, TrainingState
from lorapipe.distributed.ranks import Ranks
from lorapipe.distributed.shared_storage import require_shared
from lorapipe.errors import LorapipeError
from lorapipe.saver import disk_space, hub, resume_policy, schedule
from lorapipe.saver.after_export import AfterExport, check_command
from lorapipe.saver.checkpoints import Checkpoint, Progress, obsolete_checkpoints, restore, write_checkpoint
from lorapipe.saver.exports import BEST, FINAL, Exporter, ExportRecord, read_export
from lorapipe.saver.model_card import TRAIN_METRICS, model_card
from lorapipe.saver.resume import Resume
from lorapipe.saver.run_folder import RESOLVED_CONFIG, create_run_folder, lock_run_folder, record_start, sync_logs
from lorapipe.saver.schedule import REQUEST_FILES, SAVE_QUIT, Requests
from lorapipe.saver.startup import fill_branch, set_aside_superseded, tidy_for_resume

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 60
"""The pause between tries, once the disk has failed a checkpoint."""


@dataclass(eq=False)
class Saver:
    """A context manager that holds the run's folder. Every method is collective.

    When the disk fails a save in mid-run, training goes on, since stopping would throw away the very state that could
    not be saved. `finish` then fails, if anything asked for is still missing.
    """

    config: Config
    ranks: Ranks
    _: KW_ONLY
    source: ConfigSource
    state: TrainingState
    model: Exportable
    tokenizer: Any
    stop_token_ids: list[int]
    data_fingerprint: str
    plan_version: int
    resume: Resume | None
    stop_requested: Callable[[], bool]
    resolved: dict[str, Any]
    heartbeat: Callable[[], None] = lambda: None
    """Called between saves and during waits, which must not be taken for a stall."""

    def __post_init__(self) -> None:
        config = self.config
        self.has_stopped = False
        """Whether the run was asked to stop, and its state has been saved for that."""
        self._exporter = Exporter(self.model, self.tokenizer, self.stop_token_ids, config.save_dtype, self.ranks)
        weights = self.ranks.run_on_rank0(lambda: resume_policy.weight_fingerprints(config))
        self._recipe = resume_policy.recipe_digest(config, self.data_fingerprint, weights)
        self._eval_digest = resume_policy.eval_digest(config)
        self._progress = Progress(
            position=self.resume.position if self.resume else Position(),
            plan_version=self.plan_version,
            data_fingerprint=self.data_fingerprint,
            weight_fingerprints=weights,
            settings=resume_policy.settings(config),
            resolved=self.resolved,
            engine={},
            best_loss=None,
            metrics={},
            exports_due=[],
        )
        self._best_step: int | None = None
        self._step_exports: list[str] = []
        """Those of this start, oldest first."""
        self._missed_exports: list[str] = []
        self._has_missed_checkpoint = False
        self._quits_once_saved = False

    @property
    def position(self) -> Position:
        return self._progress.position

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.folder = self._on_main(lambda: self._open_folder(cleanup))
            require_shared(self.folder / RESOLVED_CONFIG, self.ranks)
            self._commands = AfterExport(self.config.after_export if self.ranks.is_main else (), self.folder)
            cleanup.callback(self._commands.abandon)
            self._commands.take_up_notes()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def restore(self) -> Position:
        """Load the checkpoint that the run resumes from, if any, and return where it goes on. Call this first."""
        checkpoint = self.resume.checkpoint if self.resume else None
        if checkpoint:
            self._load(checkpoint)
            self._on_main(self._prune_checkpoints)
        self._progress.best_loss = self._on_main(self._best_loss_so_far)
        self._sizes = disk_space.estimate_sizes(self.config, self.state, self.model, self.ranks)
        self._on_main(self._check_disk_and_hub)
        if checkpoint:
            due = checkpoint.progress.exports_due
            self._try_exports(self._on_main(lambda: [name for name in due if not self._has_export(name)]))
        self._restart_timer()
        return self.position

    def note_eval(self, step_number: int, losses: dict[str, float]) -> None:
        """Take a step's eval losses, by set. `after_step` exports the model if their mean is the best so far."""
        self._note_metrics({f"eval/{name}/loss": loss for name, loss in losses.items()})
        mean = fmean(losses.values()) if losses else math.nan
        best = self._progress.best_loss
        if math.isfinite(mean) and (best is None or mean < best):
            self._progress.best_loss = mean
            self._best_step = step_number
            if step_number == self.position.step > 0:
                self._try_exports([BEST])

    def after_step(self, step: Step, scalars: dict[str, float]) -> None:
        """Save what is due."""
        self._progress.position = step.end
        self._note_metrics({f"train/{name}": scalars[name] for name in TRAIN_METRICS if name in scalars})
        by_rank = self.ranks.gather(self._own_requests())
        requests = replace(by_rank[0], signalled=any(own.signalled for own in by_rank))
        self._quits_once_saved |= requests.signalled or SAVE_QUIT in requests.files

        exports = schedule.exports_due(self.config, step, requests) + [BEST] * (self._best_step == step.number)
        # The checkpoint comes first, since a launcher may kill the ranks soon after a signal. It names the exports,
        # so that a resumed run writes any that the kill prevented.
        is_due = schedule.is_checkpoint_due(self.config, step, requests)
        is_saved = is_due and self._try_checkpoint(step, exports, requests)
        if requests.files:
            self._on_main(lambda: schedule.remove_request_files(self.folder, requests.files))
        self._try_exports(exports)

        # After the last step, finishing is as quick as stopping.
        if is_saved and self._quits_once_saved and not step.is_last:
            self._wait_while(self._commands.advance)
            logger.info(f"Stopped after step {step.number}. Add --resume_from_checkpoint to go on.")
            self.has_stopped = True

    def finish(self) -> None:
        """Write `final/`, upload it if asked, and wait for `after_export`."""
        if not self._on_main(lambda: self._has_export(FINAL)):
            self._on_main(self._keep_earlier_final)
            try:
                self._export(FINAL)
            except StorageError as error:
                raise StorageError(f"{error}\nMend that, then add --resume_from_checkpoint to finish.") from error
        self._wait_while(self._commands.advance)
        self._on_main(self._prune_exports)
        if destination := self.config.hub:
            self._on_main(lambda: hub.upload(self.folder / FINAL, destination))
        if missed := self._missed_exports + ["the last checkpoint"] * self._has_missed_checkpoint:
            raise LorapipeError(f"{self.folder / FINAL} is whole, but the disk failed {', '.join(missed)}.")

    def _open_folder(self, cleanup: ExitStack) -> Path:
        check_command(self.config.after_export)
        resume = self.resume
        folder = resume.run_folder if resume and not resume.branches else create_run_folder(self.config.output_dir)
        cleanup.callback(lock_run_folder(folder).release)
        if resume and resume.branches:
            fill_branch(folder, resume)
        elif resume:
            tidy_for_resume(resume)
        set_aside_superseded(folder, self.position.step, self._recipe, self._eval_digest)
        record = {
            "source": self.source.path,
            "overrides": self.source.overrides,
            "resumed_from": resume.checkpoint.folder if resume and resume.checkpoint else None,
            "recipe": self._recipe,
            "resolved": self.resolved,
            "config": self.config.model_dump(mode="json"),
        }
        record_start(folder, self.source.text, record)
        return folder

    def _load(self, checkpoint: Checkpoint) -> None:
        restore(checkpoint, self.state, self.ranks, with_optimizer=self.config.load_optimizer_states)
        saved = checkpoint.progress
        self._progress.metrics = dict(saved.metrics)
        changes = resume_policy.compare(saved.settings, self._progress.settings)
        if not {resume_policy.policy_of(change.key) for change in changes} & {OnResume.EVAL, OnResume.OBJECTIVE}:
            self._progress.best_loss = saved.best_loss
        for key, now in self._progress.model_dump(mode="json")["resolved"].items():
            if saved.resolved.get(key, now) != now:
                logger.info(f"Since the checkpoint, {resume_policy.Change(key, saved.resolved[key], now)}")

    def _best_loss_so_far(self) -> float | None:
        # best_loss/ may be newer than the checkpoint, and steps that are done again must not put a worse one there.
        export = read_export(self.folder / BEST)
        losses = [self._progress.best_loss, export.best_loss if export else None]
        return min((loss for loss in losses if loss is not None), default=None)

    def _check_disk_and_hub(self) -> None:
        if not self._has_export(FINAL):
            disk_space.require_room(self.folder / FINAL, self._sizes.export)
            disk_space.warn_if_room_is_short(self.folder, self._sizes, self.config.keep_states)
        if self.config.hub:
            hub.warn_if_logged_out(self.config.hub)

    def _own_requests(self) -> Requests:
        if not self.ranks.is_main:
            return Requests(signalled=self.stop_requested())
        self._commands.advance()
        files = tuple(name for name in REQUEST_FILES if (self.folder / name).is_file())
        return Requests(self.stop_requested(), time.monotonic() >= self._checkpoint_deadline, files)

    def _restart_timer(self) -> None:
        self._checkpoint_deadline = time.monotonic() + schedule.seconds_between_checkpoints(self.config)

    def _try_checkpoint(self, step: Step, exports: list[str], requests: Requests) -> bool:
        self.heartbeat()
        self._progress.engine = self.state.state_dict()
        self._progress.exports_due = exports
        # The timer also brings back a checkpoint that the disk failed, and that one may have been asked for.
        self._progress.is_stopgap = not self._has_missed_checkpoint and schedule.is_stopgap(self.config, step, requests)
        try:
            target = self.folder / f"global_step{self.position.step}"
            self._on_main(lambda: disk_space.require_room(target, self._sizes.checkpoint))
            self._on_main(lambda: sync_logs(self.folder))
            write_checkpoint(self.folder, self.state, self._progress, self.ranks)
        except StorageError as error:
            if requests.signalled:
                raise StorageError(f"{error}\nThe run stops unsaved; its earlier checkpoints are whole.") from error
            logger.warning(f"{error}\nEarlier checkpoints are whole. Training goes on, and tries again in a minute.")
            self._has_missed_checkpoint = True
            self._checkpoint_deadline = time.monotonic() + RETRY_SECONDS
            return False
        logger.info(f"Saved checkpoint {target}")
        self._has_missed_checkpoint = False
        self._sizes.checkpoint = self._on_main(lambda: disk_space.folder_size(target))
        self._on_main(self._prune_checkpoints)
        self._restart_timer()
        return True

    def _try_exports(self, names: list[str]) -> None:
        for name in names:
            try:
                self._export(name)
            except StorageError as error:
                logger.warning(f"{error}\nTraining goes on without this export.")
                self._missed_exports.append(name)

    def _export(self, name: str) -> None:
        target = self.folder / name
        # Only best_loss/ is written again and again, and must not change under a command that is reading it.
        self._wait_while(lambda: self._commands.advance() and self._commands.is_using(name))
        reserve = 0 if name == FINAL else self._sizes.export
        self._on_main(lambda: disk_space.require_room(target, self._sizes.export, reserve))
        self._on_main(lambda: self._commands.expect(name))
        record = ExportRecord(
            position=self.position,
            recipe=self._recipe,
            eval_digest=self._eval_digest,
            best_loss=self._progress.best_loss,
        )
        card = model_card(self.config, self.position, self._progress.metrics, is_adapter=self.model.is_adapter)
        self._exporter.write(target, record, card)
        logger.info(f"Exported {target}")
        self._missed_exports = [missed for missed in self._missed_exports if missed != name]
        self._sizes.export = self._on_main(lambda: disk_space.folder_size(target))
        self._commands.submit(name)
        if name.startswith("step"):
            self._step_exports.append(name)
            self._on_main(self._prune_exports)

    def _has_export(self, name: str) -> bool:
        record = read_export(self.folder / name)
        return record is not None and record.position.step >= self.position.step

    def _keep_earlier_final(self) -> None:
        if record := read_export(self.folder / FINAL):
            moved = set_aside(self.folder / FINAL, f"{FINAL}.step{record.position.step}")
            logger.info(f"The run was extended. Its earlier final export is now {moved}")

    def _prune_checkpoints(self) -> None:
        for folder in obsolete_checkpoints(self.folder, self.config.keep_states):
            self._prune(folder)

    def _prune_exports(self) -> None:
        if keep := self.config.keep_states:
            for name in self._step_exports[:-keep]:
                if not self._commands.is_using(name):
                    self._prune(self.folder / name)
                    self._step_exports.remove(name)

    def _prune(self, folder: Path) -> None:
        try:
            if folder.is_dir() and not folder.is_symlink():
                discard(folder)
        except OSError as error:
            logger.warning(f"Cannot prune {folder}: {error}")

    def _note_metrics(self, metrics: dict[str, float]) -> None:
        self._progress.metrics |= {name: float(value) for name, value in metrics.items() if math.isfinite(value)}

    def _wait_while(self, is_busy: Callable[[], bool]) -> None:
        """Wait for rank 0 in short turns, so that no rank times out and a signal is heeded."""
        while True:
            self.heartbeat()
            busy, signalled = zip(*self.ranks.gather((is_busy(), self.stop_requested())), strict=True)
            if not any(busy):
                return
            if any(signalled):
                self._commands.abandon()
            time.sleep(0.05)

    def _on_main(self, work: Callable[[], T]) -> T:
        def guarded() -> T:
            with writing_to(self.config.output_dir):
                return work()

        return self.ranks.run_on_rank0(guarded)
