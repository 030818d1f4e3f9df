"""A checkpoint that is stored quantized trains and merges as a plain one with the same values, and stays packed."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, CompressedTensorsConfig, FineGrainedFP8Config

from lorapipe.config.schema.model import Quantization
from lorapipe.errors import UserError
from lorapipe.merge import merge_adapter
from lorapipe.models import open_model
from lorapipe.models.fingerprint import model_fingerprint
from lorapipe.models.io.matrix_loader import MatrixLoader
from lorapipe.models.io.weights import PretrainedWeights
from lorapipe.models.ops import expert_kernels, experts
from lorapipe.models.quantization.offload import HostWeight
from lorapipe.models.quantization.quantizer import Quantizer
from lorapipe.models.quantization.stack import stack_weights
from lorapipe.models.skeleton import Skeleton
from lorapipe.planner import Device, Hardware
from lorapipe.planner.dry_model import DryModel
from lorapipe.planner.partition import split_by_size
from lorapipe.planner.workload import BatchShape
from tests.merge.support import assert_same_logits
from tests.merge.test_exports import assert_has_losses, export
from tests.models.test_quantization import expected_gradients, four_bits, stored_weights
from tests.models.test_weights import edit_json, rewrite
from tests.support.every_type import save_tiny
from tests.support.families import save_family
from tests.support.in_process import DEVICES, WholeModel, make_config
from tests.support.oracle import (
    assert_same,
    assert_step_matches,
    gradients_of,
    load_model,
    make_rows,
    one_step,
    save_adapter,
    token_losses,
)
from tests.support.stored_formats import (
    FORMATS,
    INT4,
    PROJECTIONS,
    compressed,
    compressed_config,
    fp8,
    fp8_config,
    group,
    publish,
    publish_format,
    stacked,
    tensors_in,
)
from tests.support.tiny import SHAPE, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CPU, ROWS = torch.device("cpu"), make_rows((24, 9, 40))
ONE_OF_EACH_LIBRARY = ["FP8 by block", "MXFP4", "INT4 asymmetric"]
UP = "model.layers.2.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A format's checkpoints, and an adapter for them."""

    @cache
    def plain(family):
        folder = tmp_path_factory.mktemp(family)
        settings = {"target_modules": r".*language_model.*_proj"} if family == "mistral3" else {}
        if family == "gpt_oss":
            settings["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        model = save_family(folder / "model", family)
        return model, save_adapter(model, folder / "adapter", **settings)

    @cache
    def published(name):
        model, adapter = plain(FORMATS[name][0])
        return publish_format(name, model, tmp_path_factory.mktemp("format")), adapter

    return published


def frozen_bytes(layer):
    """By their storage, so that a view cannot hide a larger tensor."""
    tensors = [parameter for parameter in layer.parameters() if not parameter.requires_grad]
    for module in layer.modules():
        held = getattr(module, "stored", getattr(module, "weights", []))
        for weight in held if isinstance(held, list) else [held]:
            tensors += getattr(weight, "tensors", [])
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def bytes_on_disk(folder, layer):
    tensors = tensors_in(folder).items()
    return sum(tensor.nbytes for key, tensor in tensors if f"layers.{layer}." in key and "vision" not in key)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FORMATS)
def test_gradients_are_those_of_the_same_values_unpacked(name, device, published):
    checkpoint, adapter = published(name)
    reference = load_model(checkpoint.unpacked, adapter)
    whole = WholeModel(checkpoint.packed, device, init_adapter=adapter, activation_checkpointing=True)
    assert_same(whole.gradients(ROWS), gradients_of(reference, token_losses(reference, ROWS).mean()))


