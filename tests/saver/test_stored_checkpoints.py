"""A checkpoint of each format version is kept in `stored/`, and must resume for ever. Never rewrite one.

After raising FORMAT_VERSION, add the new one with `python -m tests.saver.test_stored_checkpoints`.
"""

import shutil
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from lorapipe.saver.checkpoints import FORMAT_VERSION
from tests.support.runs import train, write_rows
from tests.support.tiny import byte_tokenizer, save_tiny_model

STORED = Path(__file__).parent / "stored"
SHAPE = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4}


def make_config(folder, stored):
    """Without dropout, so that nothing after the checkpoint depends on torch's random numbers."""
    byte_tokenizer().save_pretrained(shutil.copytree(stored / "base", folder / "base"))
    rows = [{"input_ids": [(7 * row + token * token) % 50 for token in range(4 + row)]} for row in range(8)]
    return {
        "model": folder / "base",
        "datasets": [{"dataset_path": write_rows(folder / "rows.jsonl", rows)}],
        "micro_batch_size_per_gpu": 2,
        "epochs": 2,
        "lora_rank": 2,
        "target_modules": ["v_proj"],
        "optimizer": {"lr": 0.01},
        "lr_scheduler": "cosine",
        "checkpoint_steps": 3,
    }


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_resumes_to_the_weights_that_its_own_version_reached(tmp_path, version):
    stored = STORED / f"version{version}"
    run = train(tmp_path, make_config(tmp_path, stored), "--resume_from_checkpoint", stored / "global_step3")
    assert run.series("step") == [4, 5, 6, 7, 8]
    final, expected = run.tensors(), load_file(stored / "final.safetensors")
    assert final.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (final[name] - tensor).norm() <= 1e-5 * tensor.norm(), name


def store_current_version(folder):
    stored = STORED / f"version{FORMAT_VERSION}"
    (stored / "base").mkdir(parents=True)
    base = save_tiny_model(folder / "random", num_hidden_layers=2, tie_word_embeddings=True, **SHAPE)
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(base / name, stored / "base" / name)
    run = train(folder, make_config(folder, stored) | {"pipeline_stages": 2, "stage_layers": [1, 1]})
    shutil.copytree(run.folder / "global_step3", stored / "global_step3")
    shutil.copyfile(run.folder / "final/adapter_model.safetensors", stored / "final.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store_current_version(Path(scratch))
