"""Runs on a Hub model whose branch is pushed to meanwhile. An offline cache stands for the Hub."""

import json
import math
from functools import partial

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests.support.oracle import make_rows
from tests.support.runs import train, write_rows
from tests.support.tiny import CHATML, byte_tokenizer, save_tiny_model

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def branch(tmp_path):
    """The file that names main's commit. The two commits differ in their weights and in their chat template."""
    repository = tmp_path / "hub/models--owner--tiny"
    for commit in (OLD, NEW):
        save_tiny_model(repository / "snapshots" / commit)
    for shard in (repository / "snapshots" / NEW).glob("*.safetensors"):
        save_file({name: 1.5 * tensor for name, tensor in load_file(shard).items()}, shard, {"format": "pt"})
    byte_tokenizer(CHATML.replace("}}\n", "}}:\n")).save_pretrained(repository / "snapshots" / NEW)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(OLD)
    return repository / "refs/main"


def use_cache(folder):
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(folder), True


@pytest.fixture
def run(tmp_path, branch):
    def run(name, rows, *flags, **keys):
        datasets = [{"dataset_path": write_rows(tmp_path / "rows.jsonl", rows)}]
        config = {"model": "owner/tiny", "datasets": datasets, "cache_dir": tmp_path / "cache", **keys}
        return train(tmp_path / name, config, *flags, prepare=partial(use_cache, tmp_path / "hub"))

    return run


def test_a_resumed_run_keeps_the_commit_that_it_began_with(run, branch):
    chats = [{"prompt": f"Twice {number}?", "completion": f"{2 * number}."} for number in range(8)]
    whole = run("whole", chats, max_steps=4, pipeline_stages=2)
    run("cut", chats, max_steps=2, checkpoint_steps=2, pipeline_stages=2)
    branch.write_text(NEW)
    resumed = run("cut", chats, "--resume_from_checkpoint", max_steps=4, pipeline_stages=2)
    assert "Resuming from" in resumed.output
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), rtol=0, atol=0)
    assert json.loads((resumed.folder / "final/adapter_config.json").read_text())["revision"] == OLD


def test_dpo_does_not_take_another_commits_reference_from_the_cache(run, branch):
    chosen, rejected = make_rows((30, 41))
    pairs = [{**chosen, **{f"rejected_{key}": ids for key, ids in rejected.items()}}]
    for commit in (OLD, NEW):
        branch.write_text(commit)
        assert run(commit, pairs, rl={"method": "dpo"}).series("train/loss") == pytest.approx([math.log(2)])