@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name][0] not in ("llama", "mistral3")])
def test_experts_in_groups_have_the_same_gradients(name, published, monkeypatch):
    monkeypatch.setattr(expert_kernels, "FEW_EXPERTS", 1)
    monkeypatch.setattr(expert_kernels.ExpertKernels, "of", lambda *_: expert_kernels.ExpertKernels())
    checkpoint, adapter = published(name)
    reference, whole = load_model(checkpoint.unpacked, adapter), WholeModel(checkpoint.packed, init_adapter=adapter)
    assert_same(whole.gradients(ROWS), gradients_of(reference, token_losses(reference, ROWS).mean()))
    assert {module.largest_group > 1 for module in whole.layers.modules() if type(module) is experts.Experts} == {True}


@pytest.mark.parametrize("name", ["MXFP8", "FP8 by tensor", "FP8 by channel", "compressed FP8 by tensor"])
def test_a_stack_expands_to_the_same_bits_as_its_matrices(name, published):
    weights = [layer.layer.mlp.up_proj.base_layer.stored for layer in WholeModel(published(name)[0].packed).layers[1:4]]
    chosen = stack_weights(iter(weights), 3)[torch.tensor([2, 0])]
    assert torch.equal(chosen.dequantize(), torch.stack([weights[2].dequantize(), weights[0].dequantize()]))


@pytest.mark.parametrize("name", FORMATS)
def test_memory_holds_the_bytes_on_disk_and_the_planner_knows_them_without_the_files(name, published, tmp_path):
    folder = published(name)[0].packed
    shutil.copy(folder / "config.json", tmp_path)
    layers = WholeModel(folder, model_weight_dtype="bfloat16").layers[1:-1]
    dry = DryModel(make_config(tmp_path), Hardware((Device(2**30),)))
    for index, layer in enumerate(layers):
        assert frozen_bytes(layer) == pytest.approx(bytes_on_disk(folder, index), rel=0.1)
        assert dry.weights[dry.kinds[index + 1]].frozen == pytest.approx(frozen_bytes(layer), rel=0.01)
    assert dry.passes(1, BatchShape.of_rows(1, 16)).backward_peak > 0


@pytest.mark.parametrize("name", FORMATS)
def test_in_bfloat16_each_value_is_rounded_once(name, published):
    checkpoint, _ = published(name)
    plain = load_model(checkpoint.unpacked, dtype=torch.bfloat16)
    source = PretrainedWeights(plain, str(checkpoint.packed), None, FORMATS[name][1])
    for key, expected in plain.state_dict().items():
        assert torch.equal(source.read(key), expected), key


@pytest.mark.parametrize("name", [*ONE_OF_EACH_LIBRARY, "FP8 by tensor", "INT4 of fused experts", "INT8"])
def test_a_merged_model_is_plain_and_has_the_adapters_logits(name, published, tmp_path):
    checkpoint, adapter = published(name)
    merge_adapter(adapter, tmp_path, base_location=checkpoint.packed, dtype=torch.float32)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert not [key for key in tensors_in(tmp_path) if "scale" in key or "weight_" in key]
    assert_same_logits(load_model(tmp_path), load_model(checkpoint.unpacked, adapter))


