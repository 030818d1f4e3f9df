"""Writes `stored/VERSION/` with the lorapipe that Python finds, which must be a release. It overwrites nothing.

    PYTHONPATH=UNPACKED_RELEASE python -P tests/promises/store_runs.py

The docstring of `test_run_folder.py` says what is stored.
"""

import hashlib
import json
import logging
import os
import shutil
import signal
import tempfile
from contextlib import chdir
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import lorapipe
from tests.support.runs import train, write_rows
from tests.support.tiny import save_tiny_model

NEUTRAL = "/project"
VOCAB_SIZE = 24
SHAPE = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4}

# Without dropout, so that nothing after a checkpoint depends on torch's random numbers.
COMMON = {"model": "base", "lora_rank": 2, "target_modules": ["v_proj"], "optimizer": {"lr": 0.02}}
PAIRS = COMMON | {"datasets": [{"dataset_path": "pairs.jsonl"}], "save_every_n_epochs": 0}
CONFIGS = {
    "lora": COMMON
    | {
        "datasets": [{"name": "rows", "dataset_path": "rows.jsonl", "eval_size": 4}],
        "pipeline_stages": 2,
        "stage_layers": [1, 1],
        "micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "epochs": 2,
        "lr_scheduler": "cosine",
        "warmup_steps": 2,
        "eval_steps": 2,
        "checkpoint_steps": 3,
        "save_steps": 4,
    },
    "dpo": PAIRS | {"rl": {"method": "dpo", "dpo_beta": 0.5}, "epochs": 2, "checkpoint_steps": 2, "save_steps": 3},
    "dpo_finished": PAIRS
    | {"rl": {"method": "dpo", "dpo_beta": 0.3}, "micro_batch_size_per_gpu": 2, "save_checkpoint_on_epoch_end": False},
}
KILLED_AFTER = {"lora": "step4", "dpo": "step3"}


class Killer(logging.Handler):
    """Kills the rank that reports this export."""

    def __init__(self, export):
        super().__init__()
        self.export = export

    def emit(self, record):
        if record.getMessage().startswith("Exported") and record.getMessage().endswith(self.export):
            os.kill(os.getpid(), signal.SIGKILL)


class Prepare:
    def __init__(self, package, last_export=None):
        self.package, self.last_export = package, last_export

    def __call__(self):
        assert lorapipe.__file__ == self.package
        if self.last_export:
            logging.getLogger("lorapipe.saver").addHandler(Killer(self.last_export))


def write_inputs(project, scratch):
    """A tokenizer of 24 words, since every export holds a copy."""
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1}
    model = save_tiny_model(scratch / "random", num_hidden_layers=2, tie_word_embeddings=True, **SHAPE, **tokens)
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB_SIZE)}, unk_token="w2"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w1").save_pretrained(project / "base")
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(model / name, project / "base" / name)

    rows = [[(7 * row + token * token) % VOCAB_SIZE for token in range(4 + row % 7)] for row in range(24)]
    write_rows(project / "rows.jsonl", [{"input_ids": row} for row in rows])
    pairs = [{"input_ids": rows[index], "rejected_input_ids": rows[index][:2] + rows[-index]} for index in range(4)]
    for pair in pairs:
        for side in ("", "rejected_"):
            pair[f"{side}labels"] = [-100, -100, *pair[f"{side}input_ids"][2:]]
    write_rows(project / "pairs.jsonl", pairs)


def neutralise(folder, project):
    """Replace the scratch folder's name in every file, and make the checkpoints' manifests match again."""
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".toml", ".md"):
            path.write_bytes(path.read_bytes().replace(bytes(project), NEUTRAL.encode()))
        assert path.is_dir() or bytes(project.parent) not in path.read_bytes(), path
    for path in folder.glob("*/global_step*/lorapipe.json"):
        manifest = json.loads(path.read_text())
        for name, entry in manifest["files"].items():
            content = (path.parent / name).read_bytes()
            entry.update(bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
        path.write_text(json.dumps(manifest, indent=2) + "\n")


def store(stored, scratch):
    project = scratch / "project"
    project.mkdir()
    write_inputs(project, scratch)
    shutil.copytree(project, stored)
    for name, keys in CONFIGS.items():
        config, last_export = keys | {"output_dir": name}, KILLED_AFTER.get(name)
        with chdir(project):
            prepare = Prepare(lorapipe.__file__, last_export)
            run = train(project, config, "--no_quantiles", prepare=prepare, check=not last_export)
            assert (run.folder / "final").exists() != bool(last_export), run.output
            shutil.copytree(project / name, stored / name)
            neutralise(stored / name, project)
            if not last_export:
                continue
            run = train(project, config, "--resume_from_checkpoint", prepare=Prepare(lorapipe.__file__))
            expected = stored / "resumed" / name
            expected.mkdir(parents=True)
            for export in filter(Path.exists, [run.folder / "final", run.folder / "best_loss"]):
                shutil.copyfile(export / "adapter_model.safetensors", expected / f"{export.name}.safetensors")
            kept = ("step", "loss", "lr", "grad_norm", "total_tokens")
            lines = [{tag: value for tag, value in line.items() if tag.split("/")[-1] in kept} for line in run.metrics]
            write_rows(expected / "metrics.jsonl", lines)


if __name__ == "__main__":
    print("Storing runs of", lorapipe.__file__)
    with tempfile.TemporaryDirectory() as folder:
        store(Path(__file__).resolve().parent / "stored" / lorapipe.__version__, Path(folder).resolve())
