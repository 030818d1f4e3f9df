"""The trained model under the names, and with the config files, that stock PEFT and Transformers read."""

import copy
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion

from lorapipe.core.dtypes import name_of_dtype
from lorapipe.core.model_files import (
    CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKEN_KEYS,
    Files,
    json_in,
    read_model_files,
    with_dtype,
    with_json,
    write_files,
)
from lorapipe.distributed.ranks import Ranks
from lorapipe.models.config_file import edited_config, without_quantization
from lorapipe.models.io.module_loader import with_new_rows
from lorapipe.models.lora.peft_config import PEFT_PREFIX
from lorapipe.models.pipe import CausalLMPipe

logger = logging.getLogger(__name__)

TRAINED_BASE = "trained_base.json"
"""How the frozen weights were held under an adapter, as config keys, for `lorapipe merge --dequantized`."""


class ModelExport:
    """Making one is collective. It fetches all that an export takes from the base model, so that no export needs the
    network."""

    def __init__(
        self, model: CausalLMPipe, trained_weights: Callable[[], Iterator[tuple[str, Tensor]]], ranks: Ranks
    ) -> None:
        self._model, self._trained_weights, self._ranks = model, trained_weights, ranks
        self._turns = slice(ranks.rank, None, ranks.world_size)
        with ranks.sync_errors():
            self._files = self._config_files() if ranks.is_main else {}
            self._fetch_weights()

    @property
    def is_adapter(self) -> bool:
        return self._model.trainable.lora_config is not None

    def export_tensors(self) -> Iterator[tuple[str, Tensor]]:
        if self.is_adapter:
            yield from self._adapter_tensors()
            return
        for weights in (self._trained_weights(), self._frozen_weights()):
            for name, tensor in weights:
                saved = revert_weight_conversion(self._model.skeleton.model, {name: tensor})
                yield from self._model.source.under_own_keys(saved).items()
        yield from self._model.source.extra_tensors(self._ranks.rank, self._ranks.world_size)

    def write_configs(self, folder: Path) -> None:
        write_files(folder, self._files)
        if self._model.trainable.exported_lora_config is not None:
            self._model.trainable.exported_lora_config.save_pretrained(str(folder))

    def _config_files(self) -> Files:
        model, config = self._model, self._model.config
        files = read_model_files(config.model, config.revision)
        trained = copy.deepcopy(model.exported_config)
        trained.architectures = [type(model.skeleton.model).__name__]
        if window := config.attention_window():
            _record_window(trained.get_text_config(), window)
        if GENERATION_CONFIG not in files:
            ids = {key: getattr(trained.get_text_config(), key, None) for key in SPECIAL_TOKEN_KEYS}
            files = with_json(files, GENERATION_CONFIG, {key: each for key, each in ids.items() if each is not None})

        dtype_name = name_of_dtype(model.dtype)
        if not self.is_adapter:
            edited = edited_config(json_in(files, CONFIG), trained)
            return with_json(files, CONFIG, with_dtype(without_quantization(edited), dtype_name))
        quantization = model.quantization.model_dump(mode="json")
        keys = {"load_in_4bit": config.load_in_4bit, "quantization": quantization, "model_weight_dtype": dtype_name}
        files = with_json(files, TRAINED_BASE, keys)
        changes = config.rope_scaling, config.rope_theta, config.max_position_embeddings, config.sliding_window
        if any(changes) or model.has_new_rows:
            # The base's weights are loaded with this file, so it keeps their dtype and quantization.
            return with_json(files, CONFIG, edited_config(json_in(files, CONFIG), trained))
        return {name: content for name, content in files.items() if name != CONFIG}

    def _fetch_weights(self) -> None:
        """Those that this rank will read for an export, which need not be among those that it loads."""
        if self.is_adapter:
            self._model.source.fetch(self._model.trainable.saved_buffers[self._turns])
        else:
            self._model.source.fetch((name for name, _ in self._own_frozen_weights()), extras=self._turns)

    def _adapter_tensors(self) -> Iterator[tuple[str, Tensor]]:
        parameters = self._model.trainable.parameters
        aliases: dict[Tensor, list[str]] = {}
        for name, parameter in parameters.items():
            aliases.setdefault(parameter, []).append(name)
        for name, tensor in self._trained_weights():
            # An adapter that ties its whole modules is saved under both names.
            yield from ((PEFT_PREFIX + alias, tensor) for alias in aliases[parameters[name]])
        for name in self._model.trainable.saved_buffers[self._turns]:
            yield PEFT_PREFIX + name, self._model.source.read(name)

    def _frozen_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Read again from the source, with the ranks taking turns, since no stage holds a vision tower."""
        for name, blank in self._own_frozen_weights():
            tensor = self._model.source.read(name)
            yield name, with_new_rows(tensor, blank.shape).to(blank.dtype)

    def _own_frozen_weights(self) -> list[tuple[str, Tensor]]:
        origins = self._model.trainable.origins
        return [(name, blank) for blank, name in origins.items() if not blank.requires_grad][self._turns]


def _record_window(text_config: PreTrainedConfig, window: int) -> None:
    layer_types = getattr(text_config, "layer_types", None) or []
    # Where other things are tied to a layer's type, such as its rope, the types must stay as they are.
    has_fixed_types = (
        text_config.model_type in ("cohere2", "exaone4", "afmoe")
        or "full_attention" in (getattr(text_config, "rope_parameters", None) or {})
        or not set(layer_types) <= {"full_attention", "sliding_attention"}
    )
    if not hasattr(text_config, "sliding_window") or has_fixed_types:
        logger.warning(
            "Transformers cannot give every layer of a %s model a window, so exports do not record sliding_window.",
            text_config.model_type,
        )
        return
    text_config.sliding_window = window
    if hasattr(text_config, "use_sliding_window"):
        text_config.use_sliding_window = True
    if layer_types:
        text_config.layer_types = ["sliding_attention"] * len(layer_types)
