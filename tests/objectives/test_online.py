"""GRPO and online DPO, against their plain formulas on the samples that were drawn."""

import json
import math
import shutil
import statistics

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict

from lorapipe.config import load_config
from lorapipe.dataloader import load_tokenizer, prepare_data
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from tests.support import rewards
from tests.support.oracle import (
    assert_same,
    checkpoint_tensors,
    gradients_in,
    gradients_of,
    load_model,
    make_rows,
    one_step,
    trained_logits,
)
from tests.support.replies import PROMPTS, printed, read_rows, run_command, with_many_stop_tokens
from tests.support.runs import train, write_config, write_rows
from tests.support.tiny import byte_tokenizer
from tests.support.trl_losses import trl_loss

TEMPERATURE, SIZE = 0.8, 4
SAMPLING = {"temperature": TEMPERATURE, "top_p": 0.9, "max_new_tokens": 9}
TWO_STEPS = {"epochs": 2, "save_steps": 1, "optimizer": {"lr": 2e-3}}


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return with_many_stop_tokens(shutil.copytree(llama, tmp_path_factory.mktemp("online") / "model"))


def named(*functions):
    return [f"{rewards.__file__}:{name}" for name in functions]


def log_probs(model, prompt, reply, temperature=1.0):
    logits, targets = trained_logits(model, prompt + reply, [-100] * len(prompt) + reply)
    return -F.cross_entropy(logits / temperature, targets, reduction="none")


def grpo_run(folder, model, beta, kinds=("flat", "a", "b", "flat", "c"), **keys):
    """The run, and what its first reward function was called with at the last step."""
    log = folder / "calls.jsonl"
    rows = [{"input_ids": prompt, "kind": kind, "log": str(log)} for prompt, kind in zip(PROMPTS, kinds, strict=False)]
    rl = {"method": "grpo", "rewards": named("recorded", "short"), "reward_weights": [1, 0.5], "grpo_beta": beta}
    run = one_step(folder, model, rows, rl=rl | {"num_generations": SIZE}, sampling=SAMPLING, **TWO_STEPS | keys)
    return run, read_rows(log)[-1]


def rewards_of(call):
    judged = rewards.judge(call["ids"], call["kind"])
    rows = zip(judged, call["ids"], call["kind"], strict=True)
    return torch.tensor([(first or 0) - 0.05 * len(ids) * (kind != "flat") for first, ids, kind in rows])


