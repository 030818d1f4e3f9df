"""DPO's reference: the log-probabilities that the model gave each pair at step 0, computed once and kept on disk."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
from torch import Tensor

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch, Row, Step
from lorapipe.core.cache_folder import cache_folder
from lorapipe.core.token_batch import TokenBatch
from lorapipe.dataloader import PipelineDataLoader
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import Engine
from lorapipe.models import CausalLMPipe
from lorapipe.models.fingerprint import starting_point
from lorapipe.models.layers import Predictions
from lorapipe.models.objectives import pair_sums
from lorapipe.trainer.scoring import Scorer

logger = logging.getLogger(__name__)

Pair = tuple[float, float]
MICRO_BATCHES_PER_RANK = 16
"""Between two writes to the cache, and so the most that an interruption loses."""


class ReferenceCache:
    def __init__(self, config: Config, model: CausalLMPipe, ranks: Ranks) -> None:
        self._config, self._model, self._ranks = config, model, ranks
        self._known: dict[str, Pair] = {}

    def look_up(self, row: Row, window: int | None) -> Pair:
        return self._known[_key(row, window)]

    def fill(self, scorer: Scorer, engine: Engine, steps: Iterable[Step], evals: Iterable[PipelineDataLoader]) -> None:
        """Compute what the steps to come and the eval sets need, and no earlier run has left."""
        if self._config.rl is None or self._config.rl.method != "dpo":
            return
        name = self._ranks.run_on_rank0(lambda: starting_point(self._model))
        path = cache_folder(self._config.cache_dir) / "reference" / f"{name}.jsonl"
        self._known = self._ranks.run_on_rank0(lambda: _read(path))
        needed = chain(
            ((scorer.window(step.number), step) for step in steps),
            ((scorer.window(None), stretch) for loader in evals for stretch in loader.one_pass()),
        )
        logger.info("Scoring the pairs with the model as it starts, which is DPO's reference.")
        computed = 0
        for window, group in groupby(self._missing(needed), key=lambda item: item[0]):
            while stretch := [batch for _, batch in islice(group, MICRO_BATCHES_PER_RANK * self._ranks.world_size)]:
                work = _ReferencePass(scorer, stretch, window)
                engine.infer(work)
                results = {key: pair for share in self._ranks.gather(work.results) for key, pair in share.items()}
                self._known |= results
                if self._ranks.is_main:
                    _append(path, results)
                computed += len(results)
                logger.info("DPO reference: %d pairs computed.", computed)
        if not computed:
            logger.info("DPO reference: every pair was in the cache.")

    def _missing(self, needed: Iterable[tuple[int | None, Step]]) -> Iterator[tuple[int | None, MicroBatch]]:
        """The run's own micro-batches, so that before the first update the model and its reference round alike."""
        seen = set(self._known)
        for window, step in needed:
            for micro_batch in step.micro_batches:
                rows = {key: row for row in micro_batch.rows if (key := _key(row, window)) not in seen}
                seen.update(rows)
                if rows:
                    yield window, replace(micro_batch, rows=tuple(rows.values()))


@dataclass
class _ReferencePass:
    scorer: Scorer
    micro_batches: Sequence[MicroBatch]
    window: int | None
    results: dict[str, Pair] = field(default_factory=dict)

    def collate(self, micro_batch: MicroBatch) -> TokenBatch:
        return self.scorer.collate(micro_batch, self.window)

    def loss(self, predictions: Predictions, batch: TokenBatch) -> Tensor:
        sums = pair_sums(predictions.log_probs, batch)
        for row, (chosen, rejected) in zip(batch.source.rows, sums.tolist(), strict=True):
            self.results[_key(row, self.window)] = chosen, rejected
        return sums.sum()


def _key(row: Row, window: int | None) -> str:
    """By content, so that other runs from the same model share the cache."""
    digest = hashlib.blake2b(repr((window, [len(sequence) for sequence in row.sequences])).encode(), digest_size=16)
    for sequence in row.sequences:
        digest.update(np.concatenate([sequence.input_ids, sequence.labels], dtype=np.int64).tobytes())
    return digest.hexdigest()


def _read(path: Path) -> dict[str, Pair]:
    known: dict[str, Pair] = {}
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # A line that an interruption cut off.
                known |= {key: (chosen, rejected) for key, (chosen, rejected) in json.loads(line).items()}
    return known


def _append(path: Path, results: dict[str, Pair]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(f"\n{json.dumps(results)}\n")
    except OSError as error:
        logger.warning("Cannot write the DPO reference to %s, so a restart will compute it again: %s", path, error)
