import json

import pytest

from lorapipe.cli import main
from lorapipe.config import load_config
from lorapipe.dataloader import load_tokenizer, prepare_data
from lorapipe.distributed.ranks import Ranks
from lorapipe.planner import Device, Hardware, Planner
from lorapipe.planner.hardware import GIB
from tests.planner.models import dataset_of, save_shape
from tests.support.runs import write_config

WIDE = {
    "vocab_size": 256_000,
    "hidden_size": 8192,
    "intermediate_size": 22528,
    "num_hidden_layers": 16,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": False,
}
"""In bfloat16, 1.3 GiB a layer, and 3.9 GiB each for the embedding and the head."""


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    return save_shape(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture
def write(tmp_path):
    def write(model, lengths=(512,) * 16, trained_share=1.0, **keys):
        datasets = [dataset_of(tmp_path / "rows.jsonl", lengths, trained_share)]
        folders = {"output_dir": tmp_path / "runs", "cache_dir": tmp_path / "cache"}
        return write_config(tmp_path / "config.toml", {"model": model, "datasets": datasets, **folders, **keys})

    return write


@pytest.fixture
def planner_for(write):
    """A planner for GPUs of these sizes in GiB, and the config to plan."""

    def planner_for(sizes, model, **keys):
        config, _ = load_config(write(model, **keys))
        data = prepare_data(config, load_tokenizer(config), Ranks())
        return Planner(data, Hardware(tuple(Device(size * GIB) for size in sizes))), config

    return planner_for


@pytest.fixture
def plan_json(capsys):
    def plan_json(path, gpus, *flags):
        capsys.readouterr()
        status = main(["plan", "--config", str(path), *["--gpus", gpus] * bool(gpus), "--json", *flags])
        plan = json.loads(capsys.readouterr().out)
        assert status == (0 if plan["fits"] else 1)
        return plan

    return plan_json
