"""From a config to the pipe class for its model."""

from collections.abc import Mapping

import torch
from transformers import PreTrainedConfig

from lorapipe.config import Config
from lorapipe.core.pretrained import read_model_config
from lorapipe.models.architectures import AutoForCausalLMPipe
from lorapipe.models.features import Proof
from lorapipe.models.pipe import ARCHITECTURES, CausalLMPipe


def check_model(config: Config) -> Proof:
    """Refuse a model that cannot be trained exactly, before the data is tokenized for it."""
    model_config = read_model_config(config.model, config.revision)
    return _pipe_class(model_config).prove(config, model_config)


def open_model(
    config: Config,
    device: torch.device,
    *,
    tokenizer_size: int = 0,
    longest_sequence: int = 0,
    special_tokens: Mapping[int, str] | None = None,
    proof: Proof | None = None,
) -> CausalLMPipe:
    model_config = read_model_config(config.model, config.revision)
    return _pipe_class(model_config)(
        config,
        model_config,
        device,
        tokenizer_size=tokenizer_size,
        longest_sequence=longest_sequence,
        special_tokens=special_tokens,
        proof=proof,
    )


def _pipe_class(model_config: PreTrainedConfig) -> type[CausalLMPipe]:
    return ARCHITECTURES.get(model_config.get_text_config().model_type, AutoForCausalLMPipe)
