"""Which matrices are quantized, and how."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState
from torch import Tensor

from lorapipe.config.schema.model import BitsAndBytes, Hqq, Quantization
from lorapipe.errors import UserError
from lorapipe.models.quantization.frozen import FourBitWeight, FrozenWeight, HqqWeight, Int8Weight, PlainWeight
from lorapipe.models.skeleton import aliases

logger = logging.getLogger(__name__)

PIECE = 2**20
"""Weights that are quantized to four bits at once."""


class Quantizer:
    def __init__(self, quantization: Quantization, device: torch.device, dtype: torch.dtype) -> None:
        self._bnb, self._hqq = quantization.bnb, quantization.hqq
        self._device, self._dtype = device, dtype

    def applies_to(self, module_name: str) -> bool:
        if self._bnb:
            return not _is_named(module_name, self._bnb.llm_int8_skip_modules)
        return self._hqq is not None and not _is_named(module_name, self._hqq.skip_modules)

    def quantize(self, module_name: str, matrix: Tensor) -> FrozenWeight:
        """The matrix on the device, quantized if the config says so of this module."""
        matrix = matrix.to(self._device, self._dtype, copy=True, memory_format=torch.contiguous_format)
        if self._bnb and self.applies_to(module_name):
            return self._with_bnb(matrix, self._bnb)
        if self._hqq and self.applies_to(module_name):
            return self._with_hqq(module_name, matrix, self._hqq)
        return PlainWeight(matrix)

    def adopt(self, parts: dict[str, Tensor]) -> FrozenWeight:
        """A matrix that bitsandbytes quantized before it was saved, from its tensors by suffix."""
        settings = self._bnb or BitsAndBytes()
        parts = dict(parts)
        stored = parts.pop("weight").to(self._device, copy=True)
        if "SCB" in parts:
            return Int8Weight(stored, parts["SCB"].to(self._device), settings.llm_int8_threshold, self._dtype)
        state = QuantState.from_dict({name: part.clone() for name, part in parts.items()}, device=self._device)
        state.dtype = self._compute_dtype(settings.bnb_4bit_compute_dtype)
        return FourBitWeight(stored, state)

    def _with_bnb(self, matrix: Tensor, settings: BitsAndBytes) -> FrozenWeight:
        if settings.bits == 8:
            integers, row_maxima, _ = bnb.functional.int8_vectorwise_quant(matrix.half())
            return Int8Weight(integers, row_maxima, settings.llm_int8_threshold, self._dtype)
        quantize = partial(
            bnb.functional.quantize_4bit,
            quant_type=settings.bnb_4bit_quant_type,
            compress_statistics=settings.bnb_4bit_use_double_quant,
            quant_storage=getattr(torch, settings.bnb_4bit_quant_storage),
        )
        # Double quantization centres the scales on the mean of them all.
        in_one_go = settings.bnb_4bit_use_double_quant or matrix.numel() <= PIECE
        packed, state = quantize(matrix) if in_one_go else _piece_by_piece(quantize, matrix)
        state.dtype = self._compute_dtype(settings.bnb_4bit_compute_dtype)
        return FourBitWeight(packed, state)

    def _with_hqq(self, module_name: str, matrix: Tensor, table: Hqq) -> FrozenWeight:
        from hqq.core import quantize as hqq  # Slow to import, and most runs never need it.

        chosen = hqq_settings(table, module_name)
        check_hqq_shape(chosen, module_name, matrix.shape)
        arguments = hqq.BaseQuantizeConfig(**chosen)["weight_quant_params"]
        # The search for better zero points reads values, which a meta tensor lacks.
        arguments["optimize"] &= not matrix.is_meta
        dtype = self._compute_dtype(table.compute_dtype)
        packed, meta = hqq.Quantizer.quantize(matrix, device=str(self._device), compute_dtype=dtype, **arguments)
        meta |= {"compute_dtype": dtype, "scale": meta["scale"].to(dtype), "zero": meta["zero"].to(dtype)}
        return HqqWeight(packed, meta)

    def check(self, module_name: str, shape: torch.Size) -> None:
        """Refuse, before any weight loads, a matrix that cannot be quantized as asked."""
        if self._hqq and self.applies_to(module_name):
            check_hqq_shape(hqq_settings(self._hqq, module_name), module_name, shape)

    def _compute_dtype(self, name: str | None) -> torch.dtype:
        return getattr(torch, name) if name else self._dtype


def _piece_by_piece(quantize: Callable[[Tensor], Any], matrix: Tensor) -> tuple[Tensor, QuantState]:
    """The same result, as blocks are independent. On a CPU bitsandbytes makes several float32 copies of its input."""
    packed, states = zip(*map(quantize, matrix.flatten().split(PIECE)), strict=True)
    state = states[0]
    state.absmax, state.shape = torch.cat([each.absmax for each in states]), matrix.shape
    return torch.cat(packed), state


def hqq_settings(table: Hqq, module_name: str) -> dict[str, Any]:
    keys = {"nbits", "group_size", "axis", "view_as_float"}
    settings = table.model_dump(include=keys)
    for substring, overrides in table.dynamic_config.items():
        if any(substring in alias for alias in aliases(module_name)):
            settings |= overrides.model_dump(include=keys, exclude_unset=True)
    return settings


def check_hqq_shape(settings: dict[str, Any], module_name: str, shape: torch.Size) -> None:
    if shape.numel() % settings["group_size"]:
        raise UserError(
            f"[quantization.hqq] group_size = {settings['group_size']} does not divide the {shape.numel()} weights of "
            f"{module_name}. Choose a group size that does, or add the module to skip_modules."
        )


def _is_named(module_name: str, patterns: tuple[str, ...]) -> bool:
    return any(f".{pattern}." in f".{alias}." for alias in aliases(module_name) for pattern in patterns)
