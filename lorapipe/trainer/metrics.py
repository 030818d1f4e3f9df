"""From the values of each token, pair and micro-batch to the metrics of a step or an eval set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorapipe.core.state import Histogram, Metrics
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import Engine
from lorapipe.models.ops.head import CROSS_ENTROPY, ENTROPY, HIDDEN_NORM, TARGET_RANK
from lorapipe.trainer.loss import STATISTICS, StepLoss

QUANTILES = (*(tenth / 10 for tenth in range(1, 10)), *(hundredth / 100 for hundredth in range(95, 100)), 0.999)
HISTOGRAM_BINS = 40


@dataclass(frozen=True)
class MetricsReducer:
    engine: Engine
    ranks: Ranks
    vocab_size: int
    quantiles: bool

    def reduce(self, losses: Sequence[StepLoss], *, sum_loss: bool = False) -> Metrics:
        """Over all replicas' shares of these passes. Collective, and the same on every rank."""
        names = dict.fromkeys(name for loss in losses for name in loss.values)
        if self.engine.layout.replicas > 1:
            # A replica that had only fillers has not seen the objective's metrics.
            names = dict.fromkeys(name for share in self.ranks.gather(names) for name in share)
        metrics = None
        if self.engine.has_head:
            values = {name: self._join(name, losses) for name in names}
            if self.engine.replica == 0:
                divisor = 1 if sum_loss else max(1, sum(loss.count for loss in losses))
                metrics = summarize(values, divisor, self.vocab_size, self.quantiles)
        return next(filter(None, self.ranks.gather(metrics)))

    def _join(self, name: str, losses: Sequence[StepLoss]) -> Tensor:
        pieces = [piece for loss in losses for piece in loss.values.get(name, ())]
        return self.engine.join_replicas(torch.cat(pieces) if pieces else torch.empty(0, device=self.engine.device))


def summarize(values: dict[str, Tensor], loss_divisor: int, vocab_size: int, quantiles: bool) -> Metrics:
    """Reduces on the device, and reads the results back in one go."""
    scalars = {name: each.double().mean() for name, each in values.items() if name != STATISTICS and len(each)}
    scalars["loss"] = values["loss"].double().sum() / loss_divisor
    histograms = {}
    statistics = values.get(STATISTICS)
    if statistics is not None and len(statistics):
        scalars |= _token_metrics(statistics.double(), math.log(vocab_size), quantiles)
        histograms["log_loss_hist"] = histogram(statistics[:, CROSS_ENTROPY].clamp(min=1e-10).log())
        histograms["hidden_norm_hist"] = histogram(statistics[:, HIDDEN_NORM])
    return Metrics(dict(zip(scalars, torch.stack(list(scalars.values())).tolist(), strict=True)), histograms)


def _token_metrics(statistics: Tensor, uniform_entropy: float, quantiles: bool) -> dict[str, Tensor]:
    cross_entropy, entropy = statistics[:, CROSS_ENTROPY], statistics[:, ENTROPY]
    mean = cross_entropy.mean()
    scalars = {
        "log_likelihood": mean,  # qlora-pipe's name for it, despite the sign.
        "likelihood": (-mean).exp(),
        "perplexity": mean.exp(),
        "mcfaddens_pseudo_r2": 1 - mean / uniform_entropy,
        "entropy": entropy.mean(),
        "normalised_entropy": entropy.mean() / uniform_entropy,
        "hidden_norm_avg": statistics[:, HIDDEN_NORM].mean(),
        **{f"top{k}_accuracy": (statistics[:, TARGET_RANK] < k).double().mean() for k in (1, 5, 20)},
    }
    if not quantiles:
        return scalars
    losses, order = cross_entropy.sort(stable=True)
    entropy_by_loss, start = entropy[order], 0
    for quantile in QUANTILES:
        index = min(int(quantile * len(losses)), len(losses) - 1)
        # A band runs from the quantile before to this one. With few tokens it is just the token at the quantile.
        band = entropy_by_loss[min(start, index) : index + 1].mean()
        start = index + 1
        scalars[f"loss_quantile_{quantile:.3f}"] = losses[index]
        scalars[f"entropy_quantile_{quantile:.3f}"] = band
        scalars[f"normalised_entropy_quantile_{quantile:.3f}"] = band / uniform_entropy
    return scalars


def histogram(values: Tensor) -> Histogram:
    values = values[values.isfinite()].float()
    low, high = torch.stack(values.aminmax()).tolist() if len(values) else (0.0, 0.0)
    high = max(high, low + 1e-3 * max(1.0, abs(low)))
    counts = torch.histc(values, HISTOGRAM_BINS, low, high).long().tolist()
    return Histogram(torch.linspace(low, high, HISTOGRAM_BINS + 1).tolist(), counts)
