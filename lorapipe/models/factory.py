"""From a config to the pipe class for its model."""

from collections.abc import Mapping

import torch
from transformers import PreTrainedConfig

from lorapipe.config import Config
from lorapipe.core.pretrained import read_model_config
from lorapipe.errors import UserError
from lorapipe.models.architectures import MULTIMODAL_TYPES
from lorapipe.models.pipe import ARCHITECTURES, CausalLMPipe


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
    return pipe_class(
        config,
        model_config,
        device,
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
