"""What is compared. The first contender of a case is the one whose ratios to the others are reported."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.checkpoint import LLAMA_8B, QWEN3_30B_A3B, save_random_model
from benchmarks.speed.contenders import Contender, Lorapipe, Trl, Unsloth
from benchmarks.speed.job import Job
from benchmarks.speed.rows import Row, math_rows, preference_rows, prose

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EIGHT_ROWS = {"micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
ALL_BUT_ROUTERS = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]}
SMALL_EXPERTS = QWEN3_30B_A3B | {
    "vocab_size": 4096,
    "hidden_size": 768,
    "moe_intermediate_size": 256,
    "num_experts": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
GPU_EXPERTS = QWEN3_30B_A3B | {"num_hidden_layers": 8}


@dataclass(frozen=True)
class Case:
    job: Job
    contenders: list[Contender]
    alternatives: list[Contender] = field(default_factory=list)
    """The peer's other settings, which `--search` tries."""
    rivals: list[Contender] = field(default_factory=list)
    """The tuned peers of a GPU, which run where they are installed. The target is set against the fastest."""


def trl(rows: int, ranks: int = 1, threads: int | None = 1, **settings: Any) -> Trl:
    """Without its default recomputation, which only costs time."""
    words = [f"{rows} at a time", *(f"{key}={value}" for key, value in settings.items())]
    words += [f"{ranks} processes"] * (ranks > 1) + [f"{threads} threads"] * (threads not in (1, None))
    settings = {"per_device_train_batch_size": rows, "gradient_checkpointing": False, **settings}
    return Trl(f"TRL, {', '.join(words)}", settings, ranks, threads)


BY_LENGTH: dict[str, Any] = {"train_sampling_strategy": "group_by_length"}
ONE_ROW, ONE_ROW_EAGER, TWO_ALIKE = trl(1), trl(1, attention="eager"), trl(2, **BY_LENGTH)
OTHER_BATCHINGS = [trl(2), trl(2, padding_free=True), trl(4, padding_free=True)]


def _chat_job(folder: Path, data: Path | None, *, nf4: bool = False) -> Job:
    return Job(folder, MODEL, math_rows(data, 24), EIGHT_ROWS, steps=3, nf4=nf4)


def chat(folder: Path, data: Path | None) -> Case:
    compiled = [trl(1, torch_compile=True), trl(2, torch_compile=True, **BY_LENGTH)]
    contenders = [Lorapipe("lorapipe"), Lorapipe("lorapipe, compiled", {"compile": True}), ONE_ROW_EAGER]
    return Case(_chat_job(folder, data), contenders, [ONE_ROW, TWO_ALIKE, *OTHER_BATCHINGS, *compiled])


def defaults(folder: Path, data: Path | None) -> Case:
    return Case(_chat_job(folder, data), [Lorapipe("lorapipe"), Trl("TRL, its defaults")])


def nf4(folder: Path, data: Path | None) -> Case:
    alternatives: list[Contender] = [ONE_ROW, ONE_ROW_EAGER, *OTHER_BATCHINGS]
    return Case(_chat_job(folder, data, nf4=True), [Lorapipe("lorapipe"), TWO_ALIKE], alternatives)


def system_prompt(folder: Path, data: Path | None) -> Case:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.decode(tokenizer.encode(prose(data)[:5000])[:400])
    job = Job(folder, MODEL, math_rows(data, 24, prompt), {"batch_size_tokens": 2048}, steps=2)
    return Case(job, [Lorapipe("lorapipe"), TWO_ALIKE], [ONE_ROW, trl(2, padding_free=True)])


