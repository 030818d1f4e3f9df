"""A step's gradients are those of stock Transformers and PEFT, however the step is laid out."""

import pytest
from transformers import BitsAndBytesConfig

from tests.support.oracle import (
    assert_same,
    assert_step_matches,
    gradients_in,
    gradients_of,
    load_model,
    make_rows,
    one_step,
    save_adapter,
    token_losses,
    total_norm,
)

ROWS = make_rows()
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "float32"}
CLIP = 0.05

# Each layout meets both values of every switch, and any two switches meet in all four ways.
CASES = """
    1x1 packed kept       unclipped untied plain
    1x1 padded recomputed clipped   tied   nf4
    2x1 packed recomputed clipped   untied plain
    2x1 padded kept       unclipped tied   nf4
    3x1 packed kept       clipped   tied   plain
    3x1 padded recomputed unclipped untied nf4
    4x1 packed recomputed unclipped tied   nf4
    4x1 padded kept       clipped   untied plain
    2x2 packed kept       clipped   untied nf4
    2x2 padded recomputed unclipped tied   plain
"""


def stock_nf4(model, adapter):
    reference = load_model(model, adapter, quantization_config=BitsAndBytesConfig(**NF4), device_map="cpu")
    for module in reference.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return reference


@pytest.mark.parametrize("case", ["-".join(line.split()) for line in CASES.strip().splitlines()])
def test_gradients_match_the_reference(case, llama, tied_llama, adapter, tmp_path):
    layout, *switches = case.split("-")
    stages, replicas = map(int, layout.split("x"))
    model = tied_llama if "tied" in switches else llama
    run = one_step(
        tmp_path,
        model,
        ROWS,
        ranks=stages * replicas,
        init_adapter=adapter,
        pipeline_stages=stages,
        sample_packing="packed" in switches,
        activation_checkpointing="recomputed" in switches,
        gradient_clipping=CLIP if "clipped" in switches else 0,
        quantization={"bnb": NF4} if "nf4" in switches else None,
    )

    reference = stock_nf4(model, adapter) if "nf4" in switches else load_model(model, adapter)
    loss = token_losses(reference, ROWS).mean()
    expected = gradients_of(reference, loss)
    norm = total_norm(expected)
    assert norm > 5 * CLIP
    if "clipped" in switches:
        expected = {name: gradient * CLIP / (norm + 1e-6) for name, gradient in expected.items()}
    assert_same(gradients_in(run), expected)
    assert run.series("train/loss") == [pytest.approx(loss.item(), rel=1e-5)]
    assert run.series("train/grad_norm") == [pytest.approx(norm, rel=1e-5)]


@pytest.mark.parametrize(
    "keys",
    [
        {"micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 1},
        {"micro_batch_size_per_gpu": 1, "pipeline_stages": 4},
        {"micro_batch_size_per_gpu": 8, "share_prefixes": False, "attn_implementation": "eager"},
        {"batch_size_tokens": 50, "micro_batch_size_per_gpu": None, "group_by_length": True, "pipeline_stages": 2},
        {"pipeline_stages": 2, "ranks": 4, "use_column_major_topology": True},
    ],
    ids=["one micro-batch", "eight", "nothing shared", "token budget", "column-major"],
)
def test_the_cut_into_micro_batches_does_not_matter(keys, llama, adapter, tmp_path):
    run = one_step(tmp_path, llama, ROWS, init_adapter=adapter, **keys)
    assert_step_matches(run, load_model(llama, adapter), ROWS)


def test_a_micro_batch_with_no_trained_token_adds_zero(llama, adapter, tmp_path):
    rows = [*ROWS[:2], {"input_ids": [5, 6, 7], "labels": [-100] * 3}]
    run = one_step(tmp_path, llama, rows, init_adapter=adapter, pipeline_stages=2, micro_batch_size_per_gpu=1)
    assert_step_matches(run, load_model(llama, adapter), ROWS[:2])


def test_stages_with_nothing_to_train(llama, tmp_path):
    """The first holds only the embedding, the second only frozen layers, and the last only the head."""
    adapter = save_adapter(llama, tmp_path / "adapter", target_modules=["q_proj", "down_proj"], layers_to_transform=[2])
    keys = {"pipeline_stages": 4, "stage_layers": [0, 2, 2, 0], "activation_checkpointing": True}
    run = one_step(tmp_path, llama, ROWS, init_adapter=adapter, **keys)
    assert_step_matches(run, load_model(llama, adapter), ROWS)


@pytest.mark.parametrize(("stages", "ranks"), [(1, 1), (3, 3), (2, 4)])
def test_full_fine_tuning_with_tied_weights(stages, ranks, tied_llama, tmp_path):
    run = one_step(tmp_path, tied_llama, ROWS, ranks=ranks, pipeline_stages=stages, full_fine_tune=True)
    assert_step_matches(run, load_model(tied_llama), ROWS)
