"""What a job needs of any machine, and what this machine can do."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from benchmarks.speed.job import RANK, Job
from lorapipe.core.token_batch import collate


@dataclass(frozen=True)
class Work:
    operations: int
    computed_tokens: int
    padding_tokens: int


def needed_work(job: Job) -> Work:
    """The matmuls that LoRA on a Llama or a Qwen3-MoE cannot do without, at two operations a multiply-add.

    Nothing counts that we skip or repeat: a shared prefix is counted once, and no recomputation at all.
    """
    shape = AutoConfig.from_pretrained(job.model)
    width, layers = shape.hidden_size, shape.num_hidden_layers
    query_width, key_width = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
    inputs = [(width, query_width), (width, key_width), (width, key_width)]
    projections, mlp = sum(_both_ways(*matrix) for matrix in [*inputs, (query_width, width)]), _mlp_operations(shape)

    operations = tokens = padding = 0
    for micro_batch in (micro_batch for step in job.timed_steps for micro_batch in step.micro_batches):
        batch = collate(micro_batch, torch.device("cpu"), share_prefixes=True)
        size = batch.input_ids.numel()
        spans = zip(batch.spans.query_lengths.tolist(), batch.spans.key_lengths.tolist(), strict=True)
        pairs = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in spans)
        operations += layers * (size * (projections + mlp) + 12 * query_width * pairs)
        operations -= 2 * size * sum(rows * columns for rows, columns in inputs)  # The embedding needs no gradient.
        operations -= (size - len(batch.distinct_predictors)) * mlp
        operations += 4 * len(batch.targets) * width * shape.vocab_size
        tokens, padding = tokens + size, padding + int((batch.multiplicity == 0).sum())
    return Work(operations, tokens, padding)


def _mlp_operations(shape: Any) -> int:
    """Of one token in one layer."""
    width = shape.hidden_size
    if shape.model_type != "qwen3_moe":
        return 3 * _both_ways(width, shape.intermediate_size)
    # An expert's gate and up matrices share one adapter of twice the rank, and the router has none.
    inner = shape.moe_intermediate_size
    expert = _both_ways(width, 2 * inner, 2 * RANK) + _both_ways(inner, width)
    return shape.num_experts_per_tok * expert + _both_ways(width, shape.num_experts, rank=0)


def _both_ways(rows: int, columns: int, rank: int = RANK) -> int:
    """One token through a frozen matrix and its adapter, forward and backward."""
    return 4 * rows * columns + 6 * rank * (rows + columns)


def matmul_rate(dtype: str) -> float:
    """Operations a second in a large square matmul, at best, on the GPU or on one core."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    torch.set_num_threads(1)
    left, right, out = torch.randn(3, size, size, device=device, dtype=getattr(torch, dtype))
    seconds = []
    for _ in range(12):
        started = time.perf_counter()
        torch.mm(left, right, out=out)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