@pytest.mark.parametrize("name", ["FP8 with UE8M0 scales", "INT4", "INT8 packed, with the head and the embedding"])
def test_transformers_reads_the_same_values_from_the_test_checkpoints(name, published):
    checkpoint, _ = published(name)
    settings = FineGrainedFP8Config if name.startswith("FP8") else CompressedTensorsConfig
    stock = load_model(checkpoint.packed, quantization_config=settings(dequantize=True), dtype=torch.bfloat16)
    expected = load_model(checkpoint.unpacked, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close({key: stock.state_dict()[key] for key in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["nemotron_h", "llama4_text", "gpt2"])
def test_gateless_and_transposed_matrices_train_packed_and_merge(model_type, tmp_path):
    encoders = {r"experts\.\w+_proj$": stacked(fp8((16, 24))), r"(_proj|\.c_\w+)\.weight": fp8((16, 24))}
    checkpoint = publish(save_tiny(tmp_path / "plain", model_type), tmp_path, fp8_config([16, 24]), encoders)
    losses = export(checkpoint.packed, tmp_path / "adapter", load_in_4bit=True)
    merge_adapter(tmp_path / "adapter", tmp_path / "merged", dequantized=True, dtype=torch.float32)
    assert_has_losses(load_model(tmp_path / "merged"), losses)

    reference = load_model(checkpoint.unpacked, tmp_path / "adapter")
    whole = WholeModel(checkpoint.packed, init_adapter=tmp_path / "adapter")
    assert_same(whole.gradients(ROWS), gradients_of(reference, token_losses(reference, ROWS).mean()))
    prefix = whole.model.skeleton.layers_name.rpartition(".")[2]
    on_disk = sum(tensor.nbytes for key, tensor in tensors_in(checkpoint.packed).items() if f".{prefix}." in key)
    layers = WholeModel(checkpoint.packed, model_weight_dtype="bfloat16").layers[1:-1]
    assert frozen_bytes(layers) == pytest.approx(on_disk, rel=0.1)


def test_a_run_on_two_stages(published, tmp_path):
    checkpoint, adapter = published("compressed FP8 by block, with INT4 experts")
    run = one_step(tmp_path, checkpoint.packed, ROWS, init_adapter=adapter, pipeline_stages=2)
    assert_step_matches(run, load_model(checkpoint.unpacked, adapter), ROWS)
    assert "compressed-tensors weights stay packed" in run.output
    assert "split by their size" not in run.output


@pytest.mark.parametrize("name", ONE_OF_EACH_LIBRARY)
def test_requantizing_to_nf4(name, published):
    checkpoint, adapter = published(name)
    whole = WholeModel(checkpoint.packed, init_adapter=adapter, load_in_4bit=True)
    assert_same(whole.gradients(ROWS), expected_gradients(checkpoint.unpacked, adapter, four_bits()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ONE_OF_EACH_LIBRARY)
def test_offloaded_weights_stay_packed(name, device, published):
    checkpoint, adapter = published(name)
    resident = WholeModel(checkpoint.packed, device, init_adapter=adapter)
    offloaded = WholeModel(checkpoint.packed, device, init_adapter=adapter, offload_mlp_to_cpu=True)
    assert_same(offloaded.gradients(ROWS), resident.gradients(ROWS))
    assert any(isinstance(weight, HostWeight) for weight in stored_weights(offloaded))
    assert frozen_bytes(offloaded.layers) == frozen_bytes(resident.layers)


@pytest.mark.parametrize("name", ONE_OF_EACH_LIBRARY)
def test_a_full_fine_tune_and_zero_3_get_plain_parameters(name, published):
    checkpoint, _ = published(name)
    trained = WholeModel(checkpoint.packed, full_fine_tune=True).parameters
    expected = dict(load_model(checkpoint.unpacked).named_parameters())
    torch.testing.assert_close(trained, expected, rtol=0, atol=0)
    weights = stored_weights(WholeModel(checkpoint.packed, zero_stage=3))
    assert {type(weight) for weight in weights} == {torch.nn.Parameter}


@pytest.mark.parametrize("keys", [{}, {"load_in_4bit": True}, {"use_dora": True}], ids=str)
def test_merging_dequantized_gives_the_model_that_trained(keys, published, tmp_path):
    checkpoint, _ = published("INT4 in activation order" if "use_dora" in keys else "FP8 by block")
    expected = export(checkpoint.packed, tmp_path / "adapter", **keys)
    merge_adapter(tmp_path / "adapter", tmp_path / "merged", dequantized=True, dtype=torch.float32)
    assert_has_losses(load_model(tmp_path / "merged"), expected)


def test_a_merge_is_in_bfloat16_where_the_config_names_no_dtype(published, tmp_path):
    checkpoint, adapter = published("MXFP4")
    base = shutil.copytree(checkpoint.packed, tmp_path / "base")
    edit_json(base / "config.json", lambda config: config.pop("dtype"))
    merge_adapter(adapter, tmp_path / "merged", base_location=base)
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "merged").values()} == {torch.bfloat16}


def test_the_split_by_size_counts_packed_bytes(tmp_path):
    plain = [rf"re:model\.layers\.{index}\." for index in (0, 1)]
    settings = compressed_config(INT4, ignore=plain)
    AutoConfig.for_model("llama", **SHAPE | {"num_hidden_layers": 8}, quantization_config=settings).save_pretrained(
        tmp_path
    )
    config = make_config(tmp_path, pipeline_stages=2, model_weight_dtype="bfloat16", lora_rank=1)
    layout = split_by_size(config, open_model(config, torch.device("meta")), Hardware((Device(2**30),) * 2))
    assert layout.stage_layers == (2, 6)


def save_gateless(folder):
    shape = {"n_routed_experts": 4, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
    return save_tiny_model(folder, "nemotron_h", layers_block_type=["moe"], num_hidden_layers=1, **shape)


def save_transposed_on_disk(folder):
    text = SHAPE | {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "deepstack_visual_indexes": []}
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    )
    model.config.save_pretrained(folder)
    tensors = {key: t.mT.contiguous() if ".experts." in key else t for key, t in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("save", "encoders", "most_bytes"),
    [
        (save_gateless, {PROJECTIONS: fp8((24, 48))}, 1.1),
        (save_gateless, {r"experts\.1\.": None, PROJECTIONS: fp8((24, 48))}, 1.8),
        (save_transposed_on_disk, {r"\.experts\.": stacked(fp8((24, 48)))}, 1.1),
    ],
    ids=["without a gate", "one left plain", "transposed on disk"],
)
def test_other_layouts_of_experts(save, encoders, most_bytes, tmp_path):
    settings = fp8_config([24, 48])
    checkpoint = publish(save(tmp_path / "plain"), tmp_path, settings, encoders)
    reference = load_model(checkpoint.unpacked)
    source = PretrainedWeights(Skeleton(reference.config, torch.float32).model, str(checkpoint.packed), None, settings)
    loader = MatrixLoader(source, Quantizer(Quantization(), CPU, torch.float32), CPU, torch.float32)
    stacks = {name: stack for name, stack in reference.named_parameters() if ".experts." in name}
    assert len(stacks) == 2
    for name, stack in stacks.items():
        weights = list(loader.experts(name, is_transposed=False, is_offloaded=False))
        assert torch.equal(torch.stack([weight.dequantize() for weight in weights]), stack)
        assert sum(weight.nbytes for weight in weights) < most_bytes * stack.numel()


@pytest.mark.parametrize(("model_type", "is_transposed"), [("llama4_text", True), ("gemma4_text", False)])
def test_experts_that_the_quantizing_tool_took_apart(model_type, is_transposed, tmp_path):
    """Transformers saves these fused, but llm-compressor makes three linear layers of each."""

    def take_apart(tensors):
        for key in [key for key in tensors if key.endswith("experts.down_proj")]:
            prefix = key.removesuffix("down_proj")
            stacks = [tensors.pop(prefix + leaf) for leaf in ("gate_up_proj", "down_proj")]
            for expert, (gate_up, down) in enumerate(zip(*(s.mT if is_transposed else s for s in stacks), strict=True)):
                matrices = zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True)
                tensors |= {f"{prefix}{expert}.{kind}_proj.weight": matrix for kind, matrix in matrices}
        return tensors

    scheme = group("float-quantized", [r"re:.*\d\.(gate|up|down)_proj$"], type="float", strategy="channel")
    settings, plain = compressed_config(scheme), save_tiny(tmp_path / "plain", model_type)
    checkpoint = publish(plain, tmp_path, settings, {r"experts\.\d": compressed(scheme)}, rearrange=take_apart)
    skeleton = Skeleton(AutoConfig.from_pretrained(plain), torch.float32).model
    source = PretrainedWeights(skeleton, str(checkpoint.packed), None, settings)
    names = [name for name in skeleton.state_dict() if ".experts." in name]
    assert names
    read = {name: source.read(name) for name in names}
    expected = {key: tensor for key, tensor in tensors_in(checkpoint.unpacked).items() if ".experts." in key}
    torch.testing.assert_close(take_apart(dict(read)), expected, rtol=0, atol=0)
    for name, stack in read.items():
        weights = source.read_packed(name, is_transposed=is_transposed)
        assert torch.equal(torch.stack([each.dequantize() for each in weights]), stack.mT if is_transposed else stack)
        assert sum(weight.nbytes for weight in weights) < 1.1 * stack.numel()
        assert source.packed_bytes(name) == pytest.approx(sum(weight.nbytes for weight in weights), rel=0.05)


