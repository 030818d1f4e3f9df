"""The Python names of release 0.1.0 that programs may use, each from where it was and with the same arguments."""

import inspect
import pickle
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

import lorapipe
from lorapipe.cli import main
from lorapipe.config import Config, ConfigSource, load_config
from lorapipe.errors import UserError
from lorapipe.merge import merge_adapter
from lorapipe.models import CausalLMPipe, architectures
from tests.promises.support import on_ranks
from tests.support.families import save_family
from tests.support.oracle import assert_same, load_model, make_rows, one_step, trained_logits
from tests.support.runs import write_config

REQUIRED = inspect.Parameter.empty
SIGNATURES = [
    # The arguments that may be given by position, and those that have only a name, each with its default.
    (main, {"argv": None}, {}),
    (load_config, {"path": REQUIRED}, {"overrides": (), "deepspeed_config": None, "world_size": None}),
    (ConfigSource, {"path": REQUIRED, "text": REQUIRED, "overrides": ()}, {}),
    (
        merge_adapter,
        {"adapter_folder": REQUIRED, "target": REQUIRED},
        {"base_location": None, "dequantized": False, "dtype": None, "max_shard_bytes": 2 * 10**9},
    ),
]
LOGITS = torch.linspace(-6, 6, 12).view(3, 4)
ARCHITECTURES = {
    # The model types, whether rows can be packed, and what becomes of LOGITS in the first type's tiny model.
    "LlamaForCausalLMPipe": (["llama"], True, LOGITS),
    "MistralForCausalLMPipe": (["mistral", "ministral3"], True, LOGITS),
    "MixtralForCausalLMPipe": (["mixtral"], True, LOGITS),
    "Qwen2ForCausalLMPipe": (["qwen2"], True, LOGITS),
    "Qwen3ForCausalLMPipe": (["qwen3", "qwen3_moe"], True, LOGITS),
    "Qwen35ForCausalLMPipe": (["qwen3_5_text"], True, LOGITS),
    "Phi3ForCausalLMPipe": (["phi3"], True, LOGITS),
    "OlmoForCausalLMPipe": (["olmo2", "olmoe"], True, LOGITS),
    "GptOssForCausalLMPipe": (["gpt_oss"], True, LOGITS),
    "CohereForCausalLMPipe": (["cohere", "cohere2"], True, 0.5 * LOGITS),
    "GemmaForCausalLMPipe": (["gemma2", "gemma3_text"], True, 2 * torch.tanh(LOGITS / 2)),
}


def write(folder, **keys):
    config = {"model": "owner/model", "output_dir": folder / "out", "datasets": [{"dataset_path": "owner/data"}]}
    return write_config(folder / "run.toml", config | keys)


def make_pipe(pipe_class, folder, model):
    config, _ = load_config(write(folder, model=model))
    return pipe_class(config, AutoConfig.from_pretrained(model), torch.device("cpu"))


@pytest.mark.parametrize(("function", "positional", "named"), SIGNATURES, ids=[row[0].__name__ for row in SIGNATURES])
def test_signatures(function, positional, named):
    signature = inspect.signature(function)
    assert list(signature.bind(*positional, **named).arguments)[: len(positional)] == list(positional)
    assert signature.bind(**positional, **named).arguments == positional | named
    # No new argument may be required.
    signature.bind(**{name: None for name, default in positional.items() if default is REQUIRED})
    assert {name: signature.parameters[name].default for name in positional | named} == positional | named


@pytest.mark.parametrize(
    ("package", "name"), [("saver", "Saver"), ("dataloader", "PipelineDataLoader"), ("models", "CausalLMPipe")]
)
def test_classes_that_keep_their_name_and_package(package, name):
    found = getattr(import_module(f"lorapipe.{package}"), name)
    assert inspect.isclass(found)
    assert found.__name__ == name


def test_version():
    assert tuple(map(int, re.match(r"(\d+)\.(\d+)\.(\d+)", lorapipe.__version__).groups())) >= (0, 1, 0)


