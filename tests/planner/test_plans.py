"""What the planner decides, on a model that exists only as its config.json."""

import pytest

from lorapipe.core.token_batch import collate
from lorapipe.errors import UserError
from lorapipe.planner import Device, Hardware
from lorapipe.planner.dry_model import META, DryModel
from lorapipe.planner.hardware import GIB
from lorapipe.planner.workload import BatchShape
from tests.planner.conftest import WIDE
from tests.planner.models import dataset_of, save_shape
from tests.support.families import TEXT_MODELS
from tests.support.in_process import make_config
from tests.support.tiny import SHAPE

TABLE = 256_000 * 8192 * 2
LAYER = 2 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 22528 + 2)
PIPELINE = {"pipeline_stages": 2, "gradient_accumulation_steps": 8, "pipeline_schedule": "1f1b"}


def on_gpus(planner, config, sizes, **keys):
    planner.hardware = Hardware(tuple(Device(size * GIB) for size in sizes))
    return planner.plan(config.with_keys(keys))


def test_the_split_respects_each_gpu_and_counts_a_large_head(planner_for, wide):
    planner, config = planner_for([24, 24], wide, activation_checkpointing=True, **PIPELINE)
    even = planner.plan(config)
    assert even.split[0] > even.split[1]  # The head takes the time of more than two layers.
    for sizes in (24, 16), (16, 24), (13, 24):
        plan = on_gpus(planner, config, sizes)
        assert plan.fits
        assert plan.split[0] * LAYER < sizes[0] * GIB
        assert plan.split[1] * LAYER + TABLE < sizes[1] * GIB
        assert [load.memory.weights for load in plan.loads] == [layers * LAYER for layers in plan.split]
        assert plan.loads[1].memory.head >= TABLE
        assert plan.host_bytes == TABLE  # The frozen embedding.
    assert plan.split[0] < even.split[0]
    assert not on_gpus(planner, config, (13, 24), stage_layers=even.split).fits


def test_a_trained_embedding_takes_room_on_the_first_gpu(planner_for, wide):
    keys = {"modules_to_save": ["embed_tokens"], "lora_weight_dtype": "bfloat16", "activation_checkpointing": True}
    planner, config = planner_for([24, 32], wide, **keys, **PIPELINE)
    plan = planner.plan(config)
    first = plan.loads[0].memory
    assert plan.fits
    assert plan.split[0] < 4
    assert min(first.adapters, first.gradients, first.optimizer / 2) >= TABLE
    assert plan.host_bytes == 0


def test_replicas_are_planned_for_their_smallest_gpu(planner_for, wide):
    planner, config = planner_for([24, 16, 24, 24], wide, **PIPELINE)
    for column_major, sizes in (False, [16, 24]), (True, [24, 16]):
        plan = planner.plan(config.with_keys({"use_column_major_topology": column_major}))
        assert [device.memory / GIB for device in plan.costs.devices] == sizes


def test_auto_recomputes_the_fewest_layers_that_fit(planner_for, wide):
    keys = {"lengths": [2048] * 8, "activation_checkpointing": "auto", "stage_layers": [8, 8]}
    planner, config = planner_for([80, 80], wide, **keys, **PIPELINE)
    assert planner.plan(config).layout.recomputed_layers == (0, 0)

    plan = on_gpus(planner, config, (16, 19.5))
    assert plan.fits
    assert all(0 < count < 8 for count in plan.layout.recomputed_layers)
    for stage, (chunks, load) in enumerate(zip(plan.stage_chunks, plan.loads, strict=True)):
        assert plan.costs.load_with(stage, chunks, (load.recomputed[0] - 1,)).fullness > 1
    assert plan.step_seconds < on_gpus(planner, config, (16, 19.5), activation_checkpointing=True).step_seconds


def test_auto_takes_the_fewest_stages_that_fit(planner_for, wide):
    keys = PIPELINE | {"pipeline_stages": "auto", "activation_checkpointing": True, "lengths": [2048] * 8}
    planner, config = planner_for([80] * 4, wide, **keys)
    layouts = [on_gpus(planner, config, [size] * 4).layout for size in (80, 20, 12)]
    assert [(layout.stages, layout.replicas) for layout in layouts] == [(1, 4), (2, 2), (4, 1)]


def test_auto_takes_dualpipev_where_it_is_faster_and_fits(planner_for, wide, llama):
    keys = {"pipeline_stages": 4, "gradient_accumulation_steps": 8, "lengths": [2048] * 8, "trained_share": 0.1}
    planner, config = planner_for([80] * 4, wide, **keys)
    folded, straight = planner.plan(config), planner.plan(config.with_keys({"pipeline_schedule": "1f1b"}))
    assert (folded.layout.schedule, len(folded.split), sum(folded.split)) == ("dualpipev", 8, 16)
    assert folded.step_seconds < 0.95 * straight.step_seconds
    assert folded.loads[0].memory.head >= TABLE

    assert (
        on_gpus(planner, config, [1.1 * max(load.memory.total for load in folded.loads) / GIB + 1] * 4).layout.schedule
        == "1f1b"
    )
    planner.hardware = Hardware((Device(80 * GIB),) * 4)
    for other in {"gradient_accumulation_steps": 7}, {"stage_layers": (4, 4, 4, 4)}:
        assert planner.plan(config.with_keys(other)).layout.schedule == "1f1b"
    planner, config = planner_for([80] * 2, llama, pipeline_stages=2, gradient_accumulation_steps=4)
    assert planner.plan(config).layout.schedule == "1f1b"


def test_too_many_stages_are_refused(planner_for, llama):
    planner, config = planner_for([24] * 7, llama, pipeline_stages=7)
    with pytest.raises(UserError, match="pipeline_stages = 7 is too many for a model of 4 layers"):
        planner.plan(config)


