"""Faults planted in a Llama are caught before training: the model takes a plainer path and is exact, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, LlamaModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from lorapipe.errors import UserError
from lorapipe.models import check_model, pipe
from lorapipe.models.ops import attention
from lorapipe.models.proof import cache
from tests.support.every_type import save_tiny
from tests.support.in_process import WholeModel, make_config
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, save_adapter, token_losses
from tests.support.tiny import save_tiny_model

ROWS = make_rows((24, 9, 40))


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_IN_THIS_PROCESS", {})


@pytest.fixture
def llama_with(tmp_path):
    """Saves a model of a new type: a Llama in which this class takes the place of the one that it extends."""

    def save(changed):
        config_class = type("PlantedConfig", (LlamaConfig,), {"model_type": f"planted_{tmp_path.name}"})

        class PlantedForCausalLM(LlamaForCausalLM):
            def __init__(self, config):
                super().__init__(config)
                for module in self.modules():
                    if type(module) is changed.__base__:
                        module.__class__ = changed

        PlantedForCausalLM.config_class = config_class
        AutoConfig.register(config_class.model_type, config_class)
        AutoModelForCausalLM.register(config_class, PlantedForCausalLM)
        return save_tiny_model(tmp_path / "model", config_class.model_type)

    return save


def features_of_exact(model):
    adapter = save_adapter(model, model.with_name("adapter"))
    whole, reference = WholeModel(model, init_adapter=adapter), load_model(model, adapter)
    assert_same(whole.gradients(ROWS), gradients_of(reference, token_losses(reference, ROWS).mean()))
    return whole.model.features


def test_a_new_type_with_no_fault_takes_every_fast_path(llama_with):
    class Unchanged(modeling_llama.LlamaDecoderLayer):
        pass

    features = features_of_exact(llama_with(Unchanged))
    assert (features.attention, features.packing, features.shared_prefixes) == ("spans", True, True)
    assert (features.fused_ops, features.short_last_mlp, features.direct_head) == (True, True, True)


@pytest.mark.parametrize("strength", [0.5, 0.01])
def test_a_layer_that_leaks_across_packed_rows_gets_padded_rows(strength, llama_with):
    class Leaking(modeling_llama.LlamaDecoderLayer):
        def forward(self, hidden_states, **kwargs):
            previous_token = F.pad(hidden_states, (0, 0, 1, -1))
            return super().forward(hidden_states + strength * previous_token, **kwargs)

    features = features_of_exact(llama_with(Leaking))
    assert (features.attention, features.packing, features.shared_prefixes) == ("spans", False, False)


@pytest.mark.parametrize(
    "change",
    [
        lambda hidden, index: hidden * 1.001,
        lambda hidden, index: hidden.mul_(1.001),
        lambda hidden, index: hidden + 0.001 if index == 2 else hidden,
    ],
    ids=["scaled", "in place", "after one layer"],
)
def test_a_forward_that_changes_the_hidden_states_between_layers_is_refused(change, llama_with):
    class Meddling(LlamaModel):
        def forward(self, input_ids=None, position_ids=None, **kwargs):
            hidden = self.embed_tokens(input_ids)
            positions = torch.arange(hidden.shape[1])[None] if position_ids is None else position_ids
            mask = create_causal_mask(self.config, hidden, None, past_key_values=None, position_ids=positions)
            rotary = self.rotary_emb(hidden, positions)
            for index, layer in enumerate(self.layers):
                hidden = change(layer(hidden, attention_mask=mask, position_embeddings=rotary), index)
            return BaseModelOutputWithPast(self.norm(hidden))

    with pytest.raises(UserError, match=r"cannot be trained exactly: its forward changes the hidden states between"):
        WholeModel(llama_with(Meddling))


@pytest.mark.parametrize("from_position", [0, 30], ids=["at once", "beyond the proof's rows"])
def test_attention_that_would_ignore_an_argument_is_not_used(from_position, llama_with):
    """The argument reaches the model's own eager function, and means nothing to SDPA or to ours."""

    def eager(module, query, key, value, mask, *, late_temperature, **kwargs):
        is_late = torch.arange(query.shape[2])[:, None] >= from_position
        query = torch.where(is_late, query / late_temperature, query)
        return modeling_llama.eager_attention_forward(module, query, key, value, mask, **kwargs)

    class WithTemperature(modeling_llama.LlamaAttention):
        def forward(self, hidden_states, position_embeddings, attention_mask, **kwargs):
            projections = self.q_proj, self.k_proj, self.v_proj
            query, key, value = (each(hidden_states).unflatten(2, (-1, 16)).transpose(1, 2) for each in projections)
            query, key = modeling_llama.apply_rotary_pos_emb(query, key, *position_embeddings)
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager)
            output, _ = attend(self, query, key, value, attention_mask, scaling=self.scaling, late_temperature=2.0)
            return self.o_proj(output.flatten(2)), None

    assert features_of_exact(llama_with(WithTemperature)).attention == "eager"


@pytest.mark.parametrize(
    ("model_type", "ignored"), [("gpt_oss", "sinks"), ("mistral", "window"), ("gemma2", "softcap")]
)
def test_a_fault_in_our_own_attention_drops_it(model_type, ignored, tmp_path, monkeypatch):
    scoring = attention.Scoring
    monkeypatch.setattr(attention, "Scoring", lambda *args: scoring(**vars(scoring(*args)) | {ignored: None}))
    assert features_of_exact(save_tiny(tmp_path / "model", model_type)).attention != "spans"


def test_a_norm_that_only_looks_like_ours_is_left_alone(llama_with):
    class Shifted(modeling_llama.LlamaRMSNorm):
        def forward(self, hidden_states):
            return super().forward(hidden_states) + 0.01

    assert features_of_exact(llama_with(Shifted)).packing


def test_a_model_that_sees_later_tokens_is_refused(llama_with):
    class Peeking(modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x + 0.1 * x.mean(dim=1, keepdim=True))

    with pytest.raises(UserError, match="depend on later tokens"):
        WholeModel(llama_with(Peeking))


def test_the_next_start_reads_the_proof_from_the_cache(llama, tied_llama, tmp_path, monkeypatch):
    proved, prove = [], pipe.prove
    monkeypatch.setattr(pipe, "prove", lambda *args, **kwargs: proved.append(args) or prove(*args, **kwargs))

    def start(model):
        cache._IN_THIS_PROCESS.clear()
        return check_model(make_config(model))

    first = start(llama)
    assert (start(llama), len(proved)) == (first, 1)
    (file,) = (tmp_path / "cache").rglob("proofs/*")
    file.write_text(file.read_text()[:50])
    assert (start(llama), len(proved)) == (first, 2)
    start(tied_llama)
    assert len(proved) == 3


def test_a_tensor_that_only_long_rows_pass_between_layers_stops_the_run(tmp_path):
    model = save_tiny(tmp_path / "model", "kolibri1_1")
    AutoConfig.from_pretrained(model, index_topk=72).save_pretrained(model)
    assert not features_of_exact(model).packing
    with pytest.raises(UserError, match=r"rows of 130 tokens: layer \d then passes on a tensor"):
        WholeModel(model).losses(make_rows((130,)))
