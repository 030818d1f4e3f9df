"""The Saver: everything that a run writes, from its first step to its last."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self, TypeVar

from lorapipe.config import Config, ConfigSource
from lorapipe.config.variants import Variant
from lorapipe.core.atomic import StorageError, set_aside, writing_to
from lorapipe.core.batch import Position, Step
from lorapipe.core.phases import phase
from lorapipe.core.run_files import BEST, DIVERGED, FINAL, RESOLVED_CONFIG, STOPPED_EARLY
from lorapipe.core.state import NOT_FINITE, Exportable, TrainingState
from lorapipe.distributed.ranks import Ranks
from lorapipe.distributed.shared_storage import require_shared
from lorapipe.errors import DivergedError, LorapipeError
from lorapipe.saver import best_loss, disk_space, hub, resume_policy, schedule
from lorapipe.saver.after_export import AfterExport
from lorapipe.saver.checkpoints import Checkpoint, Progress, checkpoint_folder, restore, write_checkpoint
from lorapipe.saver.export_writer import Export, ExportWriter
from lorapipe.saver.exports import Exporter, ExportRecord, read_export
from lorapipe.saver.last_good import describe_last_good
from lorapipe.saver.model_card import TRAIN_METRICS, model_card
from lorapipe.saver.pruning import Pruner
from lorapipe.saver.resume import Resume
from lorapipe.saver.run_folder import (
    create_run_folder,
    lock_run_folder,
    read_start,
    record_ending,
    record_start,
    sync_logs,
)
from lorapipe.saver.schedule import REQUEST_FILES, SAVE, SAVE_QUIT, Requests
from lorapipe.saver.shards import NotFiniteError
from lorapipe.saver.startup import fill_branch, set_aside_superseded, tidy_for_resume

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 60
"""The pause between tries, once the disk has failed a checkpoint."""
MOST_SKIPS_IN_A_ROW = 3
_REMEDY = "Look at the rows of those steps, lower the learning rate, or use bfloat16 instead of float16."


@dataclass(eq=False)
class Saver:
    """A context manager that holds the run's folder. Every method that reads or writes there is collective.

    When the disk fails a save in mid-run, training goes on, since stopping would throw away the very state that could
    not be saved. `finish` then fails, if anything asked for is still missing.

    Finite weights can still give a loss that is not finite. So what a save replaces is pruned only after the next
    finite step, or when the run ends on one.
    """

    config: Config
    ranks: Ranks
    _: KW_ONLY
    source: ConfigSource
    variant: Variant
    variant_folder: Path | None = None
    """A sweep names its runs' folders."""
    state: TrainingState
    model: Exportable
    tokenizer: Any
    stop_token_ids: list[int]
    data_fingerprint: str
    eval_rows_fingerprint: str
    plan_version: int
    resume: Resume | None
    total_steps: int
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
            eval_fingerprint=best_loss.eval_fingerprint(config, self.eval_rows_fingerprint),
        )
        checkpoint = self.resume.checkpoint if self.resume else None
        self._has_eval_changed = bool(checkpoint and best_loss.has_eval_changed(checkpoint.progress, self._progress))
        self._best_step: int | None = None
        self._is_pruning_due = checkpoint is not None
        self._has_missed_checkpoint = False
        self._quits_once_saved = False
        self._ending: str | None = None

    @property
    def position(self) -> Position:
        return self._progress.position

    @property
    def owes_eval(self) -> bool:
        return self._progress.owes_eval

    @property
    def is_in_sweep(self) -> bool:
        return self.variant_folder is not None

    @property
    def is_done(self) -> bool:
        """Whether the run has nothing left to train or to evaluate."""
        has_finished = self.resume is not None and self.resume.has_finished
        return not self.owes_eval and (self.position.step >= self.total_steps or self._stops_early or has_finished)

    @property
    def _stops_early(self) -> bool:
        is_early = self.position.step < self.total_steps
        return is_early and best_loss.is_out_of_patience(self.config, self._progress.eval_losses)

    def results(self) -> tuple[dict[int, float | None], int | None]:
        """The mean eval loss by step, and the step of `best_loss/`."""
        best = self._on_main(lambda: read_export(self.folder / BEST))
        losses = self._progress.eval_losses
        if best is None:
            return losses, None
        # Version 0.1.0 recorded no losses but this one.
        earlier = {best.position.step: best.best_loss} if best.position.step <= self.position.step else {}
        return earlier | losses, best.position.step

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.folder = self._on_main(lambda: self._open_folder(cleanup))
            require_shared(self.folder / RESOLVED_CONFIG, self.ranks)
            self._commands = AfterExport(self.config.after_export if self.ranks.is_main else (), self.folder)
            cleanup.callback(self._commands.abandon)
            if not self.is_in_sweep:
                self._commands.begin()
            self._pruner = Pruner(self.folder, self.config.keep_states, self._commands.is_using)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def restore(self) -> Position:
        """Load the checkpoint that the run resumes from, if any, and return where it goes on. Call this first."""
        checkpoint = self.resume.checkpoint if self.resume else None
        with phase("Restoring the checkpoint" if checkpoint else "Checking that the model can be saved"):
            due = self._load(checkpoint) if checkpoint else []
            self._sizes = disk_space.estimate_sizes(self.config, self.state, self.model, self.ranks)
        self._exports = ExportWriter(self.folder, self._commands, self._sizes, self._on_main, self._wait_while)
        self._read_loss_to_beat(is_export_due=BEST in due)
        self._on_main(self._check_disk_and_hub)
        self._try_exports(self._on_main(lambda: [name for name in due if not self._has_export(name)]))
        self._restart_timer()
        return self.position

    def note_eval(self, step_number: int, losses: dict[str, float]) -> None:
        """Take a step's eval losses, by set. `after_step` exports the model if their mean is the best so far."""
        self._note_metrics({f"eval/{name}/loss": loss for name, loss in losses.items()})
        mean = fmean(losses.values())
        self._progress.eval_losses[step_number] = mean if math.isfinite(mean) else None
        if math.isfinite(mean) and (self._progress.best_loss is None or mean < self._progress.best_loss):
            self._progress.best_loss = mean
            self._best_step = step_number

    def after_owed_eval(self) -> None:
        """Export the model if the eval that a resumed run made up for is the best, as `after_step` would have."""
        self._progress.owes_eval = False
        self._try_exports([BEST] * (self._best_step == self.position.step))

    def after_step(
        self, step: Step, scalars: dict[str, float], *, owes_eval: bool = False, quits: bool = False
    ) -> None:
        """Save what is due, or end a run whose steps are no longer finite. `quits` is a sweep's `save_quit`."""
        self._progress.position, self._progress.owes_eval = step.end, owes_eval
        step = replace(step, is_last=True) if self._stops_early else step
        self._note_metrics({f"train/{name}": scalars[name] for name in TRAIN_METRICS if name in scalars})
        self._note_finiteness(step, scalars)
        self._prune_if_finite()
        by_rank = self.ranks.gather(self._own_requests(quits))
        requests = replace(by_rank[0], signalled=any(own.signalled for own in by_rank))
        self._quits_once_saved |= requests.signalled or SAVE_QUIT in requests.files

        exports = schedule.exports_due(self.config, step, requests) + [BEST] * (self._best_step == step.number)
        # The checkpoint comes first, since a launcher may kill the ranks soon after a signal. It names the exports,
        # so that a resumed run writes any that the kill prevented.
        is_due = schedule.is_checkpoint_due(self.config, step, requests)
        # The timer also brings back a checkpoint that the disk failed, and that one may have been asked for.
        is_stopgap = not self._has_missed_checkpoint and schedule.is_stopgap(self.config, step, requests)
        is_saved = is_due and self._try_checkpoint(exports, is_stopgap=is_stopgap, is_last_chance=requests.signalled)
        if requests.files:
            self._on_main(lambda: schedule.remove_request_files(self.folder, requests.files))
        self._try_exports(exports)
        if BEST not in exports and (is_saved or step.number in self._progress.eval_losses):
            self._exports.retry_best()

        # After the last step, finishing is as quick as stopping.
        if is_saved and self._quits_once_saved and not step.is_last:
            self._wait_while(self._commands.advance)
            self._prune_if_finite()
            self.has_stopped = True
        elif self.is_in_sweep and self.is_done:  # The other variants may go on for days.
            with suppress(StorageError):  # `finish` tries again.
                self._write_final()

    def takes_quit_request(self) -> bool:
        """In a sweep, `save_quit` is for all variants, even in the folder of one that has dropped out."""
        return self.is_in_sweep and self._on_main(lambda: schedule.take_request_file(self.folder, SAVE_QUIT))

    def stop_here(self) -> None:
        """Save the run as its last step left it, when the next one cannot be taken."""
        target = checkpoint_folder(self.folder, self.position.step)
        if self.position.step and not self._on_main(target.exists):
            self._try_checkpoint([], is_stopgap=False, is_last_chance=True)
        self._wait_while(self._commands.advance)
        self.has_stopped = True

    def finish(self) -> None:
        """Write `final/`. Unless a sweep has yet to name its winner, also hand the exports over."""
        self._write_final()
        self._exports.retry_best()
        if not self.is_in_sweep:
            self._hand_over()
            self.check_nothing_missed()

    def win(self) -> None:
        """Do for the best run of a sweep what `finish` does for a run that is alone."""
        self._commands.begin()
        self._hand_over()

    def check_nothing_missed(self) -> None:
        if missed := self._exports.missed + ["the last checkpoint"] * self._has_missed_checkpoint:
            raise LorapipeError(f"{self.folder / FINAL} is whole, but the disk failed {', '.join(missed)}.")

    def _write_final(self) -> None:
        if first_bad_step := self._progress.not_finite_since:
            raise self._refusal_to_finish(first_bad_step)
        self._prune_if_finite()
        if self._stops_early and self._ending is None:
            count = self.config.early_stopping_patience
            logger.info(
                f"{self.variant.label}Stopping early at step {self.position.step}: the eval loss has not improved in "
                f"the last {count} eval{'s' * (count != 1)} (early_stopping_patience)."
            )
            self._end_as(STOPPED_EARLY)
        if not self._on_main(lambda: self._has_export(FINAL)):
            self._on_main(self._keep_earlier_final)
            try:
                with self._naming_last_good():
                    self._exports.write(self._export_of(FINAL))
            except StorageError as error:
                raise StorageError(f"{error}\nMend that, then add --resume_from_checkpoint to finish.") from error

    def _hand_over(self) -> None:
        """Wait for `after_export`, and upload `final/` if asked."""
        self._wait_while(self._commands.advance)
        self._on_main(self._pruner.prune)
        if destination := self.config.hub:
            self._on_main(lambda: hub.upload(self.folder / FINAL, destination))

    def _end_as(self, ending: str) -> None:
        self._ending = ending
        self._on_main(lambda: record_ending(self.folder, ending))

    def _note_finiteness(self, step: Step, scalars: dict[str, float]) -> None:
        was_skipped = NOT_FINITE in scalars
        has_bad_eval = self._progress.eval_losses.get(step.number, 0) is None
        is_bad = was_skipped or has_bad_eval or not math.isfinite(scalars.get("loss", 0))
        self._progress.not_finite_since = (self._progress.not_finite_since or step.number) if is_bad else None
        self._progress.skips_in_a_row = self._progress.skips_in_a_row + 1 if was_skipped else 0
        if self._progress.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise self._not_finite(
                f"Stopped at step {step.number}: {MOST_SKIPS_IN_A_ROW} steps in a row had a loss or gradient that is "
                f"not finite. None of them changed the weights. {_REMEDY}"
            )

    def _refusal_to_finish(self, first_bad_step: int) -> DivergedError:
        # One bad row may be all that is wrong, so the weights are not thrown away.
        last, name = self.position.step, f"step{self.position.step}"
        if not self._on_main(lambda: self._has_export(name)):
            self._try_exports([name])
        kept = "" if name in self._exports.missed else f" The weights as they ended are in {self.folder / name}."
        steps = f"steps {first_bad_step} to {last}" if first_bad_step < last else f"step {last}"
        return self._not_finite(
            f"The run ended with a loss, a gradient or an eval loss that is not finite, in {steps}, so it wrote no "
            f"{FINAL}/. {_REMEDY}{kept}"
        )

    def _not_finite(self, message: str) -> DivergedError:
        self._end_as(DIVERGED)
        first_bad_step = self._progress.not_finite_since or self.position.step
        return DivergedError(f"{message}\n{self._on_main(lambda: describe_last_good(self.folder, first_bad_step))}")

    @contextmanager
    def _naming_last_good(self) -> Iterator[None]:
        try:
            yield
        except NotFiniteError as error:
            raise self._not_finite(str(error)) from error

    def _open_folder(self, cleanup: ExitStack) -> Path:
        resume = self.resume
        if folder := self.variant_folder:
            folder.mkdir(exist_ok=True)
        else:
            folder = resume.run_folder if resume and not resume.branches else create_run_folder(self.config.output_dir)
        cleanup.callback(lock_run_folder(folder).release)
        if resume and resume.branches:
            fill_branch(folder, resume)
        elif resume:
            tidy_for_resume(resume)
        set_aside_superseded(folder, self._record(), has_eval_changed=self._has_eval_changed)
        record = {
            "resumed_from": resume.checkpoint.folder if resume and resume.checkpoint else None,
            "recipe": self._recipe,
            "eval_fingerprint": self._progress.eval_fingerprint,
            "ending": read_start(folder).ending if resume and resume.has_finished else None,
            "resolved": self.resolved,
            "config": self.config.model_dump(mode="json"),
        }
        record_start(folder, self.source, self.variant, record)
        return folder

    def _load(self, checkpoint: Checkpoint) -> list[str]:
        """Returns the exports that were due with the checkpoint."""
        restore(checkpoint, self.state, self.ranks, with_optimizer=self.config.load_optimizer_states)
        saved = checkpoint.progress
        self._progress.metrics = dict(saved.metrics)
        self._progress.not_finite_since, self._progress.skips_in_a_row = saved.not_finite_since, saved.skips_in_a_row
        self._progress.owes_eval = saved.owes_eval
        if self._has_eval_changed:
            logger.info("What eval measures has changed, so the best loss starts afresh.")
        else:
            self._progress.best_loss, self._progress.eval_losses = saved.best_loss, dict(saved.eval_losses)
        for key, now in self._progress.model_dump(mode="json")["resolved"].items():
            if saved.resolved.get(key, now) != now:
                logger.info(f"Since the checkpoint, {resume_policy.Change(key, saved.resolved[key], now)}")
        return [name for name in saved.exports_due if not (name == BEST and self._has_eval_changed)]

    def _check_disk_and_hub(self) -> None:
        if not self._has_export(FINAL):
            disk_space.require_room(self.folder / FINAL, self._sizes.export)
            disk_space.warn_if_room_is_short(self.folder, self._sizes, self.config.keep_states)
        if self.config.hub:
            hub.warn_if_logged_out(self.config.hub)

    def _own_requests(self, quits: bool) -> Requests:
        if not self.ranks.is_main:
            return Requests(signalled=self.stop_requested())
        self._commands.advance()
        names = (SAVE,) if self.is_in_sweep else REQUEST_FILES
        files = tuple(name for name in names if (self.folder / name).is_file()) + (SAVE_QUIT,) * quits
        return Requests(self.stop_requested(), time.monotonic() >= self._checkpoint_deadline, files)

    def _restart_timer(self) -> None:
        self._checkpoint_deadline = time.monotonic() + schedule.seconds_between_checkpoints(self.config)

    def _try_checkpoint(self, exports: list[str], *, is_stopgap: bool, is_last_chance: bool) -> bool:
        self.heartbeat()
        self._progress.engine = self.state.state_dict()
        self._progress.exports_due, self._progress.is_stopgap = exports, is_stopgap
        try:
            target = checkpoint_folder(self.folder, self.position.step)
            self._on_main(lambda: disk_space.require_room(target, self._sizes.checkpoint))
            self._on_main(lambda: sync_logs(self.folder))
            with self._naming_last_good():
                write_checkpoint(self.folder, self.state, self._progress, self.ranks)
        except StorageError as error:
            if is_last_chance:
                raise StorageError(f"{error}\nThe run stops unsaved; its earlier checkpoints are whole.") from error
            logger.warning(f"{error}\nEarlier checkpoints are whole. Training goes on, and tries again in a minute.")
            self._has_missed_checkpoint = True
            self._checkpoint_deadline = time.monotonic() + RETRY_SECONDS
            return False
        logger.info(f"Saved checkpoint {target}")
        self._has_missed_checkpoint = False
        self._sizes.checkpoint = self._on_main(lambda: disk_space.folder_size(target))
        self._is_pruning_due = True
        self._restart_timer()
        return True

    def _try_exports(self, names: list[str]) -> None:
        for name in names:
            with self._naming_last_good():
                is_kept = self._exports.attempt(self._export_of(name))
            if is_kept:
                self._pruner.note_export(name)
                self._is_pruning_due = True
            elif name == BEST:
                self._read_loss_to_beat(is_export_due=False)

    def _read_loss_to_beat(self, *, is_export_due: bool) -> None:
        self._progress.best_loss = self._on_main(
            lambda: best_loss.loss_to_beat(self.folder, self._progress, is_export_due=is_export_due)
        )

    def _record(self) -> ExportRecord:
        return ExportRecord(
            position=self.position,
            recipe=self._recipe,
            eval_digest=self._eval_digest,
            eval_fingerprint=self._progress.eval_fingerprint,
            best_loss=self._progress.best_loss,
        )

    def _export_of(self, name: str) -> Export:
        card = model_card(self.config, self.position, self._progress.metrics, is_adapter=self.model.is_adapter)
        return Export(name, self._exporter, self._record(), card)

    def _has_export(self, name: str) -> bool:
        record = read_export(self.folder / name)
        return record is not None and record.position.step >= self.position.step

    def _keep_earlier_final(self) -> None:
        if record := read_export(self.folder / FINAL):
            moved = set_aside(self.folder / FINAL, f"{FINAL}.step{record.position.step}")
            logger.info(f"The run was extended. Its earlier final export is now {moved}")

    def _prune_if_finite(self) -> None:
        if self._is_pruning_due and self._progress.not_finite_since is None:
            self._is_pruning_due = False
            self._on_main(self._pruner.prune)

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
