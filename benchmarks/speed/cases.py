"""What is compared. The first contender of a case is the one whose ratios to the others are reported."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.checkpoint import LLAMA_8B, save_random_model
from benchmarks.speed.contenders import Contender, Lorapipe, Trl
from benchmarks.speed.job import Job
from benchmarks.speed.rows import Row, math_rows, preference_rows, prose

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EIGHT_ROWS = {"micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}


@dataclass(frozen=True)
class Case:
    job: Job
    contenders: list[Contender]
    alternatives: list[Contender] = field(default_factory=list)
    """The peer's other settings, which `--search` tries."""


def trl(rows: int, ranks: int = 1, threads: int | None = 1, **settings: Any) -> Trl:
    """Without its default recomputation, which only costs time."""
    words = [f"{rows} at a time", *(f"{key}={value}" for key, value in settings.items())]
    words += [f"{ranks} processes"] * (ranks > 1) + [f"{threads} threads"] * (threads not in (1, None))
    settings = {"per_device_train_batch_size": rows, "gradient_checkpointing": False, **settings}
    return Trl(f"TRL, {', '.join(words)}", settings, ranks, threads)


ONE_ROW, TWO_ALIKE = trl(1), trl(2, train_sampling_strategy="group_by_length")
OTHER_BATCHINGS = [trl(1, attention="eager"), trl(2), trl(2, padding_free=True), trl(4, padding_free=True)]


def _chat_job(folder: Path, data: Path | None, *, nf4: bool = False) -> Job:
    return Job(folder, MODEL, math_rows(data, 24), EIGHT_ROWS, steps=3, nf4=nf4)


def chat(folder: Path, data: Path | None) -> Case:
    return Case(_chat_job(folder, data), [Lorapipe("lorapipe"), ONE_ROW], [TWO_ALIKE, *OTHER_BATCHINGS])


def defaults(folder: Path, data: Path | None) -> Case:
    return Case(_chat_job(folder, data), [Lorapipe("lorapipe"), Trl("TRL, its defaults")])


def nf4(folder: Path, data: Path | None) -> Case:
    return Case(_chat_job(folder, data, nf4=True), [Lorapipe("lorapipe"), TWO_ALIKE], [ONE_ROW, *OTHER_BATCHINGS])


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


def stages(folder: Path, data: Path | None) -> Case:
    batching = {"micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 16}
    job = Job(folder, MODEL, math_rows(data, 64), batching, steps=2)
    contenders = [
        Lorapipe("lorapipe, two stages", {"pipeline_stages": 2}, ranks=2),
        Lorapipe("lorapipe, one stage on one core"),
        trl(1, ranks=2, train_sampling_strategy="group_by_length"),
    ]
    return Case(job, contenders, [trl(1, ranks=2), trl(1, threads=2), trl(2, threads=2, padding_free=True)])


def one_row(folder: Path, model: str, ids: list[int], **keys: Any) -> Job:
    """Recomputed, to measure memory."""
    keys["activation_checkpointing"] = True
    return Job(folder, model, [{"input_ids": ids}], keys, steps=1, warm_up_steps=0, is_about_memory=True)


def long_row(folder: Path, data: Path | None) -> Case:
    ids = AutoTokenizer.from_pretrained(MODEL).encode(prose(data), truncation=True, max_length=4096)
    return Case(one_row(folder, MODEL, ids), [Lorapipe("lorapipe"), trl(1, gradient_checkpointing=True)])


def _on_gpu(folder: Path, data: Path | None, quantized: bool) -> Case:
    model = folder.parent / "llama-8b"
    if not model.exists():
        save_random_model(model, LLAMA_8B, device="cuda")
    batching = {"batch_size_tokens": 4096, "gradient_accumulation_steps": 2, "activation_checkpointing": "auto"}
    job = Job(folder, str(model), math_rows(data, 200), batching, steps=8, dtype="bfloat16", nf4=quantized)
    fastest = trl(4, threads=None, train_sampling_strategy="group_by_length")
    alternatives = [trl(rows, threads=None, padding_free=free) for rows in (2, 4, 8) for free in (False, True)]
    return Case(job, [Lorapipe("lorapipe", threads=None), fastest], [*alternatives, Trl("TRL, defaults", threads=None)])


CASES: dict[str, Callable[[Path, Path | None], Case]] = {
    "chat": chat,
    "defaults": defaults,
    "nf4": nf4,
    "system-prompt": system_prompt,
    "dpo": dpo,
    "stages": stages,
    "long-row": long_row,
    "gpu": lambda folder, data: _on_gpu(folder, data, quantized=False),
    "gpu-nf4": lambda folder, data: _on_gpu(folder, data, quantized=True),
}
