"""The reference: the log-probabilities that the model gave each row at step 0, computed once and kept on disk."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
from torch import Tensor

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch, Row, Step, regrouped
from lorapipe.core.cache_folder import cache_folder
from lorapipe.core.stages import Predictions
from lorapipe.dataloader import PipelineDataLoader
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import ForwardEngine
from lorapipe.models import CausalLMPipe
from lorapipe.models.fingerprint import model_fingerprint
from lorapipe.objectives import RowKind, SequenceScores

logger = logging.getLogger(__name__)

LogProbs = dict[str, list[float]]
"""Of each of a row's sequences, by the row's key."""

MICRO_BATCHES_PER_RANK = 16
"""Between two writes to the cache, and so the most that an interruption loses."""


@dataclass(frozen=True)
class Reference:
    log_probs: LogProbs

    def look_up(self, micro_batch: MicroBatch) -> list[list[float]]:
        return [self.log_probs[_key(row, micro_batch.window)] for row in micro_batch.rows]


def warn_if_rows_go_alone(config: Config, loader: PipelineDataLoader, context: int) -> None:
    if loader.steps_per_epoch >= len(loader.rows) and config.objective.companions([loader.rows[0]], context):
        logger.warning(
            "Each step has one row, but %s takes its baseline from the step's other rows. "
            "Set global_batch_size to 16 or more.",
            type(config.objective).__name__,
        )


def compute_reference(
    config: Config,
    model: CausalLMPipe,
    engine: ForwardEngine,
    ranks: Ranks,
    steps: Iterable[Step],
    evals: Iterable[PipelineDataLoader],
    context: int,
) -> Reference | None:
    """Score the rows of the steps and the eval sets that no earlier run has scored, if the objective needs that.

    Collective. The weights must still be those of step 0.
    """
    objective = config.objective
    if not objective.needs_reference or objective.samples_per_row:
        return None
    fingerprint = ranks.run_on_rank0(lambda: model_fingerprint(model))
    path = cache_folder(config.cache_dir) / "reference" / f"{fingerprint}.jsonl"
    known = ranks.run_on_rank0(lambda: _read(path) if model.is_built_in else {})
    passes = chain(
        ((config.attention_window(step.number), step.micro_batches) for step in steps),
        ((config.attention_window(), loader.all_micro_batches()) for loader in evals),
    )
    needed = (
        replace(micro_batch, window=window)
        for window, own in passes
        for companions in [objective.companions([row for each in own for row in each.rows], context)]
        for micro_batch in (*own, *regrouped(companions, own))
    )
    name, row = type(objective).__name__, "pair" if objective.rows == RowKind.PAIRS else "row"
    logger.info("Scoring the %ss with the model as it starts, which is %s's reference.", row, name)
    computed = 0
    for _, group in groupby(_missing(needed, known), key=lambda micro_batch: micro_batch.window):
        while stretch := list(islice(group, MICRO_BATCHES_PER_RANK * ranks.world_size)):
            scored = score_rows(engine, ranks, stretch)
            known |= scored
            if ranks.is_main and model.is_built_in:
                _append(path, scored)
            computed += len(scored)
            logger.info("%s reference: %d %ss computed.", name, computed, row)
    if not computed:
        logger.info("%s reference: every %s was in the cache.", name, row)
    return Reference(known)


def _missing(needed: Iterable[MicroBatch], known: LogProbs) -> Iterator[MicroBatch]:
    """The run's own micro-batches, so that before the first update the model and its reference round alike."""
    seen = set(known)
    for micro_batch in needed:
        rows = {key: row for row in micro_batch.rows if (key := _key(row, micro_batch.window)) not in seen}
        seen.update(rows)
        if rows:
            yield replace(micro_batch, rows=tuple(rows.values()))


def score_rows(engine: ForwardEngine, ranks: Ranks, micro_batches: Sequence[MicroBatch]) -> LogProbs:
    """Collective, with the model as it is."""
    scored: LogProbs = {}

    def keep(predictions: Predictions, micro_batch: MicroBatch) -> Tensor:
        if rows := micro_batch.rows:
            sums = SequenceScores(rows, predictions.log_probs).log_probs.view(len(rows), -1).tolist()
            scored.update(zip((_key(row, micro_batch.window) for row in rows), sums, strict=True))
        return predictions.log_probs.sum()

    engine.infer(micro_batches, keep)
    return {key: value for share in ranks.gather(scored) for key, value in share.items()}


def _key(row: Row, window: int | None) -> str:
    """By content, so that other runs from the same model share the cache."""
    digest = hashlib.blake2b(repr((window, [len(sequence) for sequence in row.sequences])).encode(), digest_size=16)
    for sequence in row.sequences:
        digest.update(np.concatenate([sequence.input_ids, sequence.labels], dtype=np.int64).tobytes())
    return digest.hexdigest()


def _read(path: Path) -> LogProbs:
    known: LogProbs = {}
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # A line that an interruption cut off.
                known |= json.loads(line)
    return known


def _append(path: Path, scored: LogProbs) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(f"\n{json.dumps(scored)}\n")
    except OSError as error:
        logger.warning("Cannot write the reference to %s, so a restart will compute it again: %s", path, error)
