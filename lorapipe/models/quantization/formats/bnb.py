"""Matrices that bitsandbytes saved. `Quantizer.adopt` holds them as it would its own."""

from collections import defaultdict
from collections.abc import Collection

import bitsandbytes as bnb
from torch import Tensor

from lorapipe.models.quantization.frozen import dequantize_4bit


def find_parts(keys: Collection[str]) -> dict[str, dict[str, str]]:
    """For each quantized matrix, its own key and those of its scales and settings, by suffix."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        module, separator, suffix = key.partition(".weight.")
        if not separator and key.endswith(".SCB"):
            module, separator, suffix = key.rpartition(".")
        # Weight normalization has keys like these too, but no weight beside them.
        if separator and f"{module}.weight" in keys:
            found[f"{module}.weight"] |= {"weight": f"{module}.weight", suffix: key}
    return dict(found)


def dequantize(parts: dict[str, Tensor]) -> Tensor:
    parts = dict(parts)
    stored = parts.pop("weight")
    if "SCB" in parts:
        return bnb.functional.int8_vectorwise_dequant(stored, parts["SCB"])
    state = bnb.functional.QuantState.from_dict(parts, device=stored.device)
    return dequantize_4bit(stored, state)
