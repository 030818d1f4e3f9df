"""Every logged metric is what whole logits give, and every row counts once."""

import itertools
import math
import os
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lorapipe.config import Config
from lorapipe.core.layout import Layout
from lorapipe.dataloader import load_tokenizer, prepare_data
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import usage
from lorapipe.models import open_model
from lorapipe.trainer.build import make_loaders
from tests.support.oracle import load_model, make_rows, one_step, token_losses
from tests.support.runs import train, write_rows

ROWS = make_rows()
HELD_OUT = {"one": make_rows((90,), seed=1), "seven": make_rows((4, 70, 12, 30, 6, 25, 51), seed=2)}
TICK = 1e-5
QUANTILES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.96, 0.97, 0.98, 0.99, 0.999]


@torch.no_grad()
def from_whole_logits(model, rows):
    logits, hidden, targets = [], [], []
    for row in rows:
        output = model(input_ids=torch.tensor([row["input_ids"]]), output_hidden_states=True)
        labels = torch.tensor(row["labels"][1:])
        logits.append(output.logits[0, :-1][labels != -100].double())
        hidden.append(output.hidden_states[-1][0, :-1][labels != -100])
        targets.append(labels[labels != -100])
    logits, hidden, targets = map(torch.cat, (logits, hidden, targets))
    losses = F.cross_entropy(logits, targets, reduction="none")
    entropy, uniform = torch.distributions.Categorical(logits=logits).entropy(), math.log(logits.shape[1])
    metrics = {
        "loss": losses.mean(),
        "log_likelihood": losses.mean(),
        "likelihood": (-losses.mean()).exp(),
        "perplexity": losses.mean().exp(),
        "mcfaddens_pseudo_r2": 1 - losses.mean() / uniform,
        "entropy": entropy.mean(),
        "normalised_entropy": entropy.mean() / uniform,
        "hidden_norm_avg": hidden.norm(dim=1).mean(),
    }
    for k in (1, 5, 20):
        metrics[f"top{k}_accuracy"] = (logits.topk(k).indices == targets[:, None]).any(dim=1).double().mean()
    below, order = 0, losses.argsort(stable=True)
    for quantile in QUANTILES:
        place = int(quantile * len(losses))
        band = order[below : place + 1] if below <= place else order[place : place + 1]
        below = place + 1
        metrics[f"loss_quantile_{quantile:.3f}"] = losses[order[place]]
        metrics[f"entropy_quantile_{quantile:.3f}"] = entropy[band].mean()
        metrics[f"normalised_entropy_quantile_{quantile:.3f}"] = entropy[band].mean() / uniform
    return {name: value.item() for name, value in metrics.items()}


def logged(run, step, prefix, names):
    line = next(line for line in run.metrics if line["step"] == step)
    return {name: line[f"{prefix}/{name}"] for name in names}


@pytest.fixture(scope="module")
def run(llama, adapter, tmp_path_factory):
    """Two stages by two replicas: eval, a step on all rows, eval at other lengths, a step, eval."""
    folder = tmp_path_factory.mktemp("evaluated")
    sets = [{"name": name, "dataset_path": write_rows(folder / f"{name}.jsonl", HELD_OUT[name])} for name in HELD_OUT]
    keys = {"eval_datasets": sets, "eval_before_first_step": True, "eval_steps": 1, "epochs": 2, "pipeline_stages": 2}
    return one_step(folder, llama, ROWS, ranks=4, init_adapter=adapter, eval_gradient_accumulation_steps=1, **keys)


def test_training_metrics(run, llama, adapter):
    expected = from_whole_logits(load_model(llama, adapter), ROWS)
    assert logged(run, 1, "train", expected) == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", HELD_OUT)
def test_eval_counts_each_row_once_and_stock_peft_agrees_on_the_export(name, run, llama, adapter):
    for step, weights in ((0, adapter), (2, run.folder / "final")):
        expected = from_whole_logits(load_model(llama, weights), HELD_OUT[name])
        assert logged(run, step, f"eval/{name}", expected) == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(("accumulation", "sizes"), [(None, [7]), (1, [2, 2, 2, 1]), (3, [6, 1])])