def test_targets_under_other_names_are_told_by_their_tensors(llama, tmp_path):
    int8 = group("pack-quantized", ["re:transformer.*"], num_bits=8, strategy="group", group_size=16)
    settings = compressed_config(INT4 | {"targets": ["re:decoder.*"]}, int8)
    checkpoint = publish(llama, tmp_path, settings, {"mlp": compressed(int8), PROJECTIONS: compressed(INT4)})
    assert torch.equal(WholeModel(checkpoint.packed).losses(ROWS), WholeModel(checkpoint.unpacked).losses(ROWS))


def test_the_fingerprint_follows_the_quantization_config(published, tmp_path):
    folder = shutil.copytree(published("FP8 by block")[0].packed, tmp_path / "model")
    before = model_fingerprint(open_model(make_config(folder), CPU))
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(weight_block_size=[24, 56]))
    assert model_fingerprint(open_model(make_config(folder), CPU)) != before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantized with gptq"),
        ({"quant_method": "awq", "bits": 4}, "quantized with awq"),
        ({"quant_method": "modelopt"}, "quantized with modelopt"),
        (fp8_config([128]), r"weight_block_size = \[128\]"),
        (compressed_config(INT4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed_config(INT4) | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed_config(INT4 | {"format": "nvfp4-pack-quantized"}), "'nvfp4-pack-quantized'"),
        (compressed_config(INT4 | {"format": "dense"}), "'dense'"),
        (compressed_config(group("pack-quantized", num_bits=3)), "3-bit int"),
        (compressed_config(group("pack-quantized", strategy="tensor_group", group_size=16)), "by tensor_group"),
        (compressed_config(group("pack-quantized", strategy="group")), "not valid for compressed-tensors"),
    ],
)
def test_what_cannot_be_read_is_refused_from_the_config_alone(settings, message, llama, adapter, tmp_path):
    config = json.loads((llama / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        open_model(make_config(tmp_path), CPU)
    with pytest.raises(UserError, match=message):
        merge_adapter(adapter, tmp_path / "merged", base_location=tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("MXFP8", lambda tensors: tensors.pop(f"{UP}_scale_inv"), f"values in {UP}, and no scales"),
        ("MXFP8", lambda tensors: tensors.update({f"{UP}_scale_inv": torch.ones(4, 2)}), f"{UP} has values of"),
        ("MXFP8", lambda tensors: tensors.update({f"{UP}_scale_2": torch.ones(1)}), f"has {UP}_scale_2"),
        ("INT4 in activation order", lambda tensors: tensors.pop(f"{UP}_g_idx"), "fit none of the config_groups"),
        ("INT4 in activation order", lambda tensors: tensors.pop(f"{UP}_zero_point"), "fit none"),
        ("INT4 in activation order", lambda tensors: tensors.pop(f"{UP}_scale"), f"lack {UP}"),
    ],
)
def test_tensors_that_do_not_fit_their_format_are_named(name, change, message, published, tmp_path):
    folder = shutil.copytree(published(name)[0].packed, tmp_path / "model")
    rewrite(folder / "model.safetensors", change)
    with pytest.raises(UserError, match=message):
        WholeModel(folder)


def test_scales_without_a_quantization_config_are_not_ignored(published, tmp_path):
    folder = shutil.copytree(published("FP8 by channel")[0].packed, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(UserError, match=r"no scales that its config\.json accounts for"):
        WholeModel(folder)
