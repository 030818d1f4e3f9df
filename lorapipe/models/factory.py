"""From a config to the pipe class for its model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedConfig

from lorapipe.config import Config
from lorapipe.core.capabilities import Capabilities
from lorapipe.core.pretrained import read_model_config
from lorapipe.distributed.logging_setup import without_repeats
from lorapipe.errors import UserError
from lorapipe.models.architectures import AutoForCausalLMPipe
from lorapipe.models.fast_paths import FastPaths
from lorapipe.models.features import Proof
from lorapipe.models.pipe import ARCHITECTURES, CausalLMPipe
from lorapipe.models.skeleton import UnsupportedModelError


def check_model(config: Config) -> Proof:
    """Refuse a model that cannot be trained exactly, before the data is tokenized for it."""
    model_config = read_model_config(config.model, config.revision)
    with _explaining_refusal(config, model_config):
        return _pipe_class(model_config).prove(config, model_config)


def open_model(
    config: Config,
    device: torch.device,
    *,
    tokenizer_size: int = 0,
    longest_sequence: int = 0,
    special_tokens: Mapping[int, str] | None = None,
    label_tokens: Collection[int] | None = None,
    proof: Proof | None = None,
    capabilities: Capabilities | None = None,
    fast_paths: FastPaths | None = None,
) -> CausalLMPipe:
    model_config = read_model_config(config.model, config.revision)
    with _explaining_refusal(config, model_config):
        return _pipe_class(model_config)(
            config,
            model_config,
            device,
            tokenizer_size=tokenizer_size,
            longest_sequence=longest_sequence,
            special_tokens=special_tokens,
            label_tokens=label_tokens,
            proof=proof,
            capabilities=capabilities,
            fast_paths=fast_paths,
        )


def open_models(configs: Sequence[Config], device: torch.device, **options: Any) -> list[CausalLMPipe]:
    """One model under several adapters, whose frozen weights will load once for all. The options are `open_model`'s."""
    with without_repeats():
        first = open_model(configs[0], device, **options)
        # The first model's embedding gives the warnings about special tokens.
        shared: dict[str, Any] = options | {"fast_paths": first.fast_paths, "special_tokens": None}
        others = [open_model(config, device, **shared) for config in configs[1:]]
    for other in others:
        other.loader.share_frozen_weights(first.loader)
    return [first, *others]


@contextmanager
def _explaining_refusal(config: Config, model_config: PreTrainedConfig) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as reason:
        raise UserError(
            f"model = '{config.model}', of the type '{model_config.model_type}', cannot be trained exactly: {reason}."
        ) from reason


def _pipe_class(model_config: PreTrainedConfig) -> type[CausalLMPipe]:
    try:
        return ARCHITECTURES.get(model_config.get_text_config().model_type, AutoForCausalLMPipe)
    except ValueError as error:
        raise UnsupportedModelError("it has more than one text model") from error
