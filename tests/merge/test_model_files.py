"""An export has the base model's own files, changed only where the run changed something."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from transformers import AutoConfig, AutoTokenizer

from lorapipe.core import model_files, pretrained
from lorapipe.merge import merge_adapter
from lorapipe.models.config_file import edited_config
from lorapipe.models.ops.rope import apply_context_keys
from tests.support.exports import Trained, edit_json, json_of
from tests.support.families import save_family
from tests.support.in_process import make_config
from tests.support.oracle import load_model, make_rows, save_adapter, token_losses
from tests.support.stored_formats import tensors_in
from tests.support.tiny import CHATML, byte_tokenizer, save_tiny_model

ROWS = make_rows((30,))
TEMPLATE = CHATML.replace("<|im_end|>", "<|done|>")
CHANGES = {"add_tokens": ["<|done|>"], "chat_template": TEMPLATE, "rope_scaling": {"type": "yarn", "factor": 4}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
KINDS = ["adapter", "merged", "full"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """In the form that Transformers 4 wrote, as most published models are."""
    folder = save_tiny_model(tmp_path_factory.mktemp("base"), vocab_size=259, num_hidden_layers=1)
    older = {"rope_theta": 123456, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.42.3"}
    edit_json(folder / "config.json", without=("rope_parameters", "dtype"), **older, makers_own={"kept": True})
    tokens = {str(token.pop("id")): token for token in json_of(folder / "tokenizer.json")["added_tokens"]}
    special = {"bos_token": "<s>", "eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": tokens, "chat_template": CHATML}
    (folder / "chat_template.jinja").unlink()
    for name, text in {
        "tokenizer_config.json": json.dumps(settings | special),
        "special_tokens_map.json": json.dumps(special),
        "chat_template.json": json.dumps({"chat_template": CHATML}),
        "video_preprocessor_config.json": "{}",
        "tokenizer.model": "pieces",
        "LICENSE.txt": "Be kind.",
    }.items():
        (folder / name).write_text(text)
    return folder


def small_files(folder):
    own = ("safetensors", "README", "lorapipe.json", "adapter_config", "trained_base")
    return {path.name: path.read_bytes() for path in folder.iterdir() if not any(part in path.name for part in own)}


def export(kind, base, folder, **keys):
    trained = Trained(base, full_fine_tune=kind == "full", **keys)
    out = trained.export(folder / "export")
    if kind == "merged":
        merge_adapter(out, out := folder / "merged")
    return trained, out


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_changed_nothing_has_the_very_files_of_the_base(kind, base, tmp_path):
    expected = {name: each for name, each in small_files(base).items() if (kind, name) != ("adapter", "config.json")}
    assert small_files(export(kind, base, tmp_path)[1]) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_only_what_the_run_changed_is_changed(kind, base, tmp_path):
    trained, out = export(kind, base, tmp_path, stop_token_ids=[259], **CHANGES)
    changed = {"rope_scaling": YARN, "max_position_embeddings": 2048, "vocab_size": 260}
    assert json_of(out / "config.json") == json_of(base / "config.json") | changed
    assert json_of(out / "generation_config.json")["eos_token_id"] == [258, 259]

    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    settings, rules = json_of(base / "tokenizer_config.json"), json_of(base / "tokenizer.json")
    settings["added_tokens_decoder"]["259"] = {"content": "<|done|>", **flags}
    rules["added_tokens"].append({"id": 259, "content": "<|done|>", **flags})
    assert json_of(out / "tokenizer_config.json") == settings | {"chat_template": TEMPLATE}
    assert json_of(out / "tokenizer.json") == rules
    assert json_of(out / "added_tokens.json") == {"<|done|>": 259}
    assert (out / "chat_template.jinja").read_text() == TEMPLATE
    assert not (out / "chat_template.json").exists()
    for name in ("tokenizer.model", "special_tokens_map.json", "LICENSE.txt", "video_preprocessor_config.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes()

    assert AutoTokenizer.from_pretrained(out).encode("<|done|>") == [259]
    if kind != "adapter":
        torch.testing.assert_close(token_losses(load_model(out), ROWS), trained.losses(ROWS), atol=1e-4, rtol=1e-4)


def test_files_that_transformers_5_wrote_get_the_keys_of_version_4(adapter, tmp_path):
    model = save_tiny_model(tmp_path / "base", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    edit_json(model / "tokenizer_config.json", extra_special_tokens=["<|im_start|>"])
    merge_adapter(adapter, tmp_path / "out", base_location=model)
    assert json_of(tmp_path / "out/config.json") == json_of(model / "config.json") | {"rope_theta": 5e5}
    settings = json_of(tmp_path / "out/tokenizer_config.json")
    assert "extra_special_tokens" not in settings
    assert settings["additional_special_tokens"] == ["<|im_start|>"]
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["model_input_names"] == ["input_ids", "attention_mask"]


def test_an_adapter_whose_files_transformers_5_wrote_is_merged_with_those_of_the_base(base, tmp_path):
    """As the first release and other trainers write them."""
    adapter, out = save_adapter(base, tmp_path / "adapter"), tmp_path / "out"
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<s>", padding_side="left")
    tokenizer.save_pretrained(adapter)
    config = AutoConfig.from_pretrained(base)
    config.rope_parameters["rope_theta"] = 777.0
    config.save_pretrained(adapter)
    merge_adapter(adapter, out)
    assert json_of(out / "config.json") == json_of(base / "config.json") | {"rope_theta": 777.0}
    changed = {"pad_token": "<s>", "padding_side": "left"}
    assert json_of(out / "tokenizer_config.json") == json_of(base / "tokenizer_config.json") | changed
    assert json_of(out / "special_tokens_map.json")["pad_token"] == "<s>"
    assert (out / "tokenizer.model").read_text() == "pieces"


def test_another_tokenizer_is_not_mixed_with_that_of_the_base(base, tmp_path):
    other = byte_tokenizer()
    other.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    other.save_pretrained(tmp_path / "other")
    trained, out = export("merged", base, tmp_path, tokenizer=str(tmp_path / "other"))
    assert AutoTokenizer.from_pretrained(out).encode("a b") == trained.tokenizer.encode("a b")
    assert not (out / "tokenizer.model").exists()


def test_rules_that_were_corrected_on_loading_are_exported(base, tmp_path):
    corrected = AutoTokenizer.from_pretrained(base)
    corrected.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    _, out = export("merged", base, tmp_path, tokenizer_in_use=corrected)
    assert AutoTokenizer.from_pretrained(out).tokenize("a") == ["Ġ", "a"]
    assert (out / "tokenizer.model").exists()


def test_a_new_template_replaces_all_named_ones(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "base")
    (model / "chat_template.jinja").write_text(CHATML)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("Tools.")
    kept = Trained(model).export(tmp_path / "kept")
    assert AutoTokenizer.from_pretrained(kept).chat_template == {"default": CHATML, "tool_use": "Tools."}
    replaced = Trained(model, chat_template=TEMPLATE).export(tmp_path / "replaced")
    assert AutoTokenizer.from_pretrained(replaced).chat_template == TEMPLATE


def test_a_tokenizers_own_code_goes_with_it(base, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = shutil.copytree(base, tmp_path / "base")
    (model / "parent.py").write_text("from transformers import PreTrainedTokenizerFast as Parent\n")
    (model / "words.py").write_text("from .parent import Parent\nclass Words(Parent): pass\n")
    (model / "private.py").touch()
    edit_json(model / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "words.Words"]})
    _, out = export("merged", model, tmp_path, trust_remote_code=True, add_tokens=["<|done|>"])
    loaded = AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    assert (type(loaded).__name__, loaded.encode("<|done|>")) == ("Words", [259])
    assert not (out / "private.py").exists()


def test_the_stop_tokens_of_a_base_without_a_generation_config_are_kept(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "base")
    (model / "generation_config.json").unlink()
    edit_json(model / "config.json", eos_token_id=[5, 6])
    assert load_model(export("merged", model, tmp_path)[1]).generation_config.eos_token_id == [5, 6, 258]


def test_an_adapter_names_the_tokenizer_class_that_the_config_of_the_base_chose(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "base")
    edit_json(model / "tokenizer_config.json", without=["tokenizer_class"])
    trained, out = export("adapter", model, tmp_path)
    assert "tokenizer_class" in json_of(out / "tokenizer_config.json")
    assert AutoTokenizer.from_pretrained(out).encode("a b") == trained.tokenizer.encode("a b")
    assert (out / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


def rename_tensors(folder, old, new):
    tensors = {key.replace(old, new): tensor.clone() for key, tensor in tensors_in(folder).items()}
    assert tensors.keys() != tensors_in(folder).keys()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("kind", ["merged", "full"])
def test_a_vision_tower_keeps_the_names_of_transformers_4(kind, tmp_path):
    model = save_family(tmp_path / "base", "gemma3")
    rename_tensors(model, "vision_tower.", "vision_tower.vision_model.")
    assert tensors_in(export(kind, model, tmp_path)[1]).keys() == tensors_in(model).keys()


def test_a_checkpoint_of_the_decoder_alone_gets_the_prefix_that_a_head_needs(tmp_path):
    model = save_tiny_model(tmp_path / "base", num_hidden_layers=1, tie_word_embeddings=True)
    expected = {*tensors_in(model), "lm_head.weight"}
    rename_tensors(model, "model.", "")
    assert tensors_in(export("merged", model, tmp_path, modules_to_save=["lm_head"])[1]).keys() == expected


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("llama", {"rope_scaling": LINEAR}),
        ("gemma3", {"rope_scaling": LINEAR, "rope_local_base_freq": 10000.0}),
        ("gpt_neox", {"rope_scaling": LINEAR, "rotary_emb_base": 777.0, "rotary_pct": 0.25}),
        ("glm4", {"rope_scaling": LINEAR, "partial_rotary_factor": 0.5}),
        ("olmo2", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ],
)
def test_each_family_gets_the_keys_that_it_has_in_transformers_4(model_type, expected, tmp_path):
    config = AutoConfig.for_model(model_type)
    content = json.loads(config.to_json_string())
    keys = make_config(rope_theta=777.0, rope_scaling={"type": "linear", "factor": 2})
    apply_context_keys(config.get_text_config(), keys)
    edited = edited_config(content, config)
    assert edited.get("text_config", edited).items() >= (expected | {"rope_theta": 777.0}).items()
    (tmp_path / "config.json").write_text(json.dumps(edited))
    read = AutoConfig.from_pretrained(tmp_path).get_text_config().rope_parameters
    assert read.items() >= config.get_text_config().rope_parameters.items()


def test_a_longer_context_does_not_move_a_yarn_that_took_its_length_from_the_old_one(tmp_path):
    content = {"model_type": "llama", "max_position_embeddings": 512, "rope_scaling": {"type": "yarn", "factor": 4.0}}
    (tmp_path / "config.json").write_text(json.dumps(content))
    config = AutoConfig.from_pretrained(tmp_path)
    config.max_position_embeddings = 2048
    assert edited_config(content, config)["rope_scaling"] == YARN | {"type": "yarn"}


def test_a_rope_that_transformers_refuses_is_named(caplog):
    config = AutoConfig.for_model("phi3")
    content = json.loads(config.to_json_string())
    apply_context_keys(config, make_config(rope_scaling={"type": "yarn", "factor": 2}))
    edited_config(content, config)
    assert "does not read this rope from the config of a phi3 model" in caplog.text


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of `owner/tiny` in a cache that stands for the Hub."""
    repository = tmp_path / "hub/models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return repository / "snapshots" / ("a" * 40)


