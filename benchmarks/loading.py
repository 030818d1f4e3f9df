"""Each rank's private memory while a 2B checkpoint loads as nf4 over four stages, and what quantizing saves on experts.

python -m benchmarks.loading
"""

import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.checkpoint import LLAMA_8B, save_random_model
from lorapipe.models.ops.experts import ExpertProjection
from tests.support.in_process import WholeModel
from tests.support.runs import start_training, write_rows
from tests.support.tiny import save_tiny_model

SHAPE = LLAMA_8B | {"hidden_size": 2560, "intermediate_size": 6912, "num_hidden_layers": 28, "vocab_size": 32_000}
STAGES, RANK, MIB = 4, 8, 2**20


def private_peaks(folder: Path, model: Path, layers_per_stage: int) -> list[int]:
    """Sampled from outside until training begins. Pages of the mapped checkpoint are the kernel's, and do not count."""
    config = {
        "model": model,
        "datasets": [{"dataset_path": write_rows(model.parent / "rows.jsonl", [{"input_ids": [1, 2]}])}],
        "model_weight_dtype": "bfloat16",
        "load_in_4bit": True,
        "lora_rank": RANK,
        "pipeline_stages": STAGES,
        "stage_layers": [layers_per_stage] * STAGES,
    }
    ranks = start_training(folder, config)
    processes, peaks = [psutil.Process(process.pid) for process in ranks.processes], [0] * STAGES
    deadline = time.monotonic() + 900
    try:
        while not (ranks.logs[0].exists() and "Training to step" in ranks.logs[0].read_text()):
            if time.monotonic() > deadline or not all(process.is_alive() for process in ranks.processes):
                raise SystemExit("".join(log.read_text() for log in ranks.logs))
            readings = [process.memory_info() for process in processes]
            peaks = [max(peak, now.rss - now.shared) for peak, now in zip(peaks, readings, strict=True)]
            time.sleep(0.005)
    finally:
        for process in ranks.processes:
            process.kill()
    return peaks


def loading(folder: Path) -> bool:
    bare = private_peaks(folder / "bare", save_tiny_model(folder / "tiny"), 1)
    model = save_random_model(folder / "large", SHAPE)
    layers_per_stage = SHAPE["num_hidden_layers"] // STAGES
    peaks = private_peaks(folder / "run", model, layers_per_stage)

    width, inner = SHAPE["hidden_size"], SHAPE["intermediate_size"]
    matrices = [(width, width)] * 2 + [(width, width // 4)] * 2 + [(width, inner)] * 3
    layer, table = sum(rows * columns for rows, columns in matrices), SHAPE["vocab_size"] * width
    print(f"{(SHAPE['num_hidden_layers'] * layer + 2 * table) / 1e9:.2f}B parameters. In MiB:\n")
    print("| Stage | Bare process | Quantized share | Two largest layers | Allowed | Peak |\n" + "|---" * 6 + "|")
    fits = True
    for stage, peak in enumerate(peaks):
        has_table = stage in (0, STAGES - 1)
        share = layers_per_stage * layer * (1 / 2 + 4 / 64) + 2 * table * has_table
        largest = 2 * sum(sorted([layer, layer, table * has_table])[-2:])
        figures = bare[stage], share, largest, bare[stage] + share + largest, peak
        print(f"| {stage} | " + " | ".join(f"{figure / MIB:,.0f}" for figure in figures) + " |")
        fits &= peak <= figures[3]
    return fits


def experts(folder: Path) -> bool:
    model = save_tiny_model(folder / "mixtral", "mixtral", hidden_size=512, intermediate_size=1024, num_local_experts=8)
    shares = {}
    for name, table in {"nf4": {"bnb": {}}, "HQQ 4-bit": {"hqq": {}}}.items():
        layers = WholeModel(model, quantization=table, model_weight_dtype="bfloat16").layers
        weights = [module.weights for module in layers.modules() if isinstance(module, ExpertProjection)]
        shares[name] = sum(weight.nbytes for weight in weights) / sum(2 * weight.shape.numel() for weight in weights)
    print(
        "\nExperts' share of their bfloat16 bytes:", ", ".join(f"{name} {share:.3f}" for name, share in shares.items())
    )
    return max(shares.values()) < 0.3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(not (loading(Path(scratch)) & experts(Path(scratch))))
