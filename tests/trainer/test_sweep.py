"""A sweep's variants against their own solo runs, which other tests hold against stock Transformers and PEFT."""

import json
import os
import signal
import sys
import tomllib
from functools import partial

import pytest
import torch

from benchmarks import faults
from lorapipe.cli import main
from tests.support import rewards
from tests.support.oracle import assert_same, make_rows
from tests.support.replies import PROMPTS
from tests.support.runs import train, write_rows
from tests.support.tiny import save_tiny_model

RESUME = "--resume_from_checkpoint"
CLIPPING = 0.05
ROWS = make_rows((30, 12, 41, 25, 9, 33, 18, 27, 44, 6, 22, 35, 15, 29))
PAIRS = [{"prompt": f"Say {n}: ", "chosen": str(n) * (n + 2), "rejected": "no" * (9 - n)} for n in range(14)]
SWEEPS = {
    "sft": {"lora_rank": [2, 8], "lora_dropout": [0.1], "optimizer": {"lr": [1e-3, 1e-2]}},
    "dpo": {"lora_rank": [2, 8], "rl": {"dpo_beta": [0.1, 0.5]}},
}


def config_for(folder, model, rows=ROWS, **keys):
    folder.mkdir(exist_ok=True)
    return {
        "model": model,
        "datasets": [{"name": "rows", "dataset_path": write_rows(folder / "rows.jsonl", rows), "eval_size": 2}],
        "cache_dir": folder / "cache",
        "micro_batch_size_per_gpu": 2,
        "global_batch_size": 4,
        "lora_alpha": 8,
        "gradient_clipping": CLIPPING,
        "save_every_n_epochs": 0,
        **keys,
    }


def solo_of(variant, folder, ranks=None, **keys):
    """From the config that the variant's folder holds."""
    config = tomllib.loads((variant.folder / "config.toml").read_text())
    return train(folder, config | {"output_dir": folder / "runs"} | keys, ranks=ranks)


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, variant in actual.items():
        torch.testing.assert_close(variant.tensors(), expected[name].tensors(), rtol=0, atol=0)
        assert variant.series("train/loss") == expected[name].series("train/loss")


def cases():
    quick = {("sft", False, 3, 3), ("dpo", True, 1, 1)}
    for kind in SWEEPS:
        for nf4 in False, True:
            for stages, ranks in (1, 1), (3, 3), (2, 4):
                marks = [pytest.mark.slow] * ((kind, nf4, stages, ranks) not in quick)
                yield pytest.param(kind, nf4, stages, ranks, marks=marks)


@pytest.mark.parametrize(("kind", "nf4", "stages", "ranks"), list(cases()))
def test_each_variant_equals_its_solo_run(kind, nf4, stages, ranks, llama, tmp_path):
    keys = {"pipeline_stages": stages, "load_in_4bit": nf4, "lr_scheduler": "cosine", "optimizer": {"lr": 3e-3}}
    keys |= {"rows": PAIRS, "rl": {"method": "dpo"}} if kind == "dpo" else {}
    config = config_for(tmp_path, llama, **keys)
    sweep = train(tmp_path, config | {"sweep": SWEEPS[kind]}, ranks=ranks)
    assert sweep.output.count("Loading ") == 1
    assert sweep.output.count("Scoring the pairs") == (kind == "dpo")

    seconds = [{"lora_dropout": 0.1, "optimizer": {"lr": lr}} for lr in (1e-3, 1e-2)]
    if kind == "dpo":
        seconds = [{"rl": {"method": "dpo", "dpo_beta": beta}} for beta in (0.1, 0.5)]
    settings = [{"lora_rank": rank, **second} for rank in (2, 8) for second in seconds]
    for (name, variant), own in zip(sweep.variants.items(), settings, strict=True):
        solo = train(tmp_path / name, config | own | {"cache_dir": tmp_path / "solo_cache"}, ranks=ranks)
        assert min(solo.series("train/grad_norm")) > CLIPPING
        assert_same(variant.tensors(), solo.tensors())
        for tag in "train/loss", "train/grad_norm", "train/lr", "train/total_tokens", "eval/rows/loss":
            assert variant.series(tag) == pytest.approx(solo.series(tag), rel=1e-5)


