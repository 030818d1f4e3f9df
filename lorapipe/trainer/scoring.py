"""Joins the objective to the engine: each micro-batch's term of the loss, and the metrics that it leaves behind."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch
from lorapipe.core.state import Metrics
from lorapipe.core.token_batch import TokenBatch, collate
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import Engine
from lorapipe.models import CausalLMPipe
from lorapipe.models.layers import Predictions
from lorapipe.models.objectives import Reference, make_objective
from lorapipe.trainer.metrics import STATISTICS, summarize


class Scorer:
    def __init__(
        self,
        config: Config,
        model: CausalLMPipe,
        engine: Engine,
        ranks: Ranks,
        reference: Reference,
        longest_sequence: int,
        quantiles: bool,
    ) -> None:
        self.config, self.objective = config, make_objective(config, reference)
        self._model, self._engine, self._ranks, self._quantiles = model, engine, ranks, quantiles
        self._shares_prefixes = model.shares_prefixes(longest_sequence)

    def window(self, step_number: int | None) -> int | None:
        """The attention window of a step. Eval, which is no step, has the widest, as exports do."""
        windows = self.config.sliding_window
        if not isinstance(windows, tuple):
            return windows
        return max(windows) if step_number is None else windows[(step_number - 1) % len(windows)]

    def collate(self, micro_batch: MicroBatch, window: int | None, detailed: bool = False) -> TokenBatch:
        return collate(
            micro_batch,
            self._model.device,
            packed=self._model.packs_rows,
            share_prefixes=self._shares_prefixes,
            window=window,
            wants_statistics=detailed,
        )

    def metrics(self, passes: Iterable["ScoredPass"], *, sum_loss: bool = False) -> Metrics:
        """Over all replicas' shares of the passes; the same on every rank."""
        metrics = None
        if self._engine.has_head:
            pieces: dict[str, list[Tensor]] = defaultdict(list)
            for scored in passes:
                for name, values in scored.figures.items():
                    pieces[name] += values
            figures = {name: self._engine.join_replicas(torch.cat(values)) for name, values in pieces.items()}
            if self._engine.replica == 0:
                vocab_size = self._model.text_config.vocab_size
                metrics = summarize(figures, vocab_size=vocab_size, sum_loss=sum_loss, quantiles=self._quantiles)
        return next(filter(None, self._ranks.gather(metrics)))


@dataclass
class ScoredPass:
    """A step, or a stretch of an eval set."""

    scorer: Scorer
    micro_batches: Sequence[MicroBatch]
    window: int | None
    detailed: bool
    figures: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    computed_tokens: int = 0
    """On this replica: with padding, and with a shared prefix once."""

    def __post_init__(self) -> None:
        # Counted before the first forward pass, so that the update does not depend on how the rows are cut.
        terms = sum(self.scorer.objective.count(row) for micro_batch in self.micro_batches for row in micro_batch.rows)
        self._divisor = max(1, terms) if self.scorer.config.loss_reduction == "mean" else 1

    def collate(self, micro_batch: MicroBatch) -> TokenBatch:
        batch = self.scorer.collate(micro_batch, self.window, self.detailed)
        self.computed_tokens += batch.input_ids.numel() if micro_batch.rows else 0
        return batch

    def loss(self, predictions: Predictions, batch: TokenBatch) -> Tensor:
        figures = self.scorer.objective.terms(predictions.log_probs, batch)
        loss = figures["loss"].sum() / self._divisor
        if predictions.balancing_losses:
            # Cut to nothing for a filler, which must not count in the mean.
            pooled, per_layer = (value[None][: len(batch.source.rows)] for value in predictions.balancing_losses)
            figures |= {"load_balancing_loss": pooled, "alternate_load_balancing_loss": per_layer}
            loss = loss + self.scorer.config.load_balancing_loss_coef * pooled.sum() / len(self.micro_batches)
        if predictions.statistics is not None:
            figures[STATISTICS] = predictions.statistics
        for name, values in figures.items():
            self.figures[name].append(values.detach())
        return loss