def test_main_returns_the_exit_status(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # The Hub has no such model.
    argv = ("init", "--model", "owner/model", "--data", "owner/data")
    monkeypatch.setattr(sys, "argv", ["lorapipe", *argv])
    assert main() == 0
    assert (tmp_path / "config.toml").is_file()
    assert main(argv=argv) == 2
    assert main(["no_such_command"]) == 2


def test_load_config_with_every_argument(tmp_path):
    path = write(tmp_path, lora_rank=4, pipeline_stages=2)
    (tmp_path / "ds.json").write_text('{"gradient_clipping": 0.25, "steps_per_print": 7}')
    overrides = ["lora_rank=8", "steps_per_print=3"]
    config, source = load_config(str(path), overrides=overrides, deepspeed_config=tmp_path / "ds.json", world_size=4)
    assert isinstance(config, Config)
    assert (config.lora_rank, config.gradient_clipping, config.steps_per_print) == (8, 0.25, 3)
    assert source == ConfigSource(path, path.read_text(), tuple(overrides))
    assert (source.path, source.text, source.overrides) == (path, path.read_text(), tuple(overrides))
    with pytest.raises(UserError, match="pipeline_stages"):
        load_config(path=path, world_size=3)


def test_user_error(tmp_path):
    assert (str(UserError("Why.")), UserError("Why.").exit_status) == ("Why.", 2)
    assert issubclass(UserError, Exception)
    with pytest.raises(UserError, match="lora_rnak"):
        load_config(write(tmp_path, lora_rnak=4))
    with pytest.raises(UserError):
        merge_adapter(tmp_path / "absent", tmp_path / "merged")


@pytest.mark.parametrize("method", ["dpo", "orpo"])
def test_both_coefficients_can_be_read_and_set_under_either_method(tmp_path, method):
    rl = load_config(write(tmp_path, rl={"method": method}))[0].rl
    assert (rl.method, rl.dpo_beta, rl.orpo_lambda) == (method, 0.1, 0.1)
    rl = load_config(write(tmp_path, rl={"method": method, "dpo_beta": 0.2, "orpo_lambda": 0.3}))[0].rl
    assert (rl.method, rl.dpo_beta, rl.orpo_lambda) == (method, 0.2, 0.3)


@pytest.mark.parametrize(
    "keys", [{}, {"rl": {"method": "dpo", "dpo_beta": 0.2}}, {"rl": {"method": "orpo"}, "quantization": {"hqq": {}}}]
)
def test_a_config_is_a_value(tmp_path, keys):
    path = write(tmp_path, **keys)
    config, source = load_config(path)
    assert config == load_config(path)[0]
    assert config != load_config(path, overrides=["optimizer.beta1=0.5"])[0]
    assert pickle.loads(pickle.dumps((config, source))) == (config, source)
    assert Config(**config.model_dump()) == config
    assert config.model_copy(update={"seed": 1}).seed == 1
    with pytest.raises(ValueError, match="frozen"):
        config.seed = 1


def test_a_config_made_in_python():
    config = Config(
        model="owner/model",
        output_dir="out",
        datasets=[{"dataset_path": "owner/data"}],
        rl={"method": "dpo"},
        load_in_4bit=True,
        layers_to_transform="1:3",
        gradient_accumulation_steps=4,
    )
    assert (config.output_dir, config.datasets[0].name, config.rl.dpo_beta) == (Path("out"), "dataset0", 0.1)
    assert (config.peak_lr, config.lr_decays, config.layer_indices) == (2e-4, False, (1, 2, 3))
    assert (config.is_quantized, config.bnb.bits, config.micro_batches_per_step(replicas=2)) == (True, 4, 8)
    assert (config.lookup("datasets.0.dataset_path"), config.lookup("hub.repo_id")) == ("owner/data", None)
    assert (config.is_given("rl.method"), config.is_given("rl.dpo_beta")) == (True, False)


def test_merge_adapter(tmp_path, llama, adapter):
    merge_adapter(adapter, tmp_path / "merged")
    expected = load_model(llama, adapter).merge_and_unload().state_dict()
    assert_same(load_model(tmp_path / "merged").state_dict(), expected)


def test_merge_adapter_with_every_argument(tmp_path, tied_llama, adapter):
    merge_adapter(
        adapter_folder=adapter,
        target=tmp_path / "merged",
        base_location=str(tied_llama),
        dequantized=False,
        dtype=torch.bfloat16,
        max_shard_bytes=100_000,
    )
    shards = [load_file(file) for file in (tmp_path / "merged").glob("*.safetensors")]
    assert len(shards) > 2
    assert {tensor.dtype for shard in shards for tensor in shard.values()} == {torch.bfloat16}
    assert AutoConfig.from_pretrained(tmp_path / "merged").tie_word_embeddings


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(tmp_path, name):
    pipe_class, (model_types, can_pack, logits) = getattr(architectures, name), ARCHITECTURES[name]
    assert issubclass(pipe_class, CausalLMPipe)
    assert set(pipe_class.model_types) >= set(model_types)
    assert pipe_class.can_pack is can_pack
    pipe = make_pipe(pipe_class, tmp_path, save_family(tmp_path / "model", model_types[0]))
    torch.testing.assert_close(pipe.transform_logits(logits=LOGITS.clone()), logits)


def use_own_subclasses(model):
    """In a process of its own, since a subclass may register itself."""

    class Own(CausalLMPipe):
        model_types = ("own",)

        def transform_logits(self, logits):
            return logits * self.text_config.logit_scale

    class Derived(architectures.CohereForCausalLMPipe):
        model_types = ("derived",)
        can_pack = False

        def transform_logits(self, logits):
            return super().transform_logits(logits) + self.text_config.hidden_size

    pipes = [make_pipe(pipe_class, Path.cwd(), model) for pipe_class in (Own, Derived)]
    torch.save([(pipe.can_pack, pipe.transform_logits(LOGITS.clone())) for pipe in pipes], "results.pt")


def test_a_subclass_as_the_manual_showed(tmp_path):
    on_ranks(tmp_path, use_own_subclasses, save_family(tmp_path / "model", "cohere"))
    (own_packs, own), (derived_packs, derived) = torch.load(tmp_path / "results.pt")
    assert (own_packs, derived_packs) == (True, False)
    torch.testing.assert_close((own, derived), (0.5 * LOGITS, 0.5 * LOGITS + 64))


def edit_llama():
    """The release had to be edited to train another architecture."""
    architectures.LlamaForCausalLMPipe.can_pack = False
    architectures.LlamaForCausalLMPipe.transform_logits = lambda self, logits: (
        logits * self.text_config.num_hidden_layers
    )


def test_training_heeds_can_pack_and_transform_logits(tmp_path, llama):
    rows, model = make_rows(), load_model(llama)
    run = one_step(tmp_path, llama, rows, prepare=edit_llama)
    logits, targets = map(torch.cat, zip(*(trained_logits(model, **row) for row in rows), strict=True))
    loss = torch.nn.functional.cross_entropy(4 * logits, targets).item()
    assert run.series("train/loss") == pytest.approx([loss], rel=1e-5)
    assert run.series("train/total_tokens_with_padding")[0] > run.series("train/total_tokens")[0]
