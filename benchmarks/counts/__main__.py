"""python -m benchmarks.counts [PART OF A SHAPE'S NAME ...]

Counts the forward and backward pass of 2 x 2,048 tokens at rank 16 in bfloat16, without recomputation, and exits with
1 if a target is missed. The times are those of a model, in which each kernel takes the longest of its operations at
700 TFLOP/s, its bytes at 3 TB/s, and 8 microseconds. No GPU is used.

FlexAttention counts as the flash kernel would, which probably flatters Gemma 2. The busiest expert gets four times the
mean load, and padding takes time but is not useful.
"""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.checkpoint import LLAMA_8B, QWEN3_30B_A3B
from benchmarks.counts.compiler import CompilableTrace, CountingBackend
from lorapipe.core.capabilities import GEFORCE, H100, Capabilities
from lorapipe.core.token_batch import TokenBatch
from lorapipe.models import CausalLMPipe, open_model
from lorapipe.models.compiled.head import CompiledScorer
from lorapipe.models.compiled.layers import LayerCompiler
from lorapipe.planner.hardware import Speeds
from lorapipe.planner.tracing import Kernel, Trace
from lorapipe.planner.workload import BatchShape
from tests.planner.models import save_shape
from tests.support.in_process import make_config

MODEL_OF_H100 = Speeds(operations=700e12, memory=3e12, link=0, kernel_seconds=8e-6)


def _shape(model_type: str, width: int, inner: int, heads: int, key_heads: int, head_size: int, **more: Any) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, "head_dim": head_size}
    return {"model_type": model_type, **sizes, "num_key_value_heads": key_heads, **more}


LLAMA_1B = _shape("llama", 2048, 8192, 32, 8, 64, vocab_size=128_256)
GEMMA_9B = _shape("gemma2", 3584, 14_336, 16, 8, 256)
GPT_OSS_20B = _shape("gpt_oss", 2880, 2880, 64, 8, 64, num_local_experts=32, num_experts_per_tok=4)


@dataclass(frozen=True)
class Case:
    name: str
    shape: dict[str, Any]
    release: str
    """Kernels, bytes, time and useful share of release 47cf260, by the same model, with equal loads on its experts."""
    target: float | None
    most_kernels: int | None = None
    nf4: bool = False
    is_head: bool = False
    gpu: Capabilities = H100


CASES = [
    Case("Llama 3.1 8B layer", LLAMA_8B, "205; 8.5 GB; 9.6 ms; 57%", 0.70),
    Case("Llama 3.1 8B layer, nf4", LLAMA_8B, "219; 9.6 GB; 10.0 ms; 55%", 0.66, nf4=True),
    Case("Llama 3.1 8B head", LLAMA_8B, "236; 23.7 GB; 19.4 ms; 63%", 0.85, is_head=True),
    Case("Llama 3.2 1B layer", LLAMA_1B, "205; 4.4 GB; 4.2 ms; 39%", None),
    Case("Gemma 2 9B layer", GEMMA_9B, "631; 29.6 GB; 17.1 ms; 30%", 0.65),
    Case("gpt-oss-20b layer, nf4", GPT_OSS_20B, "2,462; 64.7 GB; 39.2 ms; 9%", 0.45, nf4=True),
    Case("Qwen3-30B-A3B layer, nf4", QWEN3_30B_A3B, "5,144; 14.2 GB; 44.2 ms; 4%", 0.30, 300, nf4=True),
    Case("Qwen3-30B-A3B layer, nf4, GeForce path", QWEN3_30B_A3B, "the same", 0.20, 500, nf4=True, gpu=GEFORCE),
]


class Count(NamedTuple):
    kernels: int
    other_bytes: int
    seconds: float
    useful_share: float


def count(case: Case, folder: Path) -> Count:
    trace = _trace(case, folder, compiles=True)
    # Uncompiled and on grouped_mm, nothing is padded or computed twice.
    operations = sum(kernel.operations for kernel in _trace(replace(case, gpu=H100), folder, compiles=False).kernels)
    kernels: list[Kernel] = trace.kernels
    seconds = sum(map(trace.seconds_of, kernels))
    other_bytes = sum(kernel.nbytes for kernel in kernels if not kernel.operations)
    return Count(len(kernels), other_bytes, seconds, operations / MODEL_OF_H100.operations / seconds)


def _trace(case: Case, folder: Path, *, compiles: bool) -> Trace:
    """Of the second of four layers, which in these models attends to the whole row."""
    shape = save_shape(folder / case.shape["model_type"], **case.shape | {"num_hidden_layers": 4})
    config = make_config(shape, load_in_4bit=case.nf4, compile=compiles)
    model = open_model(config, torch.device("meta"), capabilities=case.gpu)
    backend = CountingBackend()
    if compiles:
        torch.compiler.reset()
        model.compiler = LayerCompiler(model.circuit, model.collate, (), 0.0, backend)
        model.scorer = CompiledScorer(backend, is_checked=False)
    batch = model.collate(BatchShape.of_rows(2, 2048).micro_batch())._replace(wants_statistics=True)
    backend.trace = trace = CompilableTrace(MODEL_OF_H100, batch.spans)
    _run(model, 5 if case.is_head else 2, model.with_layer_arguments(batch), trace, compiles=compiles)
    return trace


def _run(model: CausalLMPipe, index: int, batch: TokenBatch, trace: Trace, *, compiles: bool) -> None:
    layer: Any = model.build_layer(index).train()
    for parameter in layer.parameters():  # All micro-batches but a step's first add to a gradient.
        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None

    def run() -> None:
        inputs = tuple(blank.requires_grad_() for blank in model.empty_activations(index, batch))
        outputs = (getattr(layer, "run_compiled", layer) if compiles else layer)(inputs, batch)
        if outputs is None or (compiles and not model.scorer.is_in_use):
            sys.exit("The compiler failed.")
        outputs[0].backward(torch.empty_like(outputs[0]))

    if compiles:
        run()  # The compiler's own calls are not to be counted.
        trace.lap()
    with trace:
        run()


def main() -> None:
    cases = [case for case in CASES if any(word in case.name for word in sys.argv[1:] or [""])]
    print("A model of an H100, not a measurement. Bytes are those outside matmuls and attention.\n")
    print("| Shape | Kernels | Bytes | Modelled | Useful | Target | The release |\n" + "|---" * 7 + "|")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            found = count(case, Path(scratch))
            is_met = found.useful_share >= (case.target or 0) and found.kernels <= (case.most_kernels or found.kernels)
            target = f"{case.target:.0%}" + f" in {case.most_kernels}" * bool(case.most_kernels) if case.target else ""
            print(
                f"| {case.name} | {found.kernels} | {found.other_bytes / 1e9:.1f} GB | {found.seconds * 1e3:.1f} ms "
                f"| {found.useful_share:.1%} | {target}{', missed' * (not is_met)} | {case.release} |",
                flush=True,
            )
            missed |= not is_met
    sys.exit(missed)


if __name__ == "__main__":
    main()