def test_eval_takes_so_many_micro_batches_at_once_on_each_replica(accumulation, sizes, llama, tmp_path):
    entry = {"name": "seven", "dataset_path": str(write_rows(tmp_path / "seven.jsonl", HELD_OUT["seven"]))}
    keys = {"datasets": [entry], "eval_datasets": [entry], "eval_gradient_accumulation_steps": accumulation}
    config = Config(model=str(llama), output_dir=tmp_path, cache_dir=str(tmp_path / "cache"), **keys)
    data = prepare_data(config, load_tokenizer(config), Ranks())
    _, evals = make_loaders(config, open_model(config, torch.device("cpu")), data, Layout((4,), (0,), replicas=2))
    assert [len(stretch.micro_batches) for stretch in evals["seven"].one_pass()] == sizes


def test_counters_and_usage(run):
    tokens = sum(len(row["input_ids"]) for row in ROWS)
    assert run.series("train/epoch") == [1, 2]
    assert run.series("train/total_tokens") == [tokens, 2 * tokens]
    assert 0 < run.series("train/total_tokens_with_padding")[0] < tokens  # Shared prefixes are computed once.
    speeds = run.series("train/tokens_per_second")
    assert run.series("train/tokens_per_second_per_device") == pytest.approx([speed / 4 for speed in speeds])
    assert len(run.series("eval/eval_time_sec")) == 3
    for stage in (0, 1):
        assert min(run.series(f"train/stage{stage}/peak_memory_gib")) > 0


def time_each_pass_by_rank():
    """`BusyClock` finds that each pass on rank n takes n + 1 ticks."""
    usage.time = SimpleNamespace(perf_counter=itertools.count(step=TICK * (int(os.environ["RANK"]) + 1)).__next__)


def test_the_idle_share_is_what_a_stages_passes_leave_of_the_step(llama, tmp_path):
    """Each of two replicas takes two rows forward and backward. Ranks 0 and 1 are stage 0."""
    rows = make_rows((20, 21, 22, 23))
    evals = [{"name": "one", "dataset_path": write_rows(tmp_path / "one.jsonl", HELD_OUT["one"])}]
    keys = {"pipeline_stages": 2, "sample_packing": False, "micro_batch_size_per_gpu": 1, "epochs": 2, "eval_steps": 1}
    run = one_step(tmp_path, llama, rows, ranks=4, prepare=time_each_pass_by_rank, eval_datasets=evals, **keys)
    tokens = sum(len(row["input_ids"]) for row in rows)
    step_seconds = [tokens / speed for speed in run.series("train/tokens_per_second")]
    for stage, mean_ticks in (0, 1.5), (1, 3.5):
        shares = run.series(f"train/stage{stage}/idle_share")
        busy_seconds = [(1 - share) * seconds for share, seconds in zip(shares, step_seconds, strict=True)]
        assert busy_seconds == pytest.approx([4 * mean_ticks * TICK] * 2)


def test_histograms_hold_every_trained_token(run, llama):
    events = EventAccumulator(str(run.folder)).Reload()
    trained = len(token_losses(load_model(llama), ROWS))
    for name in ("log_loss_hist", "hidden_norm_hist"):
        assert events.Histograms(f"train/{name}")[0].histogram_value.num == trained


def test_only_the_first_rank_speaks_and_warns_of_costly_eval(run):
    assert "eval will take about" in run.outputs[0]
    assert not any(run.outputs[1:])


def test_every_row_once_an_epoch_and_metrics_on_logged_steps_only(llama, tmp_path):
    config = {
        "model": llama,
        "datasets": [{"dataset_path": write_rows(tmp_path / "rows.jsonl", ROWS[:7])}],
        "sample_packing": False,
        "micro_batch_size_per_gpu": 2,
        "epochs": 2,
        "logging_steps": 2,
        "force_constant_lr": 0,
    }
    run = train(tmp_path, config, "--no_quantiles", ranks=3)
    tokens = sum(len(row["input_ids"]) for row in ROWS[:7])
    assert [line["step"] for line in run.metrics] == [2, 4]
    assert run.series("train/total_tokens") == [tokens, 2 * tokens]
    assert run.series("train/total_tokens_with_padding")[0] > tokens
    assert run.series("train/entropy")
    assert not any("quantile" in tag for line in run.metrics for tag in line)


@pytest.mark.parametrize(("at_the_end", "steps"), [(True, [2, 3]), (False, [2])])
def test_the_last_step_is_evaluated_on_request(at_the_end, steps, llama, tmp_path):
    held_out = [{"name": "one", "dataset_path": write_rows(tmp_path / "one.jsonl", HELD_OUT["one"])}]
    keys = {"epochs": 3, "eval_steps": 2, "eval_after_last_step": at_the_end}
    run = one_step(tmp_path, llama, ROWS, eval_datasets=held_out, **keys)
    assert [line["step"] for line in run.metrics if "eval/one/loss" in line] == steps
