"""Rotary positions: the config's changes to them, and their tables where those depend on a row's length."""

import copy
import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import PreTrainedConfig

from lorapipe.config.schema.model import ContextKeys
from lorapipe.core.token_batch import TokenBatch
from lorapipe.core.transfer import to_device
from lorapipe.errors import UserError
from lorapipe.models.skeleton import Part, Skeleton, UnsupportedModelError
from lorapipe.models.views import view

logger = logging.getLogger(__name__)

_CONTEXT = "max_position_embeddings"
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
    """Write the config's rope and context length into the model's config, in the form that Transformers reads."""
    parameters = global_rope_parameters(text_config)
    if (keys.rope_theta or keys.rope_scaling) and "rope_type" not in parameters:
        raise UserError(
            f"rope_theta and [rope_scaling] do not apply: a {text_config.model_type} model has no rotary positions "
            "that they could change."
        )
    if keys.rope_scaling and (parameters["rope_type"] == "proportional" or not hasattr(text_config, _CONTEXT)):
        raise UserError(f"[rope_scaling] cannot be applied to the positions of a {text_config.model_type} model.")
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


def global_rope_parameters(text_config: PreTrainedConfig) -> dict[str, Any]:
    """Where each layer type has its own, those of the layers that see the whole row: the others never reach far."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    return parameters.get("full_attention") or parameters


class Rope:
    """Transformers' dynamic kinds keep state between calls, and follow the longest row of a batch. For those, each row
    gets its tables from a new rotary module of the model's own class, on the host."""

    def __init__(self, skeleton: Skeleton, *, is_dynamic_yarn: bool = False) -> None:
        self._config, self._is_dynamic_yarn = skeleton.decoder.config, is_dynamic_yarn
        self._parameters = global_rope_parameters(self._config)
        self._name = f"{skeleton.decoder_name}.rotary_emb"
        self._rotary: Any = getattr(skeleton.decoder, "rotary_emb", None)
        self._is_dynamic = is_dynamic_yarn or self._parameters.get("rope_type") in ("dynamic", "longrope")
        if self._is_dynamic and self._rotary is None:
            raise UnsupportedModelError("its layers scale their rotary positions by the longest row of a batch")

    def is_fixed_up_to(self, length: int) -> bool:
        """Whether all rows up to this long have the same frequencies."""
        if not self._is_dynamic:
            return True
        if self._parameters["rope_type"] == "dynamic":
            return length <= self._config.max_position_embeddings
        return length <= self._parameters["original_max_position_embeddings"]

    @property
    def restart_length(self) -> int | None:
        """A growing row of this length gets other frequencies all at once, so its cached keys are of no more use."""
        is_longrope = self._parameters.get("rope_type") == "longrope"
        return self._parameters["original_max_position_embeddings"] + 1 if is_longrope else None

    def stand_in(self, batch: TokenBatch) -> dict[str, Part]:
        """The part to put in place of the model's rotary module for this batch, if one is needed."""
        if not self._is_dynamic:
            return {}
        return {self._name: view(self._rotary, forward=partial(self._tables, batch))}

    def _tables(self, batch: TokenBatch, like: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        lengths, positions = batch.span_lengths.tolist(), batch.position_ids
        sizes = batch.spans.query_lengths.tolist()
        if self.is_fixed_up_to(max(lengths)):
            lengths, sizes = [max(lengths)], [positions.numel()]
        rows = []
        for length, own in zip(lengths, positions.flatten().split(sizes), strict=True):
            rotary = type(self._rotary)(self._config_for(length))
            tables = rotary(torch.empty(0, dtype=like.dtype), torch.arange(length)[None], *args, **kwargs)
            rows.append(tree_map(lambda table, own=own: to_device(table[0], batch.device)[own], tables))
        return tree_map(lambda *tables: torch.cat(tables).unflatten(0, positions.shape), *rows)

    def _config_for(self, length: int) -> PreTrainedConfig:
        if not self._is_dynamic_yarn:
            return self._config
        config = copy.deepcopy(self._config)
        parameters = global_rope_parameters(config)
        parameters["factor"] = max(1.0, length / parameters["original_max_position_embeddings"])
        return config
