"""The independent reference: stock Transformers and PEFT in one process, one row at a time."""

import random

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.support.every_type import auto_class
from tests.support.runs import train, write_rows

TOLERANCE = 1e-5
PREFIX = "base_model.model."


def make_rows(lengths=(3, 61, 24, 9, 40, 33, 5, 47), seed=0):
    """Very unequal rows, whose first third is not trained. Those of 24 tokens or more begin alike for 20."""
    generator = random.Random(seed)
    common = [generator.randrange(256) for _ in range(20)]
    rows = []
    for length in lengths:
        ids = [generator.randrange(256) for _ in range(length)]
        if length >= 24:
            ids[:20] = common
        rows.append({"input_ids": ids, "labels": [-100] * (length // 3) + ids[length // 3 :]})
    return rows


def load_model(folder, adapter=None, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager", **options}
    model = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)
    return (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()


def save_adapter(model_folder, folder, **settings):
    """An adapter with every tensor moved off its start, since a zero B would hide the gradients of A."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **settings}
    model = get_peft_model(load_model(model_folder), LoraConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.03 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def trained_logits(model, input_ids, labels):
    """The logits that predict each trained token, and those tokens."""
    logits = model(input_ids=torch.tensor([input_ids]), use_cache=False).logits[0, :-1].float()
    targets = torch.tensor(labels[1:], dtype=torch.int64)
    return logits[targets != -100], targets[targets != -100]


def token_losses(model, rows):
    pairs = (trained_logits(model, row["input_ids"], row["labels"]) for row in rows)
    return torch.cat([F.cross_entropy(logits, targets, reduction="none") for logits, targets in pairs])


def gradients_of(model, loss):
    """By the names that checkpoints use."""
    model.zero_grad()
    loss.backward()
    parameters = dict(model.named_parameters())
    if isinstance(model, PeftModel):
        everything = dict(model.named_parameters(remove_duplicate=False))
        parameters = get_peft_model_state_dict(model, everything, save_embedding_layers=False)
    return {
        name.removeprefix(PREFIX): torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in parameters.items()
        if parameter.requires_grad
    }


def total_norm(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm().item()


def one_step(
    folder, model, rows, *, ranks=None, prepare=None, gpu=False, check=True, dataset_type="pretokenized", **keys
):
    """Train one step on all of `rows`. With beta1 at zero, Adam's first moment is the gradient that it was given."""
    folder.mkdir(parents=True, exist_ok=True)
    typed = {"dataset_type": dataset_type} if dataset_type else {}
    config = {
        "model": model,
        "datasets": [{"dataset_path": write_rows(folder / "rows.jsonl", rows), **typed}],
        "micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": len(rows),
        "gradient_clipping": 0,
        "save_every_n_epochs": 0,
        **keys,
        "optimizer": {"beta1": 0, "lr": 1e-3, **keys.get("optimizer", {})},
    }
    return train(folder, config, ranks=ranks, prepare=prepare, gpu=gpu, check=check)


def checkpoint_tensors(run, suffix, step=1):
    files = (run.folder / f"global_step{step}").glob("*.safetensors")
    tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
    return {key.removesuffix(suffix): tensor for key, tensor in tensors.items() if key.endswith(suffix)}


def gradients_in(run, step=1):
    return checkpoint_tensors(run, "/optimizer/exp_avg", step)


def relative_errors(actual, expected):
    assert actual.keys() == expected.keys()
    return {
        name: ((actual[name].double() - tensor.double()).norm() / tensor.double().norm().clamp(min=1e-30)).item()
        for name, tensor in expected.items()
    }


def assert_same(actual, expected, tolerance=TOLERANCE):
    """Each tensor by itself, so that a small one cannot hide behind a large one."""
    assert any(tensor.any() for tensor in expected.values())
    wrong = {name: error for name, error in relative_errors(actual, expected).items() if not error <= tolerance}
    assert not wrong, f"{len(wrong)} of {len(expected)} tensors differ: {dict(list(wrong.items())[:4])}"


def assert_step_matches(run, reference, rows, tolerance=TOLERANCE):
    loss = token_losses(reference, rows).mean()
    expected = gradients_of(reference, loss)
    assert_same(gradients_in(run), expected, tolerance)
    assert abs(run.series("train/loss")[0] / loss.item() - 1) <= tolerance
    assert abs(run.series("train/grad_norm")[0] / total_norm(expected) - 1) <= tolerance
