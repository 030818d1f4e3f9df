"""Every run is planned first, so each family must pass through the dry run in each form that it takes on a GPU."""

import pytest

from tests.support.families import FAMILIES, save_family

FORMS = [
    {"full_fine_tune": True},
    {"full_fine_tune": True, "model_weight_dtype": "float32", "activation_checkpointing": "cpu"},
    {"load_in_4bit": True, "offload_mlp_to_cpu": True, "lora_dropout": 0.1, "modules_to_save": ["lm_head"]},
    {"quantization": {"hqq": {}}, "sample_packing": False, "model_weight_dtype": "float16"},
    {"quantization": {"bnb": {"load_in_8bit": True}}, "activation_checkpointing": True},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_planned_in_every_form(family, planner_for, tmp_path):
    model = save_family(tmp_path / "model", family)
    for keys in FORMS:
        planner, config = planner_for([24], model, lengths=[40] * 4, **keys)
        (load,) = planner.plan(config).loads
        assert min(load.memory.weights, load.memory.activations, load.memory.optimizer) > 0, keys
