"""Train on a CPU, and hold each stage's predicted peak of tensor memory against what torch's allocator saw.

    python -m benchmarks.memory_prediction [--only NAME]

The exit status is 0 only if every stage of every run is within 10%.
"""

import argparse
import ctypes
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.planner.models import dataset_of
from tests.support.runs import Ranks, write_config
from tests.support.tiny import save_tiny_model

TOLERANCE = 0.1
STEPS = 2
"""The optimizer has its state from the second on."""

SHAPE = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 6,
    "head_dim": 32,
    "num_attention_heads": 8,
    "max_position_embeddings": 32768,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {"vocab_size": 32768, "tie_word_embeddings": True},
    "gemma2": {"sliding_window": 128, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 256},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 384},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
}


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    length: int
    stages: int
    keys: dict[str, Any] = field(default_factory=dict)
    shortest: int | None = None
    """Rows are of random lengths from this up."""
    trained_share: float = 1.0
    prefix: int = 0
    replicas: int = 1


RECOMPUTED, NF4 = {"activation_checkpointing": True}, {"load_in_4bit": True}
COMPILED = {"compile": True}
LONG = {"activation_checkpointing": "cpu", "gradient_accumulation_steps": 1}
HALF_FULL = {"full_fine_tune": True, "model_weight_dtype": "bfloat16", "gradient_accumulation_steps": 2}
CASES = [
    Case("plain", "llama", 256, 1),
    Case("three stages", "llama", 256, 3),
    Case("recomputed", "llama", 1024, 2, RECOMPUTED),
    Case("nf4, dropout", "llama", 512, 2, NF4 | {"lora_dropout": 0.1}),
    Case("nf4, inputs offloaded", "llama", 512, 4, NF4 | {"activation_checkpointing": "cpu"}),
    Case("nf4, MLP offloaded", "llama", 256, 2, NF4 | RECOMPUTED | {"offload_mlp_to_cpu": True}),
    Case("HQQ, DoRA", "llama", 256, 2, {"quantization": {"hqq": {}}, "use_dora": True}),
    Case(
        "int8, 8-bit AdamW",
        "llama",
        256,
        1,
        {"quantization": {"bnb": {"load_in_8bit": True}}, "optimizer": {"type": "adamw8bit"}},
    ),
    Case("'auto' recomputation", "llama", 512, 2, {"activation_checkpointing": "auto", "gpu_memory_gib": 0.06}),
    Case("packed, half trained", "llama", 200, 2, {"batch_size_tokens": 512}, shortest=20, trained_share=0.5),
    Case(
        "padded, upper layers",
        "llama",
        128,
        2,
        {"sample_packing": False, "micro_batch_size_per_gpu": 3, "layers_to_transform": "3:5"},
    ),
    Case("full fine-tune, ZeRO-1", "llama", 128, 2, {"full_fine_tune": True, "zero_stage": 1}, replicas=2),
    Case("full fine-tune, ZeRO-2", "llama", 128, 1, {"full_fine_tune": True, "zero_stage": 2}, replicas=2),
    Case("ZeRO-3", "llama", 128, 1, {"zero_stage": 3}, replicas=2),
    Case("full fine-tune, ZeRO-3", "llama", 128, 1, {"full_fine_tune": True, "zero_stage": 3}, replicas=2),
    Case("bfloat16 full fine-tune, ZeRO-2", "llama", 32, 1, HALF_FULL | {"zero_stage": 2}, replicas=2),
    Case("bfloat16 full fine-tune, ZeRO-3", "llama", 32, 1, HALF_FULL | {"zero_stage": 3}, replicas=2),
    Case("shared prefix", "llama", 256, 2, {"micro_batch_size_per_gpu": 6}, trained_share=0.2, prefix=200),
    Case("32k vocabulary, tied", "qwen3", 256, 2, RECOMPUTED),
    Case("trained head, tied", "qwen3", 128, 1, {"full_fine_tune": True, "optimizer": {"type": "adamw_kahan"}}),
    Case("capped attention", "gemma2", 512, 2),
    Case(
        "window, bfloat16",
        "mistral",
        384,
        1,
        RECOMPUTED | {"model_weight_dtype": "bfloat16", "gradient_accumulation_steps": 2},
    ),
    Case("MoE", "mixtral", 256, 2, {"load_balancing_loss_coef": 0.01}),
    Case("MoE, nf4, 2 experts offloaded", "mixtral", 512, 3, NF4 | RECOMPUTED | {"offload_mlp_to_cpu": 2}),
    Case("MoE, nf4, 32 experts in groups", "qwen3_moe", 512, 2, NF4 | RECOMPUTED),
    Case("compiled", "llama", 512, 2, COMPILED),
    Case("compiled, nf4, recomputed", "llama", 1024, 1, COMPILED | NF4 | RECOMPUTED),
    Case("compiled, capped attention", "gemma2", 512, 1, COMPILED),
    Case("sliced, nf4, inputs offloaded", "llama", 17_000, 1, NF4 | LONG),
    Case("DualPipeV", "llama", 256, 2, {"pipeline_schedule": "dualpipev"}),
]


