"""What it means for a run that its checkpoint was saved quantized."""

import logging
from typing import Any

from transformers import PreTrainedConfig

from lorapipe.config import Config
from lorapipe.config.schema.model import BitsAndBytes, Quantization
from lorapipe.errors import UserError
from lorapipe.models.quantization.formats.base import StoredFormat, UnreadableFormat
from lorapipe.models.quantization.formats.fp8 import Fp8
from lorapipe.models.quantization.formats.mxfp4 import Mxfp4

logger = logging.getLogger(__name__)


def pop_saved_quantization(model_config: PreTrainedConfig) -> dict[str, Any] | None:
    """Take the `quantization_config` out. A multimodal checkpoint may have it in its `text_config`."""
    configs = (model_config, model_config.get_text_config())
    own, of_text = (vars(config).pop("quantization_config", None) for config in configs)
    return own or of_text


def stored_format(model: str, saved: dict[str, Any] | None) -> StoredFormat | None:
    """None for plain weights and for those of bitsandbytes. Refuses what cannot be read exactly."""
    method = (saved or {}).get("quant_method", "bitsandbytes")
    if not saved or method == "bitsandbytes":
        return None
    try:
        if method == "mxfp4":
            return Mxfp4()
        if method in ("fp8", "mxfp8", "fbgemm_fp8"):
            return Fp8(saved)
        if method == "compressed-tensors":
            from lorapipe.models.quantization.formats.compressed import CompressedTensors  # Most runs never need it.

            return CompressedTensors(saved)
    except UnreadableFormat as error:
        raise unreadable(model, f"{method} and {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"model = '{model}': its quantization_config is not valid for {method}: {error}") from error
    raise unreadable(model, method)


def unreadable(model: str, variant: str) -> UserError:
    return UserError(
        f"model = '{model}' was quantized with {variant}, which lorapipe cannot read. Use the original weights: "
        "train with [quantization.bnb] or [quantization.hqq], and merge with --base."
    )


def stays_packed(config: Config) -> bool:
    """Weights that train, or that ZeRO-3 shards, must be plain parameters."""
    return not config.full_fine_tune and config.zero_stage < 3


def quantization_for(config: Config, saved: dict[str, Any] | None) -> Quantization:
    """What the run quantizes, given the `quantization_config` of its checkpoint."""
    if not saved:
        return config.effective_quantization
    if stored := stored_format(config.model, saved):
        if config.is_quantized:
            fate = "are quantized again as the config says"
        else:
            fate = "stay packed in memory" if stays_packed(config) else "are expanded as they load"
        logger.info("The checkpoint's %s weights %s.", stored.name, fate)
        return config.effective_quantization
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
