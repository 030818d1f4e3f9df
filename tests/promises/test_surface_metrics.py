"""Every metric tag of release 0.1.0, from two real runs."""

import math

import pytest

from tests.promises.support import events_in
from tests.support.families import save_family
from tests.support.oracle import make_rows
from tests.support.runs import train, write_rows

QUANTILES = [
    *("0.100", "0.200", "0.300", "0.400", "0.500", "0.600", "0.700", "0.800", "0.900"),
    *("0.950", "0.960", "0.970", "0.980", "0.990", "0.999"),
]
OF_TOKENS = [
    *("loss", "log_likelihood", "likelihood", "perplexity", "mcfaddens_pseudo_r2"),
    *("top1_accuracy", "top5_accuracy", "top20_accuracy", "entropy", "normalised_entropy", "hidden_norm_avg"),
    *(f"{kind}_quantile_{quantile}" for kind in ("loss", "entropy", "normalised_entropy") for quantile in QUANTILES),
]
OF_PAIRS = ["reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy"]
OF_EXPERTS = ["load_balancing_loss", "alternate_load_balancing_loss"]
OF_THE_RUN = [
    *("train/lr", "train/epoch", "train/grad_norm", "train/tokens_per_second", "train/tokens_per_second_per_device"),
    *("train/total_tokens", "train/total_tokens_with_padding", "train/weight_norm_avg", "train/weight_norm_max"),
    *("train/stage0/peak_memory_gib", "train/stage0/idle_share", "eval/eval_time_sec"),
]
OF_TWO_STAGES = ["train/stage1/peak_memory_gib", "train/stage1/idle_share"]


def in_training_and_eval(names):
    return [f"{prefix}/{name}" for prefix in ("train", "eval/held") for name in names]


SCALARS = {
    "experts": [*in_training_and_eval(OF_TOKENS + OF_EXPERTS), *OF_THE_RUN, *OF_TWO_STAGES, "train/weights_scaled"],
    "dpo": [*in_training_and_eval(OF_TOKENS + OF_PAIRS), *OF_THE_RUN, "train/loss_scale"],
}
HISTOGRAMS = [*in_training_and_eval(["log_loss_hist", "hidden_norm_hist"]), "train/weight_norm_hist"]


@pytest.fixture(scope="module", params=SCALARS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def run(kind, llama, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp(kind), make_rows()
    if kind == "experts":
        keys = {"model": save_family(folder / "model", "mixtral"), "pipeline_stages": 2}
        keys |= {"load_balancing_loss_coef": 0.01, "scale_weight_norms": 1.0}
    else:
        keys = {"model": llama, "model_weight_dtype": "float16", "rl": {"method": "dpo", "dpo_beta": 0.01}}
        others = [{f"rejected_{key}": value for key, value in row.items()} for row in make_rows(seed=1)]
        rows = [row | other for row, other in zip(rows, others, strict=True)]
    config = {
        "datasets": [{"dataset_path": write_rows(folder / "train.jsonl", rows[:6])}],
        "eval_datasets": [{"name": "held", "dataset_path": write_rows(folder / "eval.jsonl", rows[6:])}],
        "micro_batch_size_per_gpu": 2,
        "eval_before_first_step": True,
    }
    return train(folder, config | keys)


def test_metrics_jsonl_has_every_scalar(kind, run):
    last = run.metrics[-1]
    assert not set(SCALARS[kind]) - last.keys()
    assert all(math.isfinite(last[tag]) for tag in SCALARS[kind])
    assert run.series("step") == [0, 1, 2, 3]


def test_tensorboard_has_every_scalar_and_histogram(kind, run):
    events = events_in(run.folder)
    assert not set(SCALARS[kind]) - set(events.Tags()["scalars"])
    assert not set(HISTOGRAMS) - set(events.Tags()["histograms"])
    for tag in SCALARS[kind]:
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(run.series(tag), rel=1e-6), tag