def test_an_export_asks_the_hub_for_nothing(snapshot, tmp_path, monkeypatch):
    """No stage loads the shards of a vision tower."""
    load_model(save_family(tmp_path / "whole", "mistral3")).save_pretrained(snapshot, max_shard_size="20KB")
    byte_tokenizer().save_pretrained(snapshot)
    (snapshot / "LICENSE").write_text("Be kind.")
    trained = Trained("owner/tiny", full_fine_tune=True)
    monkeypatch.setattr(pretrained, "hf_hub_download", pytest.fail)
    monkeypatch.setattr(model_files, "snapshot_download", pytest.fail)
    out = trained.export(tmp_path / "export")
    assert small_files(out).keys() == small_files(snapshot).keys()
    torch.testing.assert_close(token_losses(load_model(out), ROWS), trained.losses(ROWS), atol=1e-4, rtol=1e-4)


def test_a_cache_that_lacks_a_licence_serves_when_the_hub_is_down(base, snapshot, monkeypatch, caplog):
    def fail(*_, **__):
        raise ConnectionError("the line is down")

    shutil.copytree(base, snapshot)
    monkeypatch.setattr(model_files, "snapshot_download", fail)
    assert "generation_config.json" in model_files.read_model_files("owner/tiny")
    assert "only those in the cache are copied: the line is down" in caplog.text
