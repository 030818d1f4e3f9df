"""A layer is a function of its activations and its batch."""

import pytest
import torch
from peft.tuners.lora import LoraLayer

from lorapipe.models import CausalLMPipe
from lorapipe.models.lora.experts import ExpertAdapters
from tests.support.families import save_family
from tests.support.in_process import WholeModel
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, save_adapter, token_losses

ROWS = make_rows((24, 9, 40))
BY_ADAPTER = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
BY_ADAPTER += ("lora_dropout", "scaling", "use_dora")
CASES = {
    "linear layers": ("llama", {}),
    "DoRA": ("llama", {"use_dora": True}),
    "the embedding and the head": ("llama", {"target_modules": ["embed_tokens", "lm_head", "down_proj"]}),
    "experts and routers": ("mixtral", {}),
}


def add_adapter(name, whole, other):
    """Give each of the model's LoRA layers the other model's adapter too."""
    for ours, theirs in list(zip(whole.layers.modules(), other.layers.modules(), strict=True)):
        for key in BY_ADAPTER if isinstance(ours, LoraLayer | ExpertAdapters) else ():
            if "default" in getattr(theirs, key, ()):
                getattr(ours, key)[name] = getattr(theirs, key)["default"]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_micro_batch_in_flight_has_its_own_adapter(case, recompute, tmp_path):
    family, settings = CASES[case]
    model = save_family(tmp_path / "model", family)
    folders = {
        name: save_adapter(model, tmp_path / name, r=rank, **settings) for name, rank in [("default", 4), ("b", 2)]
    }
    wholes = {
        name: WholeModel(model, init_adapter=folders[name], activation_checkpointing=recompute) for name in folders
    }
    whole = wholes["default"]
    add_adapter("b", whole, wholes["b"])

    losses = {name: whole.losses(ROWS, adapter=name) for name in (*folders, "absent")}
    torch.testing.assert_close(losses["absent"], token_losses(load_model(model), ROWS))
    for name, folder in folders.items():
        parameters, reference = wholes[name].parameters, load_model(model, folder)
        gradients = dict(zip(parameters, torch.autograd.grad(losses[name].mean(), [*parameters.values()]), strict=True))
        assert_same(gradients, gradients_of(reference, token_losses(reference, ROWS).mean()))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_call_leaves_nothing_on_a_layer_and_no_layer_holds_the_model(family, tmp_path):
    whole = WholeModel(save_family(tmp_path, family), target_modules=["q_proj", "down_proj"])

    def state():
        return [
            {name: value.copy() if isinstance(value, list | dict) else value for name, value in vars(module).items()}
            for module in whole.layers.modules()
        ]

    before = state()
    whole.gradients(ROWS)
    assert state() == before
    for module in whole.layers.modules():
        assert not module._forward_hooks and not module._forward_pre_hooks
        assert not any(isinstance(value, CausalLMPipe) for value in vars(module).values())
