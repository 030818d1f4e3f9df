"""Each objective on three stages, against its plain formula on whole logits."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.support.families import save_family
from tests.support.oracle import (
    assert_same,
    gradients_in,
    gradients_of,
    load_model,
    make_rows,
    one_step,
    save_adapter,
    token_losses,
    trained_logits,
)

ROWS = make_rows()
PAIRS = [
    {**chosen, "rejected_input_ids": rejected["input_ids"], "rejected_labels": rejected["labels"]}
    for chosen, rejected in zip(make_rows((30, 9, 45, 26, 12)), make_rows((41, 15, 25, 26, 5)), strict=True)
]
GAMMA, BETA = 0.7, 0.3


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none")


FORMULAS = {
    "focal_loss": lambda ce, _: (1 - torch.exp(-ce)) ** GAMMA * ce,
    "focal_loss_star": lambda _, sharpened: sharpened / GAMMA,
    "inverse_focal_loss": lambda ce, _: (1 + torch.exp(-ce)) ** GAMMA * ce,
    "exponentiated_cross_entropy_loss": lambda ce, _: ce**GAMMA / GAMMA,
}


def assert_matches(run, reference, loss, step=1):
    assert_same(gradients_in(run, step), gradients_of(reference, loss))
    assert run.series("train/loss")[step - 1] == pytest.approx(loss.item(), rel=1e-5)


def log_probs(model, side=""):
    rows = [{"input_ids": pair[f"{side}input_ids"], "labels": pair[f"{side}labels"]} for pair in PAIRS]
    return [-token_losses(model, [row]) for row in rows]


def reply_sums(model):
    return torch.stack([torch.stack([each.sum() for each in log_probs(model, side)]) for side in ("", "rejected_")])


@pytest.mark.parametrize("kind", FORMULAS)
def test_token_losses(kind, llama, adapter, tmp_path):
    reduction = "sum" if kind == "inverse_focal_loss" else "mean"
    keys = {"loss_type": kind, "focal_loss_gamma": GAMMA, "loss_reduction": reduction}
    keys["pipeline_stages"] = 3 if reduction == "sum" else 1
    run = one_step(tmp_path, llama, ROWS, init_adapter=adapter, **keys)
    reference = load_model(llama, adapter)
    logits, targets = map(torch.cat, zip(*(trained_logits(reference, **row) for row in ROWS), strict=True))
    terms = FORMULAS[kind](cross_entropy(logits, targets), cross_entropy(GAMMA * logits, targets))
    assert_matches(run, reference, getattr(terms, reduction)())


def test_orpo(llama, adapter, tmp_path):
    rl = {"method": "orpo", "orpo_lambda": 0.8}
    run = one_step(tmp_path, llama, PAIRS, init_adapter=adapter, rl=rl, pipeline_stages=3, micro_batch_size_per_gpu=2)
    reference = load_model(llama, adapter)
    chosen, rejected = (torch.stack([each.mean() for each in log_probs(reference, s)]) for s in ("", "rejected_"))
    odds = torch.logit(chosen.exp()) - torch.logit(rejected.exp())
    assert_matches(run, reference, (-chosen - 0.8 * F.logsigmoid(odds)).mean())


@pytest.mark.parametrize("whole_model", [False, True], ids=["from an adapter", "full fine-tuning"])
def test_dpo_holds_the_model_to_what_it_was_at_step_0(whole_model, llama, adapter, tmp_path):
    keys = {"full_fine_tune": True} if whole_model else {"init_adapter": adapter, "lora_dropout": 0.5}
    keys |= {"rl": {"method": "dpo", "dpo_beta": BETA}, "pipeline_stages": 3, "micro_batch_size_per_gpu": 2}
    keys |= {"epochs": 2, "save_steps": 1, "optimizer": {"lr": 1e-5}}
    run = one_step(tmp_path, llama, PAIRS, **keys)
    assert run.series("train/loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert whole_model or "without dropout" in run.output

    start = load_model(llama, None if whole_model else adapter)
    policy = load_model(run.folder / "step1") if whole_model else load_model(llama, run.folder / "step1")
    chosen, rejected = BETA * (reply_sums(policy) - reply_sums(start).detach())
    assert_matches(run, policy, -F.logsigmoid(chosen - rejected).mean(), step=2)
    metrics = {
        "chosen": chosen,
        "rejected": rejected,
        "margin": chosen - rejected,
        "accuracy": 1.0 * (chosen > rejected),
    }
    for name, values in metrics.items():
        assert run.series(f"train/reward_{name}")[1] == pytest.approx(values.mean().item(), abs=2e-5)


def test_the_dpo_reference_is_computed_once_and_only_for_rows_in_use(llama, adapter, tmp_path):
    keys = {"rl": {"method": "dpo"}, "micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
    assert "2 pairs computed" in one_step(tmp_path, llama, PAIRS, max_steps=1, **keys).output
    assert "3 pairs computed" in one_step(tmp_path, llama, PAIRS, **keys).output
    assert "5 pairs computed" in one_step(tmp_path, llama, PAIRS, init_adapter=adapter, **keys).output


def test_dpo_losses_are_those_of_trl(llama, adapter, tmp_path):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    rows = [
        {"prompt": f"What is {n} + {n}? ", "chosen": f"It is {2 * n}.", "rejected": "Who knows" + "?" * n}
        for n in (1, 4, 9)
    ]
    tokenizer = AutoTokenizer.from_pretrained(llama, pad_token="<s>")
    settings = {"learning_rate": 1e-3, "adam_beta1": 0.0, "adam_beta2": 0.99, "adam_epsilon": 1e-6, "max_grad_norm": 0}
    settings |= {"num_train_epochs": 4, "lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}
    arguments = DPOConfig(str(tmp_path / "trl"), beta=BETA, use_cpu=True, bf16=False, report_to="none", **settings)
    trainer = DPOTrainer(
        load_model(llama, adapter), args=arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    expected = [line["loss"] for line in trainer.state.log_history if "loss" in line]

    pairs = [{} for _ in rows]
    for pair, row in zip(pairs, rows, strict=True):
        for side, reply in (("", row["chosen"]), ("rejected_", row["rejected"])):
            prompt, reply = tokenizer.encode(row["prompt"]), tokenizer.encode(reply + tokenizer.eos_token)
            pair |= {f"{side}input_ids": prompt + reply, f"{side}labels": [-100] * len(prompt) + reply}
    keys = {"rl": {"method": "dpo", "dpo_beta": BETA}, "epochs": 4, "optimizer": {"weight_decay": 0}}
    run = one_step(tmp_path, llama, pairs, init_adapter=adapter, pipeline_stages=2, **keys)
    assert run.series("train/loss") == pytest.approx(expected, abs=1e-4)
    assert expected[-1] < expected[0] / 2


def test_the_routers_balance_trains_across_stages(tmp_path):
    model = save_family(tmp_path / "model", "mixtral")
    adapter = save_adapter(model, tmp_path / "adapter")
    keys = {"load_balancing_loss_coef": 2.0, "micro_batch_size_per_gpu": 4, "activation_checkpointing": True}
    run = one_step(tmp_path, model, ROWS[:4], init_adapter=adapter, pipeline_stages=3, **keys)

    reference = load_model(model, adapter)
    outputs = [reference(torch.tensor([row["input_ids"]]), output_router_logits=True) for row in ROWS[:4]]
    by_layer = tuple(map(torch.cat, zip(*(output.router_logits for output in outputs), strict=True)))
    pooled = load_balancing_loss_func(by_layer, num_experts=4, top_k=2)
    each = torch.stack([load_balancing_loss_func((layer,), num_experts=4, top_k=2) for layer in by_layer]).mean()
    assert_same(gradients_in(run), gradients_of(reference, token_losses(reference, ROWS[:4]).mean() + 2 * pooled))
    assert run.series("train/load_balancing_loss") == [pytest.approx(pooled.item(), rel=1e-5)]
    assert run.series("train/alternate_load_balancing_loss") == [pytest.approx(each.item(), rel=1e-5)]
