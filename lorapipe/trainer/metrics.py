"""From the metrics of each token, pair and micro-batch to the metrics of a step or an eval set."""

import math

import torch
from torch import Tensor

from lorapipe.core.state import Histogram, Metrics
from lorapipe.models.ops.head import CROSS_ENTROPY, ENTROPY, HIDDEN_NORM, TARGET_RANK

QUANTILES = (*(tenth / 10 for tenth in range(1, 10)), *(hundredth / 100 for hundredth in range(95, 100)), 0.999)
STATISTICS = "statistics"
HISTOGRAM_BINS = 40


def summarize(figures: dict[str, Tensor], *, vocab_size: int, sum_loss: bool, quantiles: bool) -> Metrics:
    """Reduces on the device, and reads the results back in one go."""
    scalars = {name: values.double().mean() for name, values in figures.items() if name != STATISTICS and len(values)}
    if sum_loss or not len(figures["loss"]):
        scalars["loss"] = figures["loss"].double().sum()
    histograms = {}
    statistics = figures.get(STATISTICS)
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
