"""The run folders that a release wrote are kept in `stored/`, and must open whole for ever. Never rewrite one.

`store_runs.py` made them with the release's own code, in a scratch folder and with relative paths in each config.
lorapipe records absolute paths, so it then replaced the scratch folder's name with `/project`, and recomputed the sizes
and checksums in each checkpoint's manifest. No other content was changed. To lorapipe, the project has been moved.

| In `stored/VERSION/` | What it is |
|---|---|
| `base`, `*.jsonl` | A tiny random Llama, and the rows |
| `lora` | Two stages and an eval set, killed in mid-epoch. Its logs and `step4` are a step ahead of its checkpoint. |
| `dpo` | Likewise killed a step after its checkpoint |
| `dpo_finished` | Finished with no checkpoint, so only the digest of its recipe says that it is this config's run |
| `resumed` | The weights and metrics that the release itself reached when it resumed the first two |
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.promises.support import events_in, lorapipe
from tests.support.oracle import TOLERANCE, assert_same, load_model
from tests.support.runs import Run

STORED = Path(__file__).parent / "stored" / "0.1.0"


@dataclass(frozen=True)
class Killed:
    name: str
    ranks: int
    checkpoint_step: int
    last_step: int
    new_entries: tuple[str, ...]


KILLED = [
    Killed("lora", 2, 3, 10, ("global_step5", "global_step10", "step8", "epoch1", "epoch2", "final")),
    Killed("dpo", 1, 2, 8, ("global_step4", "global_step8", "step6", "final")),
]


def stored_folder(name):
    (folder,) = (STORED / name).iterdir()
    return folder


def resume(folder, name, *flags, **options):
    """With the config that the run folder holds, and an empty cache."""
    project = shutil.copytree(STORED, folder / "project")
    shutil.copyfile(stored_folder(name) / "config.toml", project / "config.toml")
    output = lorapipe(project, "train", "--config", "config.toml", "--resume_from_checkpoint", *flags, **options)
    return Run(project / name, [], [output])


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module", params=KILLED, ids=lambda killed: killed.name)
def killed(request):
    return request.param


@pytest.fixture(scope="module")
def resumed(killed, tmp_path_factory):
    return resume(tmp_path_factory.mktemp(killed.name), killed.name, ranks=killed.ranks)


def test_it_goes_on_in_its_folder_from_its_checkpoint(killed, resumed):
    stored = stored_folder(killed.name)
    assert [folder.name for folder in resumed.output_dir.iterdir()] == [stored.name]
    # A run that started over would reach the same weights, but not the same speeds.
    kept = killed.checkpoint_step
    assert resumed.metrics[:kept] == lines_of(stored / "metrics.jsonl")[:kept]
    record = json.loads((resumed.folder / "resolved_config.json").read_text())
    assert Path(record["resumed_from"]).name == f"global_step{kept}"


def test_nothing_is_lost_or_set_aside(killed, resumed):
    stored = stored_folder(killed.name)
    entries = {path.name for path in resumed.folder.iterdir()}
    assert not [name for name in entries if name.endswith((".superseded", ".damaged", ".kept"))], resumed.output
    assert entries >= {path.name for path in stored.glob("[!.]*")} | set(killed.new_entries)
    checkpoint = f"global_step{killed.checkpoint_step}"
    assert files_in(resumed.folder / checkpoint) == files_in(stored / checkpoint)
    for name in "config.toml", "resolved_config.json":
        assert (resumed.folder / "earlier_starts/1" / name).read_bytes() == (stored / name).read_bytes()


def test_it_reaches_the_weights_that_the_release_reached(killed, resumed):
    files = sorted((STORED / "resumed" / killed.name).glob("*.safetensors"))
    assert files
    for file in files:
        assert_same(resumed.tensors(file.stem), load_file(file))


def test_metrics_jsonl_has_each_step_once_with_the_metrics_of_the_release(killed, resumed):
    assert resumed.series("step") == list(range(1, killed.last_step + 1))
    for line, expected in zip(
        resumed.metrics, lines_of(STORED / "resumed" / killed.name / "metrics.jsonl"), strict=True
    ):
        assert {tag: line.get(tag) for tag in expected} == pytest.approx(expected, rel=TOLERANCE, abs=0)


def test_tensorboard_has_each_step_once_with_the_losses_of_the_release(killed, resumed):
    lines = lines_of(STORED / "resumed" / killed.name / "metrics.jsonl")
    tags = {tag for line in lines for tag in line if tag.endswith("/loss")}
    assert "train/loss" in tags
    events = events_in(resumed.folder)
    for tag in tags:
        expected = {line["step"]: line[tag] for line in lines if tag in line}
        assert [event.step for event in events.Scalars(tag)] == list(expected)
        values = [event.value for event in events.Scalars(tag)]
        assert values == pytest.approx(list(expected.values()), rel=TOLERANCE, abs=0)


def test_a_finished_run_without_a_checkpoint_is_known_as_finished(tmp_path):
    stored = stored_folder("dpo_finished")
    run = resume(tmp_path, "dpo_finished")
    assert [folder.name for folder in run.output_dir.iterdir()] == [stored.name]
    assert "has finished" in run.output
    assert run.metrics == lines_of(stored / "metrics.jsonl")
    assert [event.step for event in events_in(run.folder).Scalars("train/loss")] == [1, 2]
    assert [path.name for path in run.folder.glob("final*")] == ["final"]
    assert files_in(run.folder / "final") == files_in(stored / "final")


def test_under_another_beta_it_is_not_taken_for_finished(tmp_path):
    run = resume(tmp_path, "dpo_finished", "--set", "rl.dpo_beta=0.1", status=2)
    assert "another config" in run.output
    assert files_in(run.folder / "final") == files_in(stored_folder("dpo_finished") / "final")


@pytest.mark.parametrize(("name", "export"), [("lora", "best_loss"), ("lora", "step4"), ("dpo_finished", "final")])
def test_a_stored_adapter_merges(tmp_path, name, export):
    project = shutil.copytree(STORED, tmp_path / "project")
    adapter = project / name / stored_folder(name).name / export
    lorapipe(project, "merge", adapter, "merged", "--base", "base")
    merged = load_model(project / "merged").state_dict()
    assert_same(merged, load_model(project / "base", adapter).merge_and_unload().state_dict())
    weight = "model.layers.1.self_attn.v_proj.weight"
    assert not torch.allclose(merged[weight], load_model(project / "base").state_dict()[weight], atol=1e-4)
    assert (project / "merged/tokenizer.json").is_file()