@pytest.mark.parametrize(
    ("beta", "keys", "ranks"),
    [
        pytest.param(0, {"pipeline_stages": 3, "micro_batch_size_per_gpu": 2}, 3, marks=pytest.mark.slow),
        (0.4, {"pipeline_stages": 2, "micro_batch_size_per_gpu": 1}, 4),
        pytest.param(0.4, {"pipeline_stages": 3, "activation_checkpointing": True}, 3, marks=pytest.mark.slow),
        pytest.param(0, {"pipeline_stages": 2, "batch_size_tokens": 50}, 4, marks=pytest.mark.slow),
        pytest.param(0.4, {"pipeline_stages": 2, "pipeline_schedule": "dualpipev"}, 2, marks=pytest.mark.slow),
        pytest.param(0.4, {"zero_stage": 2}, 2, marks=pytest.mark.slow),
    ],
    ids=["3 stages", "2x2 with KL", "3 stages with KL", "2x2", "dualpipev", "zero2"],
)
def test_grpo(model, adapter, tmp_path, beta, keys, ranks):
    run, call = grpo_run(tmp_path, model, beta, init_adapter=adapter, lora_dropout=0.5, ranks=ranks, **keys)
    start, policy = load_model(model, adapter), load_model(model, run.folder / "step1")
    groups = rewards_of(call).double().view(-1, SIZE)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    terms, divergences = [], []
    for prompt, reply, advantage in zip(call["input_ids"], call["ids"], advantages.tolist(), strict=True):
        own, reference = (log_probs(each, prompt, reply, TEMPERATURE) for each in (policy, start))
        divergences.append((reference.detach() - own).exp() - (reference.detach() - own) - 1)
        terms.append(-advantage * (own - own.detach()).exp() + beta * divergences[-1])
    loss, lengths = torch.cat(terms).mean(), list(map(len, call["ids"]))
    assert_same(gradients_in(run, 2), gradients_of(policy, loss))
    expected = {
        "loss": loss.item(),
        "reward": groups.mean().item(),
        "reward_std": groups.std().item(),
        "rewards/recorded": statistics.fmean(x for x in rewards.judge(call["ids"], call["kind"]) if x is not None),
        "completion_length": statistics.fmean(lengths),
        "no_spread_share": 0.4,
        "judged": 20,
        "sampling_gap": 0,
        **({"kl": torch.cat(divergences).mean().item()} if beta else {}),
    }
    assert {name: run.series(f"train/{name}")[1] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert min(lengths) < 9
    assert 0 < run.series("train/cut_off_share")[1] < 1

    rows = zip(call["input_ids"], call["ids"], call["kind"], strict=True)
    trained = sum(len(prompt) + len(reply) for prompt, reply, kind in rows if beta or kind != "flat")
    tokens, computed = (run.series(f"train/total_tokens{name}") for name in ("", "_with_padding"))
    assert tokens[1] - tokens[0] == trained
    assert computed[1] - computed[0] <= trained - (SIZE - 1) * (41 + 24 + 30), "A group's prompt is computed once."
    shown = read_rows(run.folder / "completions.jsonl")[-SIZE:]
    assert [(row["step"], row["completion_ids"], row["kind"]) for row in shown] == [
        (2, ids, call["kind"][0]) for ids in call["ids"][:SIZE]
    ]
    assert [row["reward"] for row in shown] == pytest.approx(groups[0].tolist())


@pytest.mark.slow
def test_the_grpo_loss_is_that_of_trl(model, tmp_path):
    run, call = grpo_run(tmp_path, model, 0.4)

    def rollout(prompts, trainer):
        return {"prompt_ids": call["input_ids"], "completion_ids": call["ids"], "logprobs": None}

    def reward(**_):
        return rewards_of(call).tolist()

    settings = {"beta": 0.4, "temperature": TEMPERATURE, "num_generations": SIZE, "per_device_train_batch_size": 20}
    # TRL's reference is the model as its trainer finds it, with its adapter off.
    policy = load_model(model, run.folder / "step1")

    def after_making(trainer):
        set_peft_model_state_dict(trainer.model, get_peft_model_state_dict(policy))

    adapter = LoraConfig.from_pretrained(run.folder / "step1")
    adapter.inference_mode = False
    arguments = {"rollout_func": rollout, "reward_funcs": reward, "peft_config": adapter}
    expected = trl_loss("grpo", load_model(model), [{"prompt": "?"}] * 5, tmp_path, arguments, after_making, **settings)
    assert run.series("train/kl")[1] > 1e-3
    assert run.series("train/loss")[1] == pytest.approx(expected, abs=1e-5)


WORST_GAP = """
from lorapipe.objectives.grpo import GRPO


class Checked(GRPO):
    def loss(self, scores):
        loss = super().loss(scores)
        print("gap", loss.metrics["sampling_gap"].max().item(), scores.token_log_probs.mean().item(), flush=True)
        return loss
"""


@pytest.mark.parametrize("load_in_4bit", [pytest.param(False, marks=pytest.mark.slow), True])
def test_each_token_has_the_log_probability_in_training_that_it_was_drawn_with(model, adapter, tmp_path, load_in_4bit):
    (tmp_path / "checked.py").write_text(WORST_GAP)
    keys = {"plugins": [tmp_path / "checked.py"], "rl": {"method": "checked", "rewards": named("evens")}, "epochs": 2}
    keys |= {"init_adapter": adapter, "load_in_4bit": load_in_4bit, "pipeline_stages": 2, "sampling": SAMPLING}
    run = one_step(tmp_path, model, [{"input_ids": prompt} for prompt in PROMPTS], **keys)
    gaps = [list(map(float, line.split()[1:])) for line in run.output.splitlines() if line.startswith("gap ")]
    assert len(gaps) == 8
    assert all(gap < 1e-4 and mean < -1 for gap, mean in gaps)


def test_a_step_with_no_spread_at_all_trains_no_token_and_the_optimizer_still_steps(model, adapter, tmp_path):
    keys = {"init_adapter": adapter, "pipeline_stages": 2, "optimizer": {"lr": 0.1, "weight_decay": 0.5}, "epochs": 3}
    run, _ = grpo_run(tmp_path, model, 0, kinds=("flat", "flat"), **keys)
    assert [run.series(f"train/{name}") for name in ("loss", "grad_norm", "total_tokens")] == [[0] * 3] * 3
    assert "3 steps in a row had nothing to learn from" in run.output
    start = gradients_in(run)
    assert not any(gradient.any() for gradient in start.values())
    before = load_model(model, adapter).state_dict()
    assert_same(
        run.tensors(), {name: 0.95**3 * before[name.replace(".weight", ".default.weight")] for name in run.tensors()}
    )


@pytest.mark.parametrize(
    ("keys", "ranks"),
    [
        ({"pipeline_stages": 3, "micro_batch_size_per_gpu": 2}, 3),
        pytest.param({"pipeline_stages": 2, "batch_size_tokens": 70}, 4, marks=pytest.mark.slow),
    ],
    ids=["3 stages", "2x2"],
)
def test_online_dpo(model, adapter, tmp_path, keys, ranks):
    raw_text = {"input_ids": PROMPTS[1], "labels": PROMPTS[1]}
    rows = [*make_rows((30, 9, 45, 26)), raw_text]
    keys = keys | {"rejected_sampling": True, "rejected_sampling_max_new_tokens": 7, "init_adapter": adapter}
    keys |= {
        "rl": {"method": "dpo", "dpo_beta": 0.3},
        "sampling": {"temperature": 1.5, "min_p": 0.1, "temperature_last": True},
    }
    run = one_step(tmp_path, model, rows, ranks=ranks, **TWO_STEPS | keys | {"optimizer": {"lr": 1e-5}})
    samples = {row["prompt"]: row["completion_ids"] for row in read_rows(run.folder / "completions.jsonl")[-5:]}
    assert max(map(len, samples.values())) == 7
    start, policy, margins = load_model(model, adapter), load_model(model, run.folder / "step1"), []
    for row in rows:
        cut = row["labels"].count(-100) or len(row["labels"]) // 2
        prompt = row["input_ids"][:cut]
        chosen, rejected = (
            log_probs(policy, prompt, reply).sum() - log_probs(start, prompt, reply).sum().detach()
            for reply in (row["input_ids"][cut:], samples[byte_tokenizer().decode(prompt)])
        )
        margins.append(0.3 * (chosen - rejected))
    loss = -F.logsigmoid(torch.stack(margins)).mean()
    assert_same(gradients_in(run, 2), gradients_of(policy, loss))
    assert run.series("train/loss") == pytest.approx([math.log(2), loss.item()], abs=1e-6, rel=1e-5)
    kept, started = checkpoint_tensors(run, "/reference", 2), start.state_dict()
    assert len(kept) == len(run.tensors())
    assert all(
        started[f"base_model.model.{name}".replace(".weight", ".default.weight")].equal(x) for name, x in kept.items()
    )


@pytest.fixture
def keys(model, tmp_path):
    rows = [{"prompt": f"Count to {n}.", "trigger": str(tmp_path / "trigger")} for n in range(10)]
    return {
        "model": model,
        "datasets": [{"name": "rows", "dataset_path": write_rows(tmp_path / "rows.jsonl", rows), "eval_size": 2}],
        "rl": {"method": "grpo", "rewards": named("while_asked"), "num_generations": 3, "grpo_beta": 0.1},
        "sampling": SAMPLING,
        "gradient_accumulation_steps": 2,
        "optimizer": {"lr": 1e-3},
        "pipeline_stages": 2,
    }


@pytest.mark.slow
def test_a_run_that_is_killed_stopped_or_failed_by_its_reward_goes_on_to_the_same_bits(keys, tmp_path):
    whole = train(tmp_path / "whole", keys)
    assert whole.series("eval/rows/loss") == [-reward for reward in whole.series("eval/rows/reward")]

    (tmp_path / "trigger").write_text("SIGKILL")
    killed = train(tmp_path / "cut", keys | {"checkpoint_steps": 1}, check=False)
    assert all(killed.statuses)
    shutil.rmtree(killed.folder / "global_step2")
    (tmp_path / "trigger").write_text("raise")
    failed = train(tmp_path / "cut", keys, "--resume_from_checkpoint", check=False)
    assert set(failed.statuses) == {2}
    assert "while_asked raised ValueError: no" in failed.output
    assert "The run is saved after step 2" in failed.output
    shutil.rmtree(killed.folder / "global_step2")
    (tmp_path / "trigger").write_text("SIGTERM")
    assert "Stopped after step 2" in train(tmp_path / "cut", keys, "--resume_from_checkpoint").output

    (tmp_path / "trigger").unlink()
    shutil.copytree(tmp_path / "cut", tmp_path / "moved")
    resumed = train(tmp_path / "cut", keys, "--resume_from_checkpoint")
    assert all(torch.equal(tensor, whole.tensors()[name]) for name, tensor in resumed.tensors().items())
    assert read_rows(resumed.folder / "completions.jsonl") == read_rows(whole.folder / "completions.jsonl")
    moved = train(tmp_path / "moved", keys | {"pipeline_stages": 3}, "--resume_from_checkpoint")
    assert_same(moved.tensors(), whole.tensors())

    final = str(whole.folder / "final")
    scores = json.loads(printed(run_command(tmp_path / "eval", "eval", None, "--adapter", final, "--json", ranks=2)))
    assert [scores[final]["rows"]["reward"]] == whole.series("eval/rows/reward")


def test_a_run_that_its_reward_fails_saves_and_goes_on_to_the_same_bits(keys, tmp_path):
    keys |= {"pipeline_stages": 1}
    whole = train(tmp_path / "whole", keys)
    (tmp_path / "trigger").write_text("raise")
    assert "The run is saved after step 2" in train(tmp_path / "cut", keys, check=False).output
    (tmp_path / "trigger").unlink()
    resumed = train(tmp_path / "cut", keys, "--resume_from_checkpoint")
    assert all(torch.equal(tensor, whole.tensors()[name]) for name, tensor in resumed.tensors().items())


@pytest.mark.slow
def test_an_eval_that_was_cut_short_is_done_on_resume_and_a_longer_timeout_keeps_the_best(keys, tmp_path):
    keys |= {"pipeline_stages": 1, "max_steps": 2, "eval_steps": 1}
    (tmp_path / "trigger").write_text("SIGTERM")
    stopped = train(tmp_path, keys)
    assert len(stopped.series("eval/rows/loss")) == 1
    assert not (stopped.folder / "final").exists()
    (tmp_path / "trigger").unlink()
    resumed = train(tmp_path, keys, "--resume_from_checkpoint", "--set=rl.reward_timeout_seconds=900")
    losses = resumed.series("eval/rows/loss")
    assert len(losses) == 2
    assert "afresh" not in resumed.output
    assert json.loads((resumed.folder / "best_loss/lorapipe.json").read_text())["best_loss"] == min(losses)
    assert (resumed.folder / "final").exists()


def test_an_eval_draws_its_own_number_of_samples_and_knows_its_step(model, tmp_path):
    log = tmp_path / "calls.jsonl"
    rows = [{"input_ids": prompt, "kind": "a", "log": str(log)} for prompt in PROMPTS[:3]]
    keys = {
        "model": model,
        "datasets": [{"dataset_path": write_rows(tmp_path / "rows.jsonl", rows), "eval_size": 2}],
        "rl": {"method": "grpo", "rewards": named("recorded"), "num_generations": 2, "eval_num_generations": 3},
        "sampling": SAMPLING,
    }
    train(tmp_path, keys)
    assert [(call["step"], len(call["ids"])) for call in read_rows(log)] == [(0, 1 * 2), (1, 2 * 3)]


def test_an_eval_that_no_function_judges_is_not_the_best(keys, tmp_path):
    rl = keys["rl"] | {"rewards": named("abstains")}
    run = train(tmp_path, keys | {"pipeline_stages": 1, "max_steps": 1, "rl": rl})
    assert "Nothing in the eval set rows got a score" in run.output
    assert not (run.folder / "best_loss").exists()


@pytest.mark.parametrize(
    "columns",
    [
        {"solution": "Long", "answer": "4"},
        {"answer": ["a", "b"]},
        {"answer": {"value": 1}},
        {"choices": ["a", "b"], "answer": "a"},
    ],
    ids=str,
)
def test_columns_for_the_reward_leave_the_prompt_alone(keys, tmp_path, columns):
    path = write_rows(tmp_path / "own.jsonl", [{"prompt": "Which?"}, {"prompt": "Which?", **columns}])
    keys |= {"output_dir": tmp_path, "cache_dir": tmp_path, "datasets": [{"dataset_path": path}]}
    config, _ = load_config(write_config(tmp_path / "config.toml", keys))
    bare, row = prepare_data(config, load_tokenizer(config), Ranks()).train
    assert row.sequences[0].input_ids.tolist() == bare.sequences[0].input_ids.tolist()
    assert row.values["columns"].items() >= columns.items()


def test_the_plan_counts_the_samples_the_cache_and_the_starting_adapter(keys, tmp_path):
    def plan(**changes):
        config = keys | {"output_dir": tmp_path, "pipeline_stages": 1} | changes
        return json.loads(printed(run_command(tmp_path, "plan", config, "--json")))

    grpo = plan(sampling={"max_new_tokens": 100})
    prompt = len("<user\nCount to 1.>\n<assistant\n")
    assert grpo["largest_micro_batch"]["tokens"] == prompt + 3 * 100
    assert grpo["largest_micro_batch"]["trained"] == 3 * 100
    many = {"micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 8, "activation_checkpointing": True}
    rl = keys["rl"] | {"grpo_beta": 0, "num_generations": 4}
    (stage,) = plan(sampling={"max_new_tokens": 100}, rl=rl, **many)["stages"]
    assert stage["cache_gib"] * 2**30 == pytest.approx(32 * (prompt + 100 + 64) * 4 * 2 * 32 * 4, rel=0.01)
    assert grpo["stages"][0]["adapters_gib"] == 2 * stage["adapters_gib"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"full_fine_tune": True}, "with full_fine_tune that would be a second model"),
        ({"rl": {"method": "dpo"}, "rejected_sampling": True, "full_fine_tune": True}, "would be a second model"),
        ({"rl": None, "rejected_sampling": True}, "rejected_sampling is a kind of DPO"),
        ({"zero_stage": 3, "pipeline_stages": 1}, "the objective cannot sample"),
        ({"sampling": {"temperature": 0}}, "makes all samples of a prompt the same"),
        ({"rl": {"method": "grpo"}}, "rl.rewards is missing"),
        ({"rl": {"method": "grpo", "rewards": ["nowhere.py:f"]}}, "rl.rewards: 'nowhere.py:f': no such file"),
        ({"rl": {"method": "grpo", "rewards": [rewards.__file__]}}, "write it as 'file.py:function'"),
        (
            {"rl": {"method": "grpo", "rewards": named("evens"), "reward_weights": [1, 2]}},
            "one entry for each of the 1",
        ),
        ({"rl": {"method": "grpo", "rewards": named("evens"), "num_generations": 1}}, "rl.num_generations = 1 must be"),
    ],
)
def test_what_cannot_work_is_refused_with_the_config(keys, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        load_config(write_config(tmp_path / "config.toml", keys | {"output_dir": tmp_path} | changes))


def test_a_reward_that_needs_a_column_that_the_data_lacks_is_found_before_loading(keys, tmp_path):
    run = train(
        tmp_path, keys | {"rl": {"method": "grpo", "rewards": named("faulty")}, "pipeline_stages": 1}, check=False
    )
    assert run.statuses == [2]
    assert "takes 'fault', but gets only completion_ids, completions, prompts, trigger" in run.output
    assert "Loading" not in run.output
