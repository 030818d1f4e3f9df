"""Resuming and exporting through the command line, the real engine and a real model."""

import json
import os
import resource
import shutil
import signal
from functools import partial

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.faults import RESUME, Moment, differences, kill_at, make_config
from tests.support.runs import train, write_rows
from tests.support.tiny import CHATML, save_tiny_model


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Two epochs of four steps, on two stages."""
    return make_config(tmp_path_factory.mktemp("inputs"), epochs=2)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, config):
    return train(tmp_path_factory.mktemp("uninterrupted"), config)


def before_saving(step_number, action):
    """Call `action(saver)` on every rank when that step has been trained."""
    from lorapipe.saver import Saver

    after_step = Saver.after_step

    def meddling(saver, step, scalars, **options):
        if step.number == step_number:
            action(saver)
        return after_step(saver, step, scalars, **options)

    Saver.after_step = meddling


def terminate_last_rank(saver):
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        os.kill(os.getpid(), signal.SIGTERM)


def ask_to_quit(saver):
    if os.environ["RANK"] == "0":
        (saver.folder / "save_quit").touch()


def fill_disk(saver):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def train_until(step, folder, config, how=terminate_last_rank, **options):
    run = train(folder, config, RESUME, prepare=partial(before_saving, step, how), **options)
    assert run.metrics[-1]["step"] == step
    assert not (run.folder / "final").exists()
    return run


def test_kills_in_mid_epoch_at_its_end_and_inside_saves_change_no_bit(tmp_path, config, uninterrupted):
    for moment in (
        Moment("save", 3, delay=1, rank=1, takes_all=False),
        Moment("save", 5, delay=3),
        Moment("finish", delay=4),
    ):
        kill_at(moment, tmp_path, config)
    assert list(differences(train(tmp_path, config, RESUME), uninterrupted)) == []
    assert (uninterrupted.folder / "best_loss").exists()


@pytest.mark.parametrize(
    ("optimizer", "part", "dtype"),
    [("adamw_kahan", "kahan_comp", torch.bfloat16), ("adamw8bit", "state1", torch.uint8)],
)
def test_kahan_and_8_bit_state_resume_bit_for_bit(tmp_path, optimizer, part, dtype):
    config = make_config(tmp_path, 2, optimizer) | {"pipeline_stages": 1, "max_steps": 4}
    expected = train(tmp_path / "uninterrupted", config)
    state = expected.tensors("global_step4")
    assert any(name.endswith(part) and tensor.dtype == dtype and tensor.any() for name, tensor in state.items())
    train_until(2, tmp_path, config)
    assert list(differences(train(tmp_path, config, RESUME), expected)) == []


def test_a_full_disk_and_a_cut_off_file_cost_only_the_steps_since(tmp_path, config, uninterrupted):
    run = train(tmp_path, config | {"keep_states": 2}, prepare=partial(before_saving, 7, fill_disk), check=False)
    assert run.statuses == [1, 1]
    assert "Cannot write" in run.output
    assert "Traceback" not in run.output

    shard = max(run.folder.glob("global_step6/*.safetensors"))
    os.truncate(shard, shard.stat().st_size // 2)
    run = train(tmp_path, config, RESUME)
    assert f"global_step6 is damaged: {shard.name}" in run.output
    assert list(differences(run, uninterrupted)) == ["global_step6.damaged is left over"]


def assert_same_run(run, expected):
    """Each tensor of the weights and the optimizer's state within 1e-5 of its norm, and each step's metrics too."""
    state, expected_state = run.tensors("global_step8"), expected.tensors("global_step8")
    assert state.keys() == expected_state.keys()
    for name, tensor in expected_state.items():
        assert (state[name] - tensor).norm() <= 1e-5 * tensor.norm(), name
    for tag in ("step", "train/loss", "train/grad_norm", "train/lr", "train/total_tokens", "eval/rows/loss"):
        assert run.series(tag) == pytest.approx(expected.series(tag), rel=1e-5), tag


@pytest.mark.slow
def test_four_stages_resume_as_two_and_then_as_three(tmp_path, config, uninterrupted):
    train_until(2, tmp_path, config | {"pipeline_stages": 4})
    train_until(5, tmp_path, config | {"stage_layers": [1, 3]}, ask_to_quit)
    assert_same_run(train(tmp_path, config | {"pipeline_stages": 3}, RESUME), uninterrupted)


def test_two_stages_by_two_replicas_resume_as_one_process(tmp_path, config, uninterrupted):
    train_until(3, tmp_path, config, ranks=4)
    assert_same_run(train(tmp_path, config | {"pipeline_stages": 1}, RESUME), uninterrupted)


def test_a_tied_weight_that_trains_in_one_process_resumes_on_two_stages(tmp_path, config, tied_llama):
    full = {key: value for key, value in config.items() if not key.startswith("lora_")}
    full |= {"model": tied_llama, "full_fine_tune": True, "target_modules": ["embed_tokens", "layers.2.mlp"]}
    expected = train(tmp_path / "uninterrupted", full | {"pipeline_stages": 1})
    train_until(6, tmp_path, full | {"pipeline_stages": 1})
    assert_same_run(train(tmp_path, full, RESUME), expected)


def test_state_that_zero_shards_is_saved_and_loaded_whole(tmp_path, config, uninterrupted):
    train_until(2, tmp_path, config | {"pipeline_stages": 1, "zero_stage": 2}, ranks=2)
    train_until(3, tmp_path, config | {"pipeline_stages": 1, "zero_stage": 3}, ranks=2)
    last = train(tmp_path, config | {"pipeline_stages": 1, "zero_stage": 1}, RESUME, ranks=2)
    assert_same_run(last, uninterrupted)


class TestEditedConfig:
    @pytest.fixture
    def resume(self, tmp_path, config, uninterrupted):
        """Extend a copy of the finished run by one step."""
        shutil.copytree(uninterrupted.output_dir, tmp_path / "runs")
        extended = config | {"pipeline_stages": 1, "epochs": 3, "max_steps": 9, "lr_scheduler": "constant"}
        return lambda **keys: train(tmp_path, extended | keys, RESUME, check=False)

    def test_a_new_rate_is_applied_and_reported(self, resume, uninterrupted):
        run = resume(optimizer={"lr": 0.0})
        assert "optimizer.lr: 0.002 -> 0.0" in run.output
        assert run.series("train/lr")[8:] == [0]
        torch.testing.assert_close(run.tensors(), uninterrupted.tensors(), rtol=0, atol=0)

    def test_a_fresh_optimizer_takes_a_first_step_at_the_forced_rate(self, resume, uninterrupted):
        optimizer = {"type": "adamw_kahan", "eps": 1e-12, "weight_decay": 0}
        after = resume(optimizer=optimizer, load_optimizer_states=False, force_constant_lr=0.01).tensors()
        # Adam's first step, and only that, moves each weight by the rate.
        moves = torch.cat([(after[name] - before).abs().flatten() for name, before in uninterrupted.tensors().items()])
        assert torch.quantile(moves, torch.tensor([0.01, 1.0])).tolist() == pytest.approx([0.01, 0.01], rel=1e-4)

    def test_other_data_and_another_rank_are_refused(self, resume, config, tmp_path):
        (entry,) = config["datasets"]
        (tmp_path / "rows.jsonl").write_text(entry["dataset_path"].read_text().replace("33", "34"))
        run = resume(lora_rank=8, datasets=[entry | {"dataset_path": tmp_path / "rows.jsonl"}])
        assert run.statuses == [2]
        for part in ("lora_rank: 32 -> 8", "the training data differs", "init_adapter"):
            assert run.output.count(part) == 1


def test_a_finished_run_takes_no_extra_step(tmp_path, config, uninterrupted):
    shutil.copytree(uninterrupted.output_dir, tmp_path / "runs")
    assert list(differences(train(tmp_path, config | {"pipeline_stages": 1}, RESUME), uninterrupted)) == []


class TestNonFinite:
    @pytest.fixture
    def train_on(self, tmp_path):
        """A row that holds token 9 has a loss of NaN."""
        model = save_tiny_model(tmp_path / "model")
        for file in model.glob("*.safetensors"):
            if "model.embed_tokens.weight" in (tensors := load_file(file)):
                tensors["model.embed_tokens.weight"][9] = torch.nan
                save_file(tensors, file)

        def train_on(rows, *flags):
            data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids} for ids in rows])
            config = {"model": model, "datasets": [{"name": "rows", "dataset_path": data}], "pipeline_stages": 2}
            return train(tmp_path, config | {"checkpoint_steps": 1}, *flags, check=False)

        return train_on

    def test_a_bad_step_is_skipped_and_its_rows_are_named(self, train_on):
        run = train_on([[1, 2, 3, 4, 5], [3, 9, 4], [5, 6, 7], [2, 4, 6]])
        assert run.statuses == [0, 0]
        assert "rows row 2" in run.output
        (skipped,) = (line["step"] for line in run.metrics if "train/loss" not in line)
        before, after = run.tensors(f"global_step{skipped - 1}"), run.tensors(f"global_step{skipped}")
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert all(tensor.isfinite().all() for tensor in run.tensors().values())

    def test_a_few_in_a_row_stop_the_run(self, train_on):
        for flags in (), (RESUME,):  # The second start is from step 2, and counts on from there.
            run = train_on([[1, 9, token] for token in range(10, 20)], *flags)
            assert run.statuses == [1, 1]
            assert "Stopped at step 3: 3 steps in a row" in run.output
            assert not (run.folder / "final").exists()


def test_an_update_that_blows_the_model_up_fails_the_run_and_prunes_nothing(tmp_path, config):
    keys = {"max_steps": 3, "optimizer": {"lr": 1e30}, "warmup_steps": 0, "eval_steps": None, "save_steps": None}
    run = train(tmp_path, config | keys, check=False)
    assert run.statuses == [1, 1]
    assert not (run.folder / "final").exists()
    assert "in steps 2 to 3" in run.output
    assert f"--resume_from_checkpoint {run.folder}/global_step1" in run.output
    assert "If the update of step 1 did the harm, start a new run." in run.output
    assert (run.folder / "global_step1").exists()


@pytest.mark.parametrize("is_full", [False, True])
def test_stock_libraries_load_an_export_with_its_template_and_stop_token(tmp_path, config, is_full):
    template = CHATML.replace("<|im_end|>", "<s>")
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    entry = {"name": "chat", "dataset_path": write_rows(tmp_path / "chat.jsonl", [{"messages": chat}] * 2)}
    keys = {"datasets": [entry], "chat_template": template, "save_dtype": "bfloat16", "full_fine_tune": is_full}
    run = train(tmp_path, {"model": config["model"], "pipeline_stages": 2, "rope_theta": 500.0, **keys})
    final = run.folder / "final"

    assert AutoTokenizer.from_pretrained(final).chat_template == template
    assert json.loads((final / "generation_config.json").read_text())["eos_token_id"] == [258, 256]
    assert json.loads((final / "config.json").read_text())["rope_parameters"]["rope_theta"] == 500
    card = (final / "README.md").read_text()
    assert f"| `train/loss` | {run.series('train/loss')[-1]:.6g} |" in card
    assert ("PEFT\ndoes not read" in card) != is_full
    assert str(tmp_path.parent) not in card
    model = (AutoModelForCausalLM if is_full else AutoPeftModelForCausalLM).from_pretrained(final)
    loaded = {name.replace(".default", "").split("model.")[-1]: tensor for name, tensor in model.state_dict().items()}
    trained = {name: tensor for name, tensor in run.tensors("global_step2").items() if name.endswith("/weight")}
    for name, tensor in trained.items():
        key = name.removesuffix("/weight").replace(".default", "").split("model.")[-1]
        assert torch.equal(loaded[key].float(), tensor.bfloat16().float()), name
    assert len(trained) == len(run.tensors()) > 0
    if is_full:
        assert (model.dtype, model.generation_config.eos_token_id) == (torch.bfloat16, [258, 256])
        assert len(list(final.glob("*.safetensors"))) >= 2
