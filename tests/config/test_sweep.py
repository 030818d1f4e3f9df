"""What `[sweep]` takes, and the variants that it makes."""

import tomllib

import pytest

from lorapipe.config import load_config
from lorapipe.config.variants import variants_of
from lorapipe.errors import UserError

DPO = "rl = {method = 'dpo'}\n"
GRPO = "rl = {method = 'grpo', rewards = ['module:function']}\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "rows.jsonl").touch()

    def load(text, *overrides):
        path = tmp_path / "config.toml"
        path.write_text(f"model = 'a/b'\noutput_dir = 'runs'\ndatasets = [{{dataset_path = 'rows.jsonl'}}]\n{text}\n")
        return load_config(path, overrides=overrides)

    return load


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("sweep = {lora_rank = [8, 32], optimizer = {lr = [1e-4, 3e-4]}}", ()),
        ("[sweep]\noptimizer.lr = ['1e-4', 0.0003]\nlora_rank = [8, 32]", ()),
        ("[sweep]\n'optimizer.lr' = [1e-4, 3e-4]\nlora_rank = [8, 32]", ()),
        ("[sweep.optimizer]\nlr = [1e-4, 3e-4]", ("sweep.lora_rank=[8,32]",)),
    ],
)
def test_the_variants_are_all_combinations_however_the_lists_are_written(text, overrides, load):
    config, source = load(f"run_name = 'try'\noptimizer = {{beta1 = 0.5}}\n{text}", "seed=3", *overrides)
    variants = variants_of(config)
    assert [(each.name, each.config.lora_rank, each.config.optimizer.lr) for each in variants] == [
        ("lora_rank=8,lr=0.0001", 8, 1e-4),
        ("lora_rank=8,lr=0.0003", 8, 3e-4),
        ("lora_rank=32,lr=0.0001", 32, 1e-4),
        ("lora_rank=32,lr=0.0003", 32, 3e-4),
    ]
    solo_text = source.of_variant(variants[-1]).text
    assert tomllib.loads(solo_text)["run_name"] == "try lora_rank=32,lr=0.0003"
    source.path.write_text(solo_text)
    assert load_config(source.path)[0].model_dump() == variants[-1].config.model_dump()


def test_words_and_an_objectives_coefficient_are_swept(load):
    config, _ = load(f"{DPO}sweep = {{rl = {{dpo_beta = [0.2]}}}}", "sweep.optimizer.type=[AdamW,adamw8bit]")
    found = [(each.name, each.config.objective.dpo_beta) for each in variants_of(config)]
    assert found == [("type=adamw,dpo_beta=0.2", 0.2), ("type=adamw8bit,dpo_beta=0.2", 0.2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((f"[sweep]\n{key} = [1, 2]", f"line 5: sweep.{key} cannot be swept") for key in ("epochs", "seed", "model")),
        ("[sweep]\nmicro_batch_size_per_gpu = [1, 2]", "sweep.micro_batch_size_per_gpu cannot be swept"),
        ("[sweep]\nsampling.temperature = [1, 2]", "sweep.sampling.temperature cannot be swept"),
        ("[sweep]\nlora_rank = [8]\nepochs = 2", "line 6: sweep.epochs cannot be swept. If it is meant for all"),
        ("[sweep]\nlr = [1, 2]", "sweep.lr goes by its whole name. Write optimizer.lr = [1, 2]."),
        ("[sweep]\nlora_rnak = [1, 2]", "sweep.lora_rnak cannot be swept. Did you mean 'lora_rank'?"),
        ("[sweep]\nlearning_rate = [1, 2]", "sweep.learning_rate cannot be swept. Did you mean 'optimizer.lr'?"),
        ("[sweep]\nnothing = [1, 2]", "sweep.nothing cannot be swept"),
        ("[sweep]\nrl.dpo_beta = [1, 2]", "sweep.rl.dpo_beta cannot be swept"),
        (f"{DPO}[sweep]\nrl.orpo_lambda = [1, 2]", "This objective has rl.dpo_beta."),
        (f"{DPO}[sweep]\nrl.method = ['dpo', 'orpo']", "sweep.rl.method cannot be swept"),
        (f"{GRPO}[sweep]\nrl.num_generations = [2, 4]", "sweep.rl.num_generations cannot be swept"),
        (f"{GRPO}[sweep]\nrl.reward_timeout_seconds = [2, 4]", "sweep.rl.reward_timeout_seconds cannot be swept"),
        (
            f"{DPO}[sweep]\nlora_dropout = [0, 0.1]",
            "line 6: sweep.lora_dropout cannot be swept, since it has no effect",
        ),
        ("[sweep]\nlora_rank = []", "line 5: sweep.lora_rank is an empty list"),
        ("[sweep]\nlora_rank = 8", "sweep.lora_rank = 8 must be a list"),
        ("[sweep]\nlora_rank = [8, 0]", "line 5: lora_rank = 0 must be a whole number above 0"),
        ("[sweep]\nlora_rank = [8, true]", "lora_rank = true must be"),
        ("[sweep]\noptimizer.lr = [1e-4, 0.0001]", "sweep.optimizer.lr lists 0.0001 twice"),
        ("[sweep]", "[sweep] must be a table of lists"),
        ("sweep = [1]", "[sweep] must be a table of lists"),
        ("optimizer = 3\n[sweep]\noptimizer.lr = [1, 2]", "optimizer must be a table"),
        (
            f"[sweep]\nlora_rank = {list(range(1, 1001))}\nlora_alpha = [1, 2]",
            "2,000 variants (1000 of lora_rank x 2 of lora_alpha), and the limit is 32",
        ),
        ("full_fine_tune = true\n[sweep]\nwarmup_steps = [1, 2]", "cannot be used with full_fine_tune"),
        ("zero_stage = 2\n[sweep]\nwarmup_steps = [1, 2]", "cannot be used with zero_stage = 2"),
        ("warmup_ratio = 0.1\n[sweep]\nwarmup_steps = [0, 2]", "both set the warm-up"),
    ],
)
def test_a_mistake_is_refused_by_name(text, message, load):
    with pytest.raises(UserError) as error:
        load(text)
    assert message in str(error.value)


def test_what_a_sweep_leaves_without_effect_is_said_once(load, caplog):
    load(f"{DPO}lora_rank = 4\nsweep = {{lora_rank = [8, 16], lora_dropout = [0.1]}}")
    assert caplog.messages == [
        "lora_rank = 4 has no effect, since [sweep] sets that key.",
        "lora_dropout has no effect with [rl], which trains without dropout.",
    ]
