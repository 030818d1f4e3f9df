"""What it means for a run that its checkpoint was saved quantized."""

import logging
from typing import Any

from lorapipe.config import Config
from lorapipe.config.schema.model import BitsAndBytes, Quantization
from lorapipe.errors import UserError

logger = logging.getLogger(__name__)


def quantization_for(config: Config, saved: dict[str, Any] | None) -> Quantization:
    """What the run quantizes, given the `quantization_config` of its checkpoint."""
    if not saved:
        return config.effective_quantization
    method = saved.get("quant_method", "bitsandbytes")
    if method == "mxfp4":
        logger.info("The checkpoint's MXFP4 experts are expanded as they load, and then quantized as the config says.")
        return config.effective_quantization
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