@pytest.mark.parametrize("keys", [{}, {"micro_batch_size_per_gpu": 3}, {"batch_size_tokens": 32}], ids=str)
def test_the_largest_micro_batch_is_found_among_thousands(keys, planner_for, llama):
    planner, config = planner_for([24], llama, lengths=[8] * 2500 + [300] + [8] * 500, share_prefixes=False, **keys)
    largest = planner.plan(config).costs.workload.largest
    tokens = 300 + 8 * (keys.get("micro_batch_size_per_gpu", 1) - 1)
    assert (largest.tokens, largest.longest) == (tokens, 300)
    assert largest.trained == tokens - keys.get("micro_batch_size_per_gpu", 1)


def test_an_eval_set_of_longer_rows_counts(planner_for, llama, tmp_path):
    evals = [dataset_of(tmp_path / "eval.jsonl", [500])]
    peaks = []
    for keys in {}, {"eval_datasets": evals}:
        planner, config = planner_for([24], llama, lengths=[8] * 4, **keys)
        peaks.append(planner.plan(config).loads[0].memory.total)
    assert peaks[1] > peaks[0] + 500 * 128 * 2


@pytest.mark.parametrize(
    "shape",
    [
        BatchShape(1, 1, 1, 0),
        BatchShape(100, 1, 100, 99),
        BatchShape(500, 7, 200, 33),
        BatchShape(500, 5, 300, 150, 400),
    ],
)
def test_a_made_up_micro_batch_has_the_measures_asked_for(shape):
    batch = collate(shape.micro_batch(), META, share_prefixes=True)
    spans = batch.spans
    assert (batch.input_ids.numel(), len(spans.query_lengths), max(spans.query_lengths)) == (
        shape.tokens,
        shape.sequences,
        shape.longest,
    )
    assert (len(batch.targets), sum(spans.key_lengths)) == (shape.trained, shape.tokens + shape.shared)


def test_a_layers_time_is_that_of_its_matmuls(wide):
    dry = DryModel(make_config(wide, lora_rank=1), Hardware((Device(GIB),)))
    tokens = 8192
    passes = dry.passes(2, BatchShape.of_rows(1, tokens))
    matmuls = (tokens * LAYER + 2 * tokens * tokens * WIDE["hidden_size"]) / dry.speeds.operations
    assert matmuls < passes.forward_seconds < 1.2 * matmuls
    assert passes.forward_seconds < passes.backward_seconds < 1.5 * matmuls


def test_the_last_stage_is_given_time_for_the_statistics_if_every_step_is_logged(planner_for, wide):
    def forward_seconds(logging_steps):
        keys = {"pipeline_stages": 2, "stage_layers": [8, 8], "logging_steps": logging_steps}
        planner, config = planner_for([24, 24], wide, **keys)
        return [forward for ((forward, _),) in planner.plan(config).pass_seconds]

    (first, last), (quiet_first, quiet_last) = forward_seconds(1), forward_seconds(10)
    assert first == quiet_first
    assert last > quiet_last


def test_layers_that_differ_are_measured_apart(tmp_path):
    shape = SHAPE | TEXT_MODELS["qwen3_moe"] | {"num_hidden_layers": 9}
    keys = {"layers_to_transform": "3:8", "quantization": {"bnb": {"llm_int8_skip_modules": ["layers.6"]}}}
    dry = DryModel(make_config(save_shape(tmp_path, "qwen3_moe", **shape), **keys), Hardware((Device(GIB),)))
    # Frozen with experts, frozen and dense, the first to train, the others, one not quantized, and the last.
    assert dry.kinds == (0, 1, 2, 1, 4, 5, 5, 7, 5, 9, 10)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen3_5_text"])
def test_unusual_layers_can_be_planned(family, planner_for, tmp_path):
    model = save_shape(tmp_path / "model", family, **SHAPE | TEXT_MODELS[family])
    planner, config = planner_for([24], model, lengths=[9, 30], micro_batch_size_per_gpu=2)
    memory = planner.plan(config).loads[0].memory
    assert min(memory.weights, memory.adapters, memory.activations) > 0


def test_a_sweep_holds_each_variants_adapter_over_one_model_and_idles_less(planner_for, wide):
    keys = PIPELINE | {"stage_layers": [9, 7], "gradient_accumulation_steps": 2}
    planner, config = planner_for([24, 24], wide, sweep={"lora_rank": [8, 32], "warmup_steps": [0, 5]}, **keys)
    sweep = planner.plan(config)
    small, large = (planner.plan(config.with_keys({"sweep": None, "lora_rank": rank})) for rank in (8, 32))
    for loads in zip(sweep.loads, small.loads, large.loads, strict=True):
        together, *alone = (load.memory for load in loads)
        assert together.weights == alone[0].weights
        assert together.adapters == 2 * sum(each.adapters for each in alone)
        assert together.optimizer == 2 * sum(each.optimizer for each in alone)
    assert sum(sweep.simulation.idle_shares) < 0.6 * sum(large.simulation.idle_shares)


def test_the_plan_says_how_many_variants_fit(write, plan_json, wide):
    def plan_of(count):
        sweep = {"warmup_steps": list(range(count))}
        return plan_json(write(wide, lora_rank=64, activation_checkpointing=True, sweep=sweep, **PIPELINE), "24,24")

    room = plan_of(2)["variants_that_fit"]
    assert 2 < room < 32
    at_limit, beyond = plan_of(room), plan_of(room + 1)
    assert (at_limit["fits"], at_limit["variants"], at_limit["variants_that_fit"]) == (True, room, room)
    assert (beyond["fits"], beyond["variants_that_fit"]) == (False, room)
