"""Rotary positions: the config's changes to them, and their tables for a micro-batch."""

import copy
import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lorapipe.config.schema.model import ContextKeys
from lorapipe.core.token_batch import TokenBatch

logger = logging.getLogger(__name__)

_SCALING_KEYS = {
    "type",
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "mscale",
    "mscale_all_dim",
    "low_freq_factor",
    "high_freq_factor",
    "short_factor",
    "long_factor",
}


def apply_context_keys(text_config: PreTrainedConfig, keys: ContextKeys) -> None:
    """Write the config's rope and window into the model's, in the form that Transformers reads."""
    parameters = _global_rope_parameters(text_config)
    if keys.rope_theta:
        parameters["rope_theta"] = keys.rope_theta
    if scaling := keys.rope_scaling:
        if parameters["rope_type"] != "default":
            logger.warning("[rope_scaling] replaces the model's own '%s' scaling.", parameters["rope_type"])
        original = scaling.original_max_position_embeddings or text_config.max_position_embeddings
        for key in _SCALING_KEYS:
            parameters.pop(key, None)
        parameters.update(rope_type=scaling.type.removeprefix("dynamic-"), factor=scaling.factor)
        if parameters["rope_type"] == "yarn":
            parameters["original_max_position_embeddings"] = original
        is_dynamic = scaling.type.startswith("dynamic")
        text_config.max_position_embeddings = original if is_dynamic else round(scaling.factor * original)
        if scaling.type == "dynamic-yarn":
            logger.warning(
                "Transformers has no dynamic YaRN and cannot reproduce it. Exports record plain YaRN with factor %g, "
                "which is the same only for rows of %d tokens.",
                scaling.factor,
                scaling.factor * original,
            )
    if keys.max_position_embeddings:
        text_config.max_position_embeddings = keys.max_position_embeddings


def _global_rope_parameters(text_config: PreTrainedConfig) -> dict[str, Any]:
    """Where each layer type has its own, those of the layers that see the whole row: the others never reach far."""
    parameters = text_config.rope_parameters
    return parameters.get("full_attention", parameters)


class Rope:
    """Tables from the model's own rotary module. It runs on the host and is built anew for each length, because
    Transformers' dynamic kinds keep state between calls, and read the longest row from the device."""

    def __init__(
        self, rotary_class: type[nn.Module], text_config: PreTrainedConfig, keys: ContextKeys, dtype: torch.dtype
    ) -> None:
        self._rotary_class, self._config, self._dtype = rotary_class, text_config, dtype
        self._is_dynamic_yarn = keys.rope_scaling is not None and keys.rope_scaling.type == "dynamic-yarn"
        self._has_layer_types = "rope_type" not in text_config.rope_parameters
        self._fixed: dict[str | None, tuple[Tensor, Tensor]] = {}
        self._layer_types = dict.fromkeys(getattr(text_config, "layer_types", None) or [None])

    def is_fixed_up_to(self, length: int) -> bool:
        """Whether all rows up to this long have the same frequencies."""
        parameters = _global_rope_parameters(self._config)
        if self._is_dynamic_yarn or parameters["rope_type"] == "longrope":
            return length <= parameters["original_max_position_embeddings"]
        return parameters["rope_type"] != "dynamic" or length <= self._config.max_position_embeddings

    def tables(self, batch: TokenBatch) -> dict[str | None, tuple[Tensor, Tensor]]:
        """The cosines and the sines for each type of layer."""
        if self._has_layer_types:
            return {layer_type: self._for_batch(batch, layer_type) for layer_type in self._layer_types}
        return dict.fromkeys(self._layer_types, self._for_batch(batch, None))

    def _for_batch(self, batch: TokenBatch, kind: str | None) -> tuple[Tensor, Tensor]:
        lengths, positions = batch.span_lengths.tolist(), batch.position_ids
        longest = max(lengths)
        if self.is_fixed_up_to(longest):
            if kind not in self._fixed or len(self._fixed[kind][0]) < longest:
                self._fixed[kind] = self._for_length(longest, kind, batch.device)
            cos, sin = self._fixed[kind]
            return cos[positions], sin[positions]
        spans = zip(lengths, positions.flatten().split(batch.spans.query_lengths.tolist()), strict=True)
        rows = [[table[own] for table in self._for_length(length, kind, batch.device)] for length, own in spans]
        cos, sin = (torch.cat(tables).unflatten(0, positions.shape) for tables in zip(*rows, strict=True))
        return cos, sin

    def _for_length(self, length: int, kind: str | None, device: torch.device) -> tuple[Tensor, Tensor]:
        config = self._config
        if self._is_dynamic_yarn:
            config = copy.deepcopy(config)
            parameters = _global_rope_parameters(config)
            parameters["factor"] = max(1.0, length / parameters["original_max_position_embeddings"])
        like = torch.empty(0, dtype=self._dtype)
        cos, sin = self._rotary_class(config)(like, torch.arange(length)[None], *([kind] if kind else []))
        return cos[0].to(device, non_blocking=True), sin[0].to(device, non_blocking=True)
