"""What `lorapipe merge` refuses, and that a refusal or a failure leaves nothing behind."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from transformers import AutoTokenizer

from lorapipe.errors import LorapipeError, UserError
from lorapipe.merge import merging
from tests.merge.support import assert_same_logits, merge, rewrite
from tests.support.oracle import PREFIX, load_model
from tests.support.tiny import CHATML, save_tiny_model

QUERY = f"{PREFIX}model.layers.0.self_attn.q_proj"


@pytest.fixture
def own(adapter, tmp_path):
    """A copy of the adapter, to spoil."""
    return shutil.copytree(adapter, tmp_path / "adapter")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models" / "merged"


def assert_fails(message, adapter, out, *flags, status=2):
    before = sorted(out.parent.rglob("*"))
    with pytest.raises(LorapipeError, match=message) as error:
        merge(adapter, out, *flags)
    assert error.value.exit_status == status
    assert sorted(out.parent.rglob("*")) == before


def edit_config(adapter, **keys):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {f"{PREFIX}score.weight": torch.ones(2)}, "no place for score.weight"),
        (lambda t: {k.replace("layers.3", "layers.9"): v for k, v in t.items()}, "no place for model.layers.9"),
        (lambda t: t | {f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "no place for .*lora_magnitude_vector"),
        (lambda t: {k: v for k, v in t.items() if k != f"{QUERY}.lora_B.weight"}, r"q_proj.lora_B.weight is missing"),
        (lambda t: t | {f"{QUERY}.lora_A.weight": torch.ones(4, 32)}, r"is \[4, 32\], where the model needs \[4, 64\]"),
        (lambda t: t | {f"{PREFIX}lm_head.weight": torch.ones(300, 64)}, "lacks their rows of model.embed_tokens"),
    ],
    ids=["stray", "another layer", "DoRA's, without use_dora", "missing", "shape", "half a vocabulary"],
)
def test_every_tensor_is_used_or_the_merge_fails(change, message, own, out):
    rewrite(own, change)
    assert_fails(message, own, out)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base_model_name_or_path": None}, "Name that with --base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "If it has moved, name it with --base"),
        ({"task_type": "SEQ_CLS"}, "not for a causal language model"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"target_modules": ["c_attn"]}, "c_attn"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_merged(keys, message, own, out):
    edit_config(own, **keys)
    assert_fails(message, own, out)


def test_cut_off_files_are_named(own, llama, out, tmp_path):
    shard = max(shutil.copytree(llama, tmp_path / "base").glob("*.safetensors"))
    os.truncate(shard, 1000)
    assert_fails(f"{shard.name} is cut off", own, out, "--base", tmp_path / "base")
    os.truncate(own / "adapter_model.safetensors", 1000)
    assert_fails("adapter_model.safetensors is missing, cut off", own, out)


def test_a_pickle_is_never_read(own, out):
    (own / "adapter_model.safetensors").rename(own / "adapter_model.bin")
    assert_fails("pickle", own, out)


def test_another_base_model_is_refused(adapter, out, tmp_path):
    other = save_tiny_model(tmp_path / "other", num_hidden_layers=5)
    assert_fails("layers.4.* is missing.* another model", adapter, out, "--base", other)


def test_dequantizing_needs_to_know_the_quantization(adapter, out):
    assert_fails("says how its base was quantized", adapter, out, "--dequantized")


def test_a_folder_that_is_no_adapter_gets_a_hint(own, llama, out, tmp_path):
    assert_fails(f"These are: {own}", tmp_path, out)
    assert_fails("needs no merging", llama, out)
    (tmp_path / "progress.json").touch()
    assert_fails("is a checkpoint, which serves only to resume", tmp_path, out)


@pytest.mark.parametrize("size", ["2", "0GB", "-1GB", "large", ""])
def test_a_shard_size_needs_a_number_and_a_unit(size, adapter, out):
    with pytest.raises(UserError, match="--max_shard_size"):
        merge(adapter, out, f"--max_shard_size={size}")


def test_nothing_is_overwritten(adapter, out):
    out.mkdir()
    (out / "notes.txt").touch()
    assert_fails("not an empty folder", adapter, out)
    assert_fails("not an empty folder", adapter, out / "notes.txt")


def test_two_merges_cannot_write_one_folder(adapter, out):
    with FileLock(out.with_name(".merged.lock")):
        assert_fails("Another merge", adapter, out)


def test_a_full_disk_is_foreseen(adapter, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert_fails("the disk has 1.0 kB free", adapter, out, status=1)


def test_a_weight_that_is_not_finite_is_named_and_the_shards_before_it_are_removed(own, out):
    name = f"{PREFIX}model.layers.3.mlp.up_proj.lora_B.weight"
    rewrite(own, lambda tensors: tensors | {name: tensors[name] * torch.nan})
    assert_fails("layers.3.mlp.up_proj.weight holds NaN", own, out, "--max_shard_size", "100KB", status=1)


def test_a_moved_base_an_empty_folder_and_what_a_killed_merge_left(own, llama, adapter, out):
    edit_config(own, base_model_name_or_path="/no/such/folder")
    out.mkdir()
    out.with_name(".merged.partial").mkdir()
    out.with_name(".merged.partial").joinpath("rank0-7").touch()
    assert merge(own, out, "--base", llama) == 0
    assert list(out.parent.iterdir()) == [out]
    assert not (out / "rank0-7").exists()
    assert_same_logits(load_model(out), load_model(llama, adapter))
    assert AutoTokenizer.from_pretrained(out).chat_template == CHATML


def test_each_shard_is_written_before_the_weights_of_the_next_are_read(adapter, out, monkeypatch):
    read, sizes = merging.Base.read, []

    def counting(base, name):
        sizes.append((tensor := read(base, name)).nbytes)
        written = sum(path.stat().st_size for path in out.with_name(".merged.partial").iterdir())
        assert sum(sizes) - written <= 100_000 + 2 * max(sizes[-2:])
        return tensor

    monkeypatch.setattr(merging.Base, "read", counting)
    merge(adapter, out, "--max_shard_size", "100KB")
    assert sum(sizes) > 700_000
