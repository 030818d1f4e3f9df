"""Quantized checkpoints laid out as their makers publish them, each beside a plain one with the same values.

An encoder takes a matrix. It gives the tensors to store by the endings of their keys, and the values
that those stand for, which it works out by plain arithmetic.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTIONS = r"layers\..*(proj\w*|\.w\d)(\.weight)?$(?<!_bias)"


@dataclass(frozen=True)
class Checkpoint:
    packed: Path
    unpacked: Path


def tensors_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def publish(plain, folder, settings, encoders, *, in_text_config=False, rearrange=dict):
    """`encoders` are by a pattern for the keys, and the first that matches counts. All else becomes bfloat16."""
    packed, unpacked = {}, {}
    torch.manual_seed(0)
    for key, tensor in sorted(rearrange(tensors_in(plain)).items()):
        encode = next((encode for pattern, encode in encoders.items() if re.search(pattern, key)), None)
        if encode is None or tensor.ndim < 2 or not tensor.is_floating_point():
            packed[key] = tensor.bfloat16() if tensor.is_floating_point() else tensor
            unpacked[key] = packed[key].to(tensor.dtype)
            continue
        parts, unpacked[key] = encode(tensor)
        packed |= {key + end if end[:1] != "." else key.removesuffix(".weight") + end: p for end, p in parts.items()}

    checkpoint = Checkpoint(folder / "packed", folder / "unpacked")
    for target, tensors in ((checkpoint.packed, packed), (checkpoint.unpacked, unpacked)):
        shutil.copytree(plain, target, ignore=shutil.ignore_patterns("*.safetensors*"))
        tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
        save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((plain / "config.json").read_text()) | {"dtype": "bfloat16"}
    (config["text_config"] if in_text_config else config)["quantization_config"] = settings
    (checkpoint.packed / "config.json").write_text(json.dumps(config))
    return checkpoint


def by_block(reduce, matrix, block):
    rows = matrix.split(block[0] or len(matrix))
    return torch.tensor([[reduce(tile) for tile in row.split(block[1] or row.shape[1], dim=1)] for row in rows])


def spread(grid, block, shape):
    rows, columns = (torch.arange(size) // (step or size) for size, step in zip(shape, block, strict=True))
    return grid.float()[rows][:, columns]


def stacked(encode):
    """For a 3-D tensor of experts."""

    def encode_each(stack):
        parts, values = zip(*map(encode, stack), strict=True)
        return {end: torch.stack([own[end] for own in parts]) for end in parts[0]}, torch.stack(values)

    return encode_each


def fp8(block, *, ending="_scale_inv", scale_dtype=torch.float32, beside=None):
    """None in `block` is the whole side."""

    def encode(matrix):
        scales = by_block(lambda tile: tile.abs().max() / 400, matrix, block)
        if scale_dtype in (torch.float8_e8m0fnu, torch.uint8):
            scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
        else:
            scales = scales.to(scale_dtype)
        each = spread(scales, block, matrix.shape)
        values = (matrix / each).to(torch.float8_e4m3fn)
        scales = scales.view(scale_dtype).squeeze() if block == (None, None) else scales.view(scale_dtype)
        return {"": values, ending: scales, **({beside: torch.tensor(0.02)} if beside else {})}, values.float() * each

    return encode


def fp4(matrix):
    """Two codes a byte with the first in the low bits, the exponents of blocks of 32, and the values."""
    codes, exponents = torch.randint(16, matrix.shape), torch.randint(120, 123, (len(matrix), matrix.shape[1] // 32))
    values = E2M1[codes] * spread(2.0 ** (exponents - 127), (1, 32), matrix.shape)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), exponents.byte(), values


def mxfp4(matrix):
    codes, exponents, values = fp4(matrix.mT)
    return {"_blocks": codes.unflatten(1, (-1, 16)), "_scales": exponents}, values.mT


def deepseek_fp4(matrix):
    codes, exponents, values = fp4(matrix)
    return {"": codes.view(torch.int8), ".scale": exponents.view(torch.float8_e8m0fnu)}, values


def group(stored_as, targets=("Linear",), **weights):
    return {"targets": list(targets), "format": stored_as, "weights": weights}


def compressed_config(*groups, ignore=("lm_head", r"re:.*\.gate$")):
    formats = {each["format"] for each in groups}
    # Only recent versions of the library give each group its format.
    own = groups if len(formats) > 1 else [{**each, "format": None} for each in groups]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(formats) > 1 else groups[0]["format"],
        "config_groups": {f"group_{index}": each for index, each in enumerate(own)},
        "ignore": list(ignore),
    }


def compressed(config_group, *, beside=None):
    """Packed by the library itself."""
    weights = dict(config_group["weights"])
    is_shuffled = weights.pop("actorder", None) == "group"
    scheme = QuantizationScheme(**config_group | {"weights": weights})
    settings = scheme.weights
    block = settings.block_structure or (None if settings.strategy == "tensor" else 1, settings.group_size)
    limit = 400 if settings.type == "float" else 2 ** (settings.num_bits - 1) - 1

    def encode(matrix):
        scales = by_block(lambda tile: tile.abs().max() / limit, matrix, block).bfloat16()
        zero_points = torch.randint(-2, 3, scales.shape, dtype=torch.int8) * (not settings.symmetric)
        each, shift = (spread(grid, block, matrix.shape) for grid in (scales, zero_points))
        codes = (matrix / each + shift).clamp(-limit, limit)
        codes = codes.to(torch.float8_e4m3fn).float() if settings.type == "float" else codes.round()
        values, extra = (codes - shift) * each, {beside: torch.tensor([0.02])} if beside else {}
        state = {"weight": values, "weight_scale": scales, "weight_zero_point": zero_points}
        if is_shuffled:
            # The library has stopped writing these, but it packs the shuffled codes as it would any.
            order = torch.randperm(matrix.shape[1])
            state["weight"], values = (codes[:, order] - shift) * each, values[:, order]
            extra["_g_idx"] = (order // settings.group_size).int()
        if settings.strategy == "tensor":
            state |= {name: state[name].flatten() for name in ("weight_scale", "weight_zero_point")}
        parts = BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)
        return {name.removeprefix("weight"): part for name, part in parts.items()} | extra, values

    return encode


def _compressed(family, config_group, beside=None):
    return family, compressed_config(config_group), {PROJECTIONS: compressed(config_group, beside=beside)}


def fp8_config(block, **settings):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block, **settings}


def fuse_experts(tensors):
    """Qwen3's, from one by one to two 3-D tensors a layer."""
    for key in [key for key in tensors if key.endswith("experts.0.down_proj.weight")]:
        prefix = key.removesuffix("0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{expert}.{name}_proj.weight") for expert in range(4)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}down_proj": down}
    return tensors