OTHER_SWEEPS = {
    "dualpipev": {
        "pipeline_stages": 2,
        "pipeline_schedule": "dualpipev",
        "activation_checkpointing": True,
        "modules_to_save": ["lm_head"],
        "sweep": {"lora_alpha": [4, 16], "optimizer": {"type": ["AdamW"]}},
    },
    "zero1": {"ranks": 2, "zero_stage": 1, "use_dora": True, "sweep": {"gradient_clipping": [0, 0.01]}},
    "float16": {"model_weight_dtype": "float16", "sweep": {"lr_scheduler": ["constant", "linear"]}},
    "offloaded": {"load_in_4bit": True, "offload_mlp_to_cpu": True, "sweep": {"scale_weight_norms": [1e-3, 1]}},
    "experts": {"pipeline_stages": 2, "sweep": {"expert_lora_rank": [0, 2], "load_balancing_loss_coef": [0, 0.1]}},
    "compiled": {"compile": True, "lora_dropout": 0.1, "sweep": {"lora_rank": [2, 8]}},
    "grpo": {
        "rows": [{"input_ids": prompt} for prompt in PROMPTS * 2],
        "pipeline_stages": 2,
        "rl": {"method": "grpo", "rewards": [f"{rewards.__file__}:evens"], "num_generations": 3},
        "sampling": {"max_new_tokens": 6},
        "optimizer": {"lr": 1e-2},
        "sweep": {"rl": {"grpo_beta": [0, 0.5]}},
    },
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "dualpipev")) for name in OTHER_SWEEPS],
)
def test_the_config_in_a_variants_folder_trains_it_alone(name, llama, tmp_path):
    keys = dict(OTHER_SWEEPS[name])
    ranks, model = keys.pop("ranks", None), save_tiny_model(tmp_path / "moe", "mixtral") if name == "experts" else llama
    variants = train(tmp_path, config_for(tmp_path, model, **keys), ranks=ranks).variants
    assert (
        len({(*own.series("train/loss"), *own.series("eval/rows/loss")) for own in variants.values()})
        == len(variants)
        > 1
    )
    for own, variant in variants.items():
        assert_same(variant.tensors(), solo_of(variant, tmp_path / own, ranks).tensors())


@pytest.fixture(scope="module")
def sane(llama, tmp_path_factory):
    """The config of a sweep over two rates, and its variants."""
    folder = tmp_path_factory.mktemp("sweep")
    keys = {"pipeline_stages": 2, "epochs": 3, "eval_steps": 2, "lora_dropout": 0.1, "lora_rank": 4}
    config = config_for(folder, llama, sweep={"optimizer": {"lr": [1e-3, 1e-2]}}, **keys)
    return config, train(folder, config).variants


def with_rates(config, *rates):
    return config | {"sweep": {"optimizer": {"lr": rates}}}


def test_a_ruinous_rate_drops_out_for_good_and_leaves_the_others_as_they_were(sane, tmp_path):
    config = with_rates(sane[0], 1e-3, 1e30, 1e-2)
    run = train(tmp_path, config)
    variants = run.variants
    ruined = variants.pop("lr=1e+30")
    assert_identical(variants, sane[1])
    assert "lr=1e+30 has diverged, and drops out" in run.output
    assert len(ruined.metrics) < 9
    assert not (ruined.folder / "final").exists()

    again = train(tmp_path, config, RESUME)
    assert "lr=1e+30 has diverged, and stays out" in again.output
    assert "] step " not in again.output
    assert "diverged" in again.output.rpartition("Training to step")[2]


def test_a_sweep_fails_only_if_all_diverge(sane, tmp_path):
    run = train(tmp_path, with_rates(sane[0], 1e30, 1e31), check=False)
    assert run.statuses == [1, 1]
    assert "All variants of the sweep have diverged" in run.output


def die_between_checkpoints():
    """After the first variant has saved step 6, and before the second has."""
    from lorapipe.saver import Saver

    after_step = Saver.after_step

    def dying(saver, step, *args, **kwargs):
        if step.number == 6 and saver.variant.name == "lr=0.01":
            os.kill(os.getpid(), signal.SIGKILL)
        after_step(saver, step, *args, **kwargs)

    Saver.after_step = dying


def test_a_sweep_that_is_killed_between_two_variants_checkpoints_resumes_to_the_same_adapters(sane, tmp_path):
    killed = train(tmp_path, sane[0], prepare=die_between_checkpoints, check=False)
    saved = [sorted(path.name for path in own.folder.glob("global_step*")) for own in killed.variants.values()]
    assert saved == [["global_step3", "global_step6"], ["global_step3"]]
    assert_identical(train(tmp_path, sane[0], RESUME).variants, sane[1])