def short_pairs(data: Path | None) -> list[Row]:
    """The first 12 whose two conversations have at most 1,024 tokens together."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def fits(row: Row) -> bool:
        conversations = (row["prompt"] + row[side] for side in ("chosen", "rejected"))
        return sum(len(tokenizer.apply_chat_template(turns, return_dict=False)) for turns in conversations) <= 1024

    return list(filter(fits, preference_rows(data)))[:12]


def dpo(folder: Path, data: Path | None) -> Case:
    job = Job(folder, MODEL, short_pairs(data), {"gradient_accumulation_steps": 4}, steps=3, warm_up_steps=0)
    return Case(job, [Lorapipe("lorapipe"), ONE_ROW], [trl(2), trl(1, precompute_ref_log_probs=True)])


def _two_stages_and_one() -> list[Contender]:
    return [
        Lorapipe("lorapipe, two stages", {"pipeline_stages": 2}, ranks=2),
        Lorapipe("lorapipe, one stage on one core"),
    ]


def stages(folder: Path, data: Path | None) -> Case:
    batching = {"micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 16}
    job = Job(folder, MODEL, math_rows(data, 64), batching, steps=2)
    alternatives: list[Contender] = [
        trl(1, ranks=2),
        trl(1, threads=2),
        trl(2, threads=2, padding_free=True),
        trl(1, ranks=2, torch_compile=True, **BY_LENGTH),
    ]
    return Case(job, [*_two_stages_and_one(), trl(1, ranks=2, **BY_LENGTH)], alternatives)


def stages_512(folder: Path, data: Path | None) -> Case:
    batching = {"batch_size_tokens": 512, "gradient_accumulation_steps": 16}
    return Case(Job(folder, MODEL, math_rows(data, 160), batching, steps=2), _two_stages_and_one())


def experts(folder: Path, data: Path | None) -> Case:
    model = save_random_model(folder / "model", SMALL_EXPERTS)
    batching = {"micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1, **ALL_BUT_ROUTERS}
    job = Job(folder, str(model), math_rows(data, 12), batching, steps=3)
    # Not `batched_mm`, which copies an expert for each token, and needs more than 16 GiB for one row.
    alternatives: list[Contender] = [
        trl(2, experts="grouped_mm", **BY_LENGTH),
        trl(4, experts="grouped_mm"),
        trl(4, experts="grouped_mm", padding_free=True),
        trl(4, experts="eager", padding_free=True),
        trl(1, experts="grouped_mm", torch_compile=True),
    ]
    return Case(job, [Lorapipe("lorapipe"), trl(1, experts="grouped_mm")], alternatives)


def one_row(folder: Path, model: str, ids: list[int], **keys: Any) -> Job:
    """Recomputed, to measure memory."""
    keys["activation_checkpointing"] = True
    return Job(folder, model, [{"input_ids": ids}], keys, steps=1, warm_up_steps=0, is_about_memory=True)


def long_row(folder: Path, data: Path | None) -> Case:
    ids = AutoTokenizer.from_pretrained(MODEL).encode(prose(data), truncation=True, max_length=4096)
    return Case(one_row(folder, MODEL, ids), [Lorapipe("lorapipe"), trl(1, gradient_checkpointing=True)])


def _on_gpu(folder: Path, data: Path | None, shape: dict[str, Any], *, nf4: bool = False) -> Case:
    model = folder.parent / f"random-{shape['model_type']}"
    if not model.exists():
        save_random_model(model, shape, device="cuda")
    batching = {"batch_size_tokens": 4096, "gradient_accumulation_steps": 2, "activation_checkpointing": "auto"}
    batching |= ALL_BUT_ROUTERS
    job = Job(folder, str(model), math_rows(data, 200), batching, steps=9, warm_up_steps=2, dtype="bfloat16", nf4=nf4)
    contenders = [Lorapipe("lorapipe", {"compile": True}, threads=None), trl(4, threads=None, **BY_LENGTH)]
    alternatives = [trl(rows, threads=None, padding_free=free) for rows in (2, 4, 8) for free in (False, True)]
    rivals: list[Contender] = [rival(rows) for rival in (_liger, _unsloth) for rows in (4, 8)]
    return Case(job, contenders, [*alternatives, Trl("TRL, defaults", threads=None)], rivals)


def _liger(rows: int) -> Trl:
    return replace(trl(rows, threads=None, use_liger_kernel=True, **BY_LENGTH), needs="liger_kernel")


def _unsloth(rows: int) -> Unsloth:
    """It wants older releases of Transformers and TRL, so it may have a Python of its own."""
    python = os.environ.get("UNSLOTH_PYTHON", sys.executable)
    return Unsloth(f"Unsloth, {rows} at a time", trl(rows).settings, threads=None, python=python, needs="unsloth")


def gpu_experts(folder: Path, data: Path | None) -> Case:
    """Transformers does not quantize stacked experts. So all run in bfloat16, and only lorapipe in nf4 as well."""
    case = _on_gpu(folder, data, GPU_EXPERTS)
    case.contenders.insert(1, Lorapipe("lorapipe, nf4", {"compile": True, "load_in_4bit": True}, threads=None))
    return case


CASES: dict[str, Callable[[Path, Path | None], Case]] = {
    "chat": chat,
    "defaults": defaults,
    "nf4": nf4,
    "system-prompt": system_prompt,
    "dpo": dpo,
    "stages": stages,
    "stages-512": stages_512,
    "experts": experts,
    "long-row": long_row,
    "gpu": lambda folder, data: _on_gpu(folder, data, LLAMA_8B),
    "gpu-nf4": lambda folder, data: _on_gpu(folder, data, LLAMA_8B, nf4=True),
    "gpu-experts": gpu_experts,
}