INT4 = group("pack-quantized", num_bits=4, strategy="group", group_size=32)
_INT4_EXPERTS = INT4 | {"targets": [r"re:.*experts\..*"]}
_FP8_BLOCKS = group("float-quantized", type="float", strategy="block", block_structure=[24, 48])
_INT8_EVERYWHERE = group("pack-quantized", ("Linear", "Embedding"), num_bits=8, strategy="channel", symmetric=False)
_FUSED, _UE8M0 = r"experts\.\w+_proj$", torch.float8_e8m0fnu

FORMATS = {
    "FP8 by block": (
        "qwen3_moe",
        fp8_config([24, 48], modules_to_not_convert=["lm_head", "model.layers.2.self_attn", "mlp.gate"]),
        {r"layers\.2\.self_attn": None, PROJECTIONS: fp8((24, 48))},
    ),
    "FP8 with UE8M0 scales": (
        "mixtral",
        fp8_config([32, 32], scale_fmt="ue8m0"),
        {PROJECTIONS: fp8((32, 32), scale_dtype=_UE8M0)},
    ),
    "FP8 with FP4 experts": (
        "qwen3_moe",
        fp8_config([32, 32], scale_fmt="ue8m0", expert_dtype="fp4"),
        {r"experts\.": deepseek_fp4, PROJECTIONS: fp8((32, 32), ending=".scale", scale_dtype=_UE8M0)},
    ),
    "MXFP8": ("llama", {"quant_method": "mxfp8"}, {PROJECTIONS: fp8((1, 32), scale_dtype=torch.uint8)}),
    "FP8 by tensor": (
        "mistral3",
        fp8_config(None, activation_scheme="static", modules_to_not_convert=["model.vision_tower", "lm_head"]),
        {
            "vision_tower": None,
            PROJECTIONS: fp8((None, None), scale_dtype=torch.bfloat16, beside=".activation_scale"),
        },
    ),
    "FP8 by channel": (
        "llama",
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["self_attn", "lm_head"]},
        {r"mlp\..*weight": fp8((1, None), ending="_scale")},
    ),
    "FP8 of fused experts": (
        "qwen3_moe",
        fp8_config([24, 48]),
        {_FUSED: stacked(fp8((24, 48))), PROJECTIONS: fp8((24, 48))},
    ),
    "FP8 of transposed experts": (
        "gpt_oss",
        fp8_config(None),
        {_FUSED: stacked(fp8((None, None), beside="_activation_scale")), PROJECTIONS: fp8((None, None))},
    ),
    "MXFP4": (
        "gpt_oss",
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
        {_FUSED: stacked(mxfp4)},
    ),
    "INT4": _compressed("mixtral", INT4),
    "INT4 asymmetric": _compressed("qwen3_moe", INT4 | {"weights": INT4["weights"] | {"symmetric": False}}),
    "INT4 in activation order": _compressed(
        "llama", INT4 | {"weights": INT4["weights"] | {"symmetric": False, "actorder": "group"}}
    ),
    "INT4 of fused experts": (
        "qwen3_moe",
        compressed_config(_INT4_EXPERTS),
        {_FUSED: lambda stack: _as_module(*stacked(compressed(INT4))(stack))},
    ),
    "INT8": _compressed("mixtral", group("int-quantized", strategy="channel"), ".input_scale"),
    "INT8 packed, with the head and the embedding": (
        "llama",
        compressed_config(_INT8_EVERYWHERE, ignore=()),
        {r"\.weight": compressed(_INT8_EVERYWHERE)},
    ),
    "compressed FP8 by tensor": _compressed("llama", group("float-quantized", type="float"), ".input_scale"),
    "compressed FP8 by channel": _compressed("mixtral", group("float-quantized", type="float", strategy="channel")),
    "compressed FP8 by block, with INT4 experts": (
        "qwen3_moe",
        compressed_config(_FP8_BLOCKS, _INT4_EXPERTS, ignore=["lm_head", r"re:model\.layers\.2\..*"]),
        {r"layers\.2\.": None, r"experts\.": compressed(INT4), PROJECTIONS: compressed(_FP8_BLOCKS)},
    ),
}


def _as_module(parts, values):
    return {f".weight{ending}": part for ending, part in parts.items()}, values


def publish_format(name, plain, folder):
    """`plain` is a model of the family that `FORMATS` names."""
    family, settings, encoders = FORMATS[name]
    rearrange = fuse_experts if "fused" in name else dict
    return publish(plain, folder, settings, encoders, in_text_config=family == "mistral3", rearrange=rearrange)
