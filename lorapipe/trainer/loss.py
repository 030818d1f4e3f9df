"""The loss function that the engine calls: the objective and the routers' loss, over the whole step's count."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch
from lorapipe.core.stages import Predictions
from lorapipe.core.transfer import to_device
from lorapipe.errors import UserError
from lorapipe.objectives import Loss, SequenceScores
from lorapipe.trainer.reference_cache import Reference

STATISTICS = "token statistics"
_STEP_METRICS = {"loss", "lr", "epoch", "grad_norm", "entropy", "perplexity", "likelihood", "log_likelihood"}


class StepLoss:
    """Of a step, or of a stretch of an eval set. It keeps what each micro-batch adds to the metrics."""

    def __init__(
        self,
        config: Config,
        micro_batches: Sequence[MicroBatch],
        reference: Reference | None,
        reference_tokens: Mapping[tuple[int, int], Tensor] | None = None,
        count: int | None = None,
    ) -> None:
        """`reference_tokens` are by the micro-batch's place. `count` is for a step that has left some rows out."""
        self._objective, self._reference, self._reference_tokens = config.objective, reference, reference_tokens or {}
        # Counted before the first forward pass, so that the update does not depend on how the rows are cut.
        self.count = count or sum(self._objective.count(row) for each in micro_batches for row in each.rows)
        self._divisor = max(1, self.count) if config.loss_reduction == "mean" else 1
        self._balancing_coef, self._micro_batch_count = config.load_balancing_loss_coef, len(micro_batches)
        self.values: dict[str, list[Tensor]] = defaultdict(list)

    def __call__(self, predictions: Predictions, micro_batch: MicroBatch) -> Tensor:
        terms = self._terms(predictions.log_probs, micro_batch)
        loss = terms.value.sum() / self._divisor
        metrics = {**terms.metrics, "loss": terms.value}
        if predictions.balancing_losses:
            # Cut to nothing for a filler, which must not count in the mean.
            pooled, per_layer = (value[None][: len(micro_batch.rows)] for value in predictions.balancing_losses)
            metrics |= {"load_balancing_loss": pooled, "alternate_load_balancing_loss": per_layer}
            loss = loss + self._balancing_coef * pooled.sum() / self._micro_batch_count
        for name, values in metrics.items():
            self.values[name].append(to_device(torch.as_tensor(values).detach(), loss.device).float().flatten())
        if predictions.statistics is not None:
            self.values[STATISTICS].append(predictions.statistics)
        return loss

    def _terms(self, log_probs: Tensor, micro_batch: MicroBatch) -> Loss:
        if not micro_batch.rows:
            return Loss(log_probs)  # A filler has no tokens, but its backward pass must still run.
        reference = self._reference.look_up(micro_batch) if self._reference else None
        reference_tokens = self._reference_tokens.get(micro_batch.place)
        terms = self._objective.loss(SequenceScores(micro_batch.rows, log_probs, reference, reference_tokens))
        name = type(self._objective).__name__
        if not (isinstance(terms, Loss) and isinstance(terms.value, Tensor)):
            raise UserError(f"{name}.loss must return Loss(tensor), from lorapipe.objectives.")
        if log_probs.requires_grad and not terms.value.requires_grad:
            raise UserError(
                f"{name}.loss has no gradient. Compute it from the scores' tensors, without detaching them."
            )
        if taken := sorted(_STEP_METRICS.intersection(terms.metrics)):
            raise UserError(f"{name}.loss has a metric '{taken[0]}', which the trainer logs itself. Rename it.")
        return terms