def test_kills_at_random_moments_change_no_bit(tmp_path):
    config = faults.make_config(tmp_path, epochs=3) | {"sweep": {"lora_rank": [8, 32]}}
    expected = train(tmp_path / "whole", config).variants
    for moment in faults.draw_moments(4, seed=1, steps=12, stretch=2):
        faults.kill_at(moment, tmp_path / "killed", config)
    for name, variant in train(tmp_path / "killed", config, RESUME).variants.items():
        assert list(faults.differences(variant, expected.pop(name))) == []
    assert not expected


def ask_to_quit():
    from lorapipe.saver import Saver

    after_step = Saver.after_step

    def asking(saver, step, *args, **kwargs):
        after_step(saver, step, *args, **kwargs)
        if step.number == 3 and saver.variant.name == "lr=0.03" and saver.ranks.is_main:
            (saver.folder / "save_quit").touch()

    Saver.after_step = asking


def test_save_quit_in_one_folder_stops_all_and_a_value_may_be_added_on_resume(sane, tmp_path):
    stopped = train(tmp_path, with_rates(sane[0], 1e-2, 3e-2), prepare=ask_to_quit)
    assert all((own.folder / "global_step4").is_dir() and len(own.metrics) == 4 for own in stopped.variants.values())
    assert "winner" not in stopped.output
    folder = stopped.output.rpartition(f"{RESUME} ")[2].strip()

    refused = train(tmp_path, sane[0], RESUME, stopped.variants["lr=0.01"].folder / "global_step4", check=False)
    assert refused.statuses[0] == 2
    assert "A sweep resumes as a whole" in refused.output
    variants = train(tmp_path, with_rates(sane[0], 1e-3, 1e-2, 3e-2), RESUME, folder).variants
    assert variants.pop("lr=0.03").series("step") == list(range(1, 10))
    assert_identical(variants, sane[1])


def test_a_variant_resumes_alone_and_merges(sane, tmp_path):
    variant = sane[1]["lr=0.01"]
    longer = solo_of(variant, tmp_path / "longer", epochs=4)
    resumed = solo_of(variant, tmp_path / "resumed", epochs=4, resume_from_checkpoint=variant.folder)
    torch.testing.assert_close(resumed.tensors(), longer.tensors(), rtol=0, atol=0)
    assert main(["merge", str(variant.folder / "final"), str(tmp_path / "merged")]) == 0
    assert list(variant.folder.glob("events.out.tfevents.*"))


def record_uploads(log):
    from lorapipe.saver import hub

    hub.upload = lambda folder, _: log.write_text(str(folder))
    hub.warn_if_logged_out = lambda _: None


def test_an_early_stop_drops_out_and_only_the_winner_is_handed_over(sane, tmp_path):
    log, upload = tmp_path / "commands.txt", tmp_path / "upload.txt"
    command = [sys.executable, "-c", f"import sys; print(sys.argv[1], file=open({str(log)!r}, 'a'))", "{dir}"]
    keys = {"early_stopping_patience": 2, "after_export": command, "hub": {"repo_id": "owner/name"}}
    # With no rate the eval loss never moves. The rows are all alike, so with one it falls.
    rows = write_rows(tmp_path / "alike.jsonl", [{"input_ids": list(range(n, n + 20))} for n in range(14)])
    config = with_rates(sane[0], 0, 1e-3) | keys | {"datasets": [sane[0]["datasets"][0] | {"dataset_path": rows}]}
    run = train(tmp_path, config, prepare=partial(record_uploads, upload))
    still, winner = run.variants.values()
    assert (len(still.metrics), len(winner.metrics)) == (6, 9)
    assert json.loads((still.folder / "resolved_config.json").read_text())["ending"] == "stopped early"
    assert (still.folder / "final").is_dir()
    assert "The winner is lr=0.001." in run.output
    assert upload.read_text() == str(winner.folder / "final")
    assert sorted(log.read_text().split()) == [str(winner.folder / name) for name in ("best_loss", "final")]
    assert "stopped early" in run.output.partition("best first")[2]
    assert "running" not in run.output.partition("best first")[2]

    train(tmp_path, config, RESUME, prepare=partial(record_uploads, upload))
    assert len(log.read_text().split()) == 2
    assert len(still.metrics) == 6