def _train_and_measure(config_path: str, folder: Path) -> int:
    """On each rank. The profiler reports every allocation and release, those inside kernels too."""
    from torch.autograd.profiler import profile

    from lorapipe.cli import main

    count_releases_on_all_threads()
    with profile(profile_memory=True, use_kineto=True) as profiler:
        status = main(["train", "--config", config_path])
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    # The last step. Before the first come the proof, the plan and the loading, whose mapped files count here too.
    steps = [event for event in events if event.name().startswith("Optimizer.step")]
    last_pass = max(event.start_ns() for event in events if event.name().startswith("autograd::engine"))
    # ZeRO calls the optimizer several times in one step.
    start, end = max(step.end_ns() for step in steps if step.end_ns() < last_pass), steps[-1].end_ns()
    levels = allocator_levels(profiler.kineto_results.experimental_event_tree())
    peak = max(level for time, level in levels if start <= time <= end)
    (folder / f"peak{os.environ['RANK']}.json").write_text(json.dumps(peak))
    return status


def count_releases_on_all_threads() -> None:
    """The profiler does not see gloo's threads, so a tensor that one of them lets go of last would count for ever."""
    import torch

    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage").value = True


def allocator_levels(events: Iterable[Any]) -> Iterator[tuple[int, int]]:
    """The time of each allocation and release, and the allocator's own count of its bytes then."""
    for event in events:
        if event.name == "[memory]":
            yield event.start_time_ns, event.extra_fields.total_allocated
        yield from allocator_levels(event.children)


def _predict(config_path: Path, ranks: int) -> list[float]:
    import torch

    from lorapipe.config import load_config
    from lorapipe.dataloader import load_tokenizer, prepare_data
    from lorapipe.distributed.ranks import Ranks as ControlRanks
    from lorapipe.planner import Device, Hardware, Planner

    config, _ = load_config(config_path, world_size=ranks)
    data = prepare_data(config, load_tokenizer(config), ControlRanks())
    hardware = Hardware.configured([Device.of(torch.device("cpu"), ranks)] * ranks, config)
    return [load.memory.total for load in Planner(data, hardware).plan(config).loads]


def compare(case: Case, model: Path, folder: Path) -> list[tuple[float, int]]:
    """Each stage's predicted and measured peak, in bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    draw, ranks = random.Random(0), case.stages * case.replicas
    lengths = [draw.randint(case.shortest or case.length, case.length) for _ in range(48)]
    config = {
        "model": model,
        "output_dir": folder / "runs",
        "cache_dir": folder / "cache",
        "datasets": [dataset_of(folder / "rows.jsonl", lengths, case.trained_share, case.prefix)],
        "pipeline_stages": case.stages,
        "pipeline_schedule": "1f1b",
        "gradient_accumulation_steps": 4,
        "max_steps": STEPS,
        "logging_steps": 1,
        **case.keys,
    }
    path = write_config(folder / "config.toml", config)
    statuses, outputs = Ranks(folder, ranks, _train_and_measure, str(path), folder).wait()
    if any(statuses):
        raise RuntimeError(f"The run '{case.name}' failed:\n{''.join(outputs)}")
    peaks = [json.loads((folder / f"peak{rank}.json").read_text()) for rank in range(ranks)]
    measured = [max(peaks[rank : rank + case.replicas]) for rank in range(0, ranks, case.replicas)]
    return list(zip(_predict(path, ranks), measured, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="NAME", help="the runs whose names hold this")
    cases = [case for case in CASES if parser.parse_args().only in case.name]
    print("| Run | Model | Row length | Predicted, MiB by stage | Measured | Worst error |\n|---|---|---|---|---|---|")
    errors = []
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        models = {kind: save_tiny_model(root / kind, kind, **SHAPE | MODELS[kind]) for kind in {c.model for c in cases}}
        for number, case in enumerate(cases):
            stages = compare(case, models[case.model], root / str(number))
            errors.append(max((predicted / measured - 1 for predicted, measured in stages), key=abs))
            columns = [", ".join(f"{size / 2**20:.1f}" for size in sizes) for sizes in zip(*stages, strict=True)]
            lengths = f"{case.shortest} to {case.length}" if case.shortest else case.length
            print(f"| {case.name} | {case.model} | {lengths} | {' | '.join(columns)} | {errors[-1]:+.1%} |", flush=True)
    print(f"\nThe worst error of {len(cases)} runs is {max(errors, key=abs):+.1%}.")
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
