"""SimPO and KTO, against their plain formulas and against TRL."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lorapipe.config import load_config
from lorapipe.dataloader import PipelineDataLoader, load_tokenizer, prepare_data
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from tests.support.oracle import assert_same, gradients_in, gradients_of, load_model, make_rows, one_step, token_losses
from tests.support.replies import printed, run_command
from tests.support.runs import train, write_config, write_rows
from tests.support.trl_losses import trl_loss

LAYOUTS = [
    pytest.param({"pipeline_stages": 3, "micro_batch_size_per_gpu": 2}, 3, id="3 stages"),
    pytest.param({"pipeline_stages": 2, "batch_size_tokens": 70}, 4, id="2x2", marks=pytest.mark.slow),
]
PAIRS = [
    {**chosen, "rejected_input_ids": rejected["input_ids"], "rejected_labels": rejected["labels"]}
    for chosen, rejected in zip(make_rows((30, 9, 45, 26, 12)), make_rows((41, 15, 25, 26, 5)), strict=True)
]
THUMBS = [row | {"label": number % 3 > 0} for number, row in enumerate(make_rows())]
KTO = {"method": "kto", "kto_beta": 0.3, "kto_desirable_weight": 0.8, "kto_undesirable_weight": 1.5}
TWO_STEPS = {"epochs": 2, "save_steps": 1}


def log_prob(model, input_ids, labels, **_):
    return -token_losses(model, [{"input_ids": input_ids, "labels": labels}])


def order_of_step_2(folder):
    config, _ = load_config(folder / "config.toml")
    data = prepare_data(config, load_tokenizer(config), Ranks())
    loader = PipelineDataLoader(data.train, config, micro_batches_per_step=99, share_prefixes=True)
    return [row.index for row in list(loader.steps())[1].rows]


@pytest.mark.parametrize(("layout", "ranks"), LAYOUTS)
def test_simpo(llama, adapter, tmp_path, layout, ranks):
    rl = {"method": "simpo", "simpo_beta": 1.5, "simpo_gamma": 0.7}
    run = one_step(tmp_path, llama, PAIRS, init_adapter=adapter, rl=rl, ranks=ranks, **layout)
    model = load_model(llama, adapter)
    chosen, rejected = (
        torch.stack([log_prob(model, pair[f"{side}input_ids"], pair[f"{side}labels"]).mean() for pair in PAIRS])
        for side in ("", "rejected_")
    )
    loss = -F.logsigmoid(1.5 * (chosen - rejected) - 0.7).mean()
    assert_same(gradients_in(run), gradients_of(model, loss))
    assert run.series("train/loss") == pytest.approx([loss.item()], rel=1e-5)
    assert run.series("train/reward_margin") == pytest.approx([1.5 * (chosen - rejected).mean().item()], abs=1e-5)


@pytest.mark.parametrize(("layout", "ranks"), LAYOUTS)
def test_kto(llama, adapter, tmp_path, layout, ranks):
    keys = {"init_adapter": adapter, "rl": KTO, "optimizer": {"lr": 2e-4}, "lora_dropout": 0.5, **TWO_STEPS, **layout}
    run = one_step(tmp_path, llama, THUMBS, ranks=ranks, **keys)
    start, policy = load_model(llama, adapter), load_model(llama, run.folder / "step1")
    rows = [THUMBS[index] for index in order_of_step_2(tmp_path)]

    def log_ratios(rows):
        return torch.stack([log_prob(policy, **row).sum() - log_prob(start, **row).sum().detach() for row in rows])

    def mismatched(own, other):
        cut, other_cut = (row["labels"].count(-100) for row in (own, other))
        return {key: own[key][:cut] + other[key][other_cut:] for key in ("input_ids", "labels")}

    baseline = log_ratios(list(map(mismatched, rows, rows[1:] + rows[:1]))).mean().item()
    assert baseline > 0.05, "Otherwise the clamp would hide it."
    ratios, is_liked = log_ratios(rows), torch.tensor([row["label"] for row in rows])
    liked, disliked = 1 - torch.sigmoid(0.3 * (ratios - baseline)), 1 - torch.sigmoid(0.3 * (baseline - ratios))
    loss = torch.where(is_liked, 0.8 * liked, 1.5 * disliked).mean()
    assert_same(gradients_in(run, 2), gradients_of(policy, loss))
    assert run.series("train/loss") == pytest.approx([0.5 * (5 * 0.8 + 3 * 1.5) / 8, loss.item()], rel=1e-5)
    chosen, rejected = 0.3 * ratios[is_liked].mean().item(), 0.3 * ratios[~is_liked].mean().item()
    found = [run.series(f"train/{name}")[1] for name in ("kl", "reward_chosen", "reward_rejected", "reward_margin")]
    assert found == pytest.approx([baseline, chosen, rejected, chosen - rejected], abs=1e-4)
    assert chosen > 0 > rejected


@pytest.mark.slow
def test_the_losses_are_those_of_trl(llama, adapter, tmp_path):
    template = (
        "{% for m in messages %}{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' else '<s>' }}{% endfor %}"
    )
    pairs = [{"prompt": f"{n} + {n}?", "chosen": f"It is {2 * n}.", "rejected": "No" + "?" * n} for n in (1, 4, 9)]
    keys = {"init_adapter": adapter, "chat_template": template}
    run = one_step(tmp_path / "simpo", llama, pairs, rl={"method": "simpo"}, dataset_type=None, **keys)
    plain = [pair | {"prompt": pair["prompt"] + "<s>"} for pair in pairs]
    settings = {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.5, "cpo_alpha": 0.0}
    expected = trl_loss("cpo", load_model(llama, adapter), plain, tmp_path, **settings)
    assert run.series("train/loss") == pytest.approx([expected], rel=1e-5)

    thumbs = [{"prompt": f"{n} + {n}?", "completion": f"It is {2 * n}.", "label": n != 4} for n in (1, 4, 9, 30)]
    run = one_step(tmp_path / "kto", llama, thumbs, rl=KTO, dataset_type=None, **keys, **TWO_STEPS)
    # TRL shuffles its rows once, and then pairs each prompt with the reply before it.
    plain = [thumbs[n] | {"prompt": thumbs[n]["prompt"] + "<s>"} for n in reversed(order_of_step_2(tmp_path / "kto"))]
    plain = [plain[place] for place in np.argsort(np.random.default_rng(42).permutation(len(plain)))]
    settings = {"beta": 0.3, "desirable_weight": 0.8, "undesirable_weight": 1.5}
    policy, start = (load_model(llama, each).merge_and_unload() for each in (run.folder / "step1", adapter))
    assert run.series("train/kl")[1] > 0
    expected = trl_loss("kto", policy.requires_grad_(), plain, tmp_path, {"ref_model": start}, **settings)
    assert run.series("train/loss")[1] == pytest.approx(expected, rel=1e-4)


def kto_config(llama, folder, rows):
    dataset = {"name": "thumbs", "dataset_path": write_rows(folder / "rows.jsonl", rows)}
    return {"model": llama, "output_dir": folder, "cache_dir": folder, "datasets": [dataset], "rl": {"method": "kto"}}


def kto_rows(llama, folder, rows):
    config, _ = load_config(write_config(folder / "config.toml", kto_config(llama, folder, rows)))
    return prepare_data(config, load_tokenizer(config), Ranks())


def test_a_label_is_read_however_it_is_spelled_and_is_part_of_the_data(llama, tmp_path):
    labels = [{"label": True}, {"Label": "FALSE"}, {"label": 1}, {"kto_tag": "no"}, {"feedback": "Thumbs up"}]
    labels += [{"label": -1}, {"disliked": False}, {"label": "bad"}]
    turns = [{"role": role, "content": "ab"} for role in ("user", "assistant") * 2]
    data = kto_rows(llama, tmp_path, [{"messages": turns, **label} for label in labels])
    assert [row.values["label"] for row in data.train] == [True, False] * 4
    assert data.train[0].sequences[0].trained_tokens == 3, "The label is about the last reply."
    assert kto_rows(llama, tmp_path, [{"messages": turns, "label": True}] * 8).fingerprint != data.fingerprint


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "line 1: the row needs one 'label' that is true or false, and has none"),
        ({"label": 4}, "'label' must be true or false, and is 4"),
        ({"liked": True, "correct": False}, "has 'liked' and 'correct'"),
    ],
)
def test_a_row_without_a_clear_label_is_refused(llama, tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        kto_rows(llama, tmp_path, [{"prompt": "Q", "completion": "A", **row}])


def test_the_audit_counts_the_labels_and_warns_of_only_one_kind(llama, tmp_path):
    config = kto_config(llama, tmp_path, [{"text": f"Row {n}.", "label": True} for n in range(3)])
    output = printed(run_command(tmp_path, "data", config, "--dump", tmp_path / "dump.jsonl"))
    assert "3 rows (3 liked, 0 disliked)" in output
    assert "Every training row is liked" in output
    assert json.loads((tmp_path / "dump.jsonl").read_text().splitlines()[0])["label"] is True


def test_kto_warns_of_steps_of_one_row(llama, tmp_path):
    rows = [row | {"label": number % 2 == 0} for number, row in enumerate(make_rows())]
    keys = {"model": llama, "datasets": [{"dataset_path": write_rows(tmp_path / "rows.jsonl", rows)}], "max_steps": 1}
    assert "Each step has one row" in train(tmp_path, keys | {"rl": {"method": "kto"}}).output
