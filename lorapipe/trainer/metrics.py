"""From the values of each token, pair and micro-batch to the metrics of a step or an eval set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor

from lorapipe.core.state import Histogram, Metrics
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import ForwardEngine
from lorapipe.models.ops.head import CROSS_ENTROPY, ENTROPY, HIDDEN_NORM, TARGET_RANK
from lorapipe.trainer.loss import STATISTICS, StepLoss

QUANTILES = (*(tenth / 10 for tenth in range(1, 10)), *(hundredth / 100 for hundredth in range(95, 100)), 0.999)
HISTOGRAM_BINS = 40


@dataclass(frozen=True)
class MetricsReducer:
    engine: ForwardEngine
    ranks: Ranks
    vocab_size: int
    quantiles: bool

    def reduce(self, losses: Sequence[StepLoss], *, sum_loss: bool = False) -> Metrics:
        """Over all replicas' shares of these passes. Collective, and the same on every rank."""
        names = dict.fromkeys(name for loss in losses for name in loss.values)
        values = {name: torch.cat([piece for loss in losses for piece in loss.values.get(name, ())]) for name in names}
        if self.engine.layout.replicas > 1:
            values = self._join_replicas(values)
        metrics = None
        if self.engine.has_head and self.engine.replica == 0:
            divisor = 1 if sum_loss else max(1, sum(loss.count for loss in losses))
            metrics = summarize(values, divisor, self.vocab_size, self.quantiles)
        return next(filter(None, self.ranks.gather(metrics)))

    def _join_replicas(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """All replicas' values end to end. The hosts tell each other the lengths, so that none waits for its device."""
        engine = self.engine
        shares = self.ranks.gather((engine.replica, {name: tuple(each.shape) for name, each in values.items()}))
        if not engine.has_head:
            return {}
        # A replica that had only fillers has not seen the objective's metrics.
        shapes = {name: shape for _, share in shares for name, shape in share.items()}
        joined = {}
        for name, shape in shapes.items():
            lengths = {replica: share[name][0] for replica, share in shares if name in share}
            joined[name] = torch.zeros(sum(lengths.values()), *shape[1:], dtype=torch.float32, device=engine.device)
            if name in values:
                start = sum(length for replica, length in lengths.items() if replica < engine.replica)
                joined[name][start : start + len(values[name])] = values[name]
            dist.all_reduce(joined[name], group=engine.replica_group)
        return joined


def summarize(values: dict[str, Tensor], loss_divisor: int, vocab_size: int, quantiles: bool) -> Metrics:
    """Reduces on the device, and reads the results back in one go."""
    scalars = {name: each.double().mean() for name, each in values.items() if name != STATISTICS and len(each)}
    scalars["loss"] = values["loss"].double().sum() / loss_divisor
    histograms = {}
    statistics = values.get(STATISTICS)
    if statistics is not None and len(statistics):
        scalars |= _token_metrics(statistics.double(), math.log(vocab_size), quantiles)
        histograms["log_loss_hist"] = _range_and_counts(statistics[:, CROSS_ENTROPY].clamp(min=1e-10).log())
        histograms["hidden_norm_hist"] = _range_and_counts(statistics[:, HIDDEN_NORM])
    numbers = iter(torch.cat([torch.stack(list(scalars.values())), *histograms.values()]).tolist())
    return Metrics(
        {name: next(numbers) for name in scalars},
        {name: _as_histogram(*islice(numbers, len(each))) for name, each in histograms.items()},
    )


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
    """Of the finite ones among one or more values."""
    return _as_histogram(*_range_and_counts(values).tolist())


def _range_and_counts(values: Tensor) -> Tensor:
    """The lowest and highest edge, and then each bin's count. `torch.histc` would need the range on the host."""
    values, is_finite = values.float(), values.isfinite()
    low = values.where(is_finite, math.inf).min().nan_to_num(posinf=0.0)
    values = values.where(is_finite, low)
    high = torch.maximum(values.max(), low + 1e-3 * low.abs().clamp(min=1))
    bins = ((values - low) * HISTOGRAM_BINS / (high - low)).long().clamp(0, HISTOGRAM_BINS - 1)
    counts = bins.new_zeros(HISTOGRAM_BINS).scatter_add_(0, bins, is_finite.long())
    return torch.cat([torch.stack([low, high]).double(), counts.double()])


def _as_histogram(low: float, high: float, *counts: float) -> Histogram:
    return Histogram(torch.linspace(low, high, HISTOGRAM_BINS + 1).tolist(), list(map(int, counts)))
