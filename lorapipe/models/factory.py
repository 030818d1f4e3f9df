"""From a config to the pipe class for its model."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from lorapipe.config import Config
from lorapipe.config.schema.model import BitsAndBytes, Quantization
from lorapipe.core.pretrained import read_model_config
from lorapipe.errors import UserError
from lorapipe.models.architectures import MULTIMODAL_TYPES
from lorapipe.models.pipe import ARCHITECTURES, CausalLMPipe

logger = logging.getLogger(__name__)


def check_model(config: Config) -> None:
    """Refuse an unknown architecture, before the data is tokenized for it."""
    _pipe_class(config, read_model_config(config.model, config.revision))


def open_model(
    config: Config,
    device: torch.device,
    *,
    tokenizer_size: int = 0,
    longest_sequence: int = 0,
    special_tokens: Mapping[int, str] | None = None,
) -> CausalLMPipe:
    model_config = read_model_config(config.model, config.revision)
    pipe_class = _pipe_class(config, model_config)
    saved = vars(model_config).pop("quantization_config", None)
    return pipe_class(
        config,
        model_config,
        device,
        quantization=_saved_quantization(config, saved) if saved else None,
        tokenizer_size=tokenizer_size,
        longest_sequence=longest_sequence,
        special_tokens=special_tokens,
    )


def _pipe_class(config: Config, model_config: PreTrainedConfig) -> type[CausalLMPipe]:
    text_type = model_config.get_text_config().model_type
    if text_type not in ARCHITECTURES or model_config.model_type not in (text_type, *MULTIMODAL_TYPES):
        raise UserError(
            f"model = '{config.model}' is of the type '{model_config.model_type}', which lorapipe does not know. "
            f"It knows {', '.join(sorted({*ARCHITECTURES, *MULTIMODAL_TYPES}))}. docs/python.md shows how to add one."
        )
    return ARCHITECTURES[text_type]


def _saved_quantization(config: Config, saved: dict[str, Any]) -> Quantization | None:
    method = saved.get("quant_method", "bitsandbytes")
    if method == "mxfp4":
        logger.info("The checkpoint's MXFP4 experts are expanded as they load, and then quantized as the config says.")
        return None
    if method != "bitsandbytes":
        raise UserError(
            f"model = '{config.model}' was quantized with {method}, which lorapipe cannot read. "
            "Use the original weights, with [quantization.bnb] or [quantization.hqq]."
        )
    if config.full_fine_tune or config.quantization.hqq or config.zero_stage == 3:
        raise UserError(
            f"model = '{config.model}' is already quantized with bitsandbytes, so it cannot be used with "
            "full_fine_tune, [quantization.hqq] or zero_stage = 3. Use the original weights."
        )
    # What it left unquantized stays so; experts saved one by one are joined and quantized again as they were.
    asked = config.bnb or BitsAndBytes()
    kept = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
    settings = asked.model_copy(update={key: saved[key] for key in kept if key in saved})
    if config.bnb and any(getattr(settings, key) != getattr(asked, key) for key in ("bits", *kept[2:])):
        logger.warning("The model is already quantized, so its own settings apply instead of [quantization.bnb].")
    return Quantization(bnb=settings)
