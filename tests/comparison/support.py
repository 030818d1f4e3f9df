"""Run folders made by hand."""

import json
from pathlib import Path

import tomli_w

from lorapipe.comparison import Comparison
from lorapipe.config import Config

RELEASE = Path(__file__).parents[1] / "promises/stored/0.1.0"
HELD_OUT = {"dataset_path": "/gone/rows.jsonl", "eval_size": 4}


def make_run(folder, keys=None, *, train=(2.0, 1.0), evals=None, final=True, data=None, **record):
    """`train` has the losses from step 1 on, `evals` those by step, and `data` is a checkpoint's fingerprint."""
    given = {"model": "/gone/model", "output_dir": str(folder.parent), "datasets": [HELD_OUT]} | (keys or {})
    write_json(folder / "resolved_config.json", {"config": Config(**given).model_dump(mode="json")} | record)
    (folder / "config.toml").write_text(tomli_w.dumps(given))
    lines = {step: {"train/loss": loss, "train/tokens_per_second": 1500} for step, loss in enumerate(train, start=1)}
    for step, loss in (evals or {}).items():
        lines.setdefault(step, {})["eval/rows/loss"] = loss
    write_metrics(folder, *({"step": step} | tags for step, tags in sorted(lines.items())))
    if final:
        write_json(folder / "final/lorapipe.json", {"position": {"step": len(train)}})
    if data:
        write_json(folder / "global_step1/progress.json", {"data_fingerprint": data})
    return folder


def write_metrics(folder, *entries):
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def rows_by_name(*folders):
    """The JSON, best first."""
    return {Path(row["folder"]).name: row for row in Comparison.of(folders).to_json()}
