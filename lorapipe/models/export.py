"""The trained model under the names, and with the config files, that stock PEFT and Transformers read."""

import copy
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion

from lorapipe.core.pretrained import find_model_file
from lorapipe.distributed.ranks import Ranks
from lorapipe.models.io.module_loader import with_new_rows
from lorapipe.models.lora.peft_config import PEFT_PREFIX
from lorapipe.models.pipe import CausalLMPipe

logger = logging.getLogger(__name__)

TRAINED_BASE = "trained_base.json"
"""How the frozen weights were held under an adapter, as config keys, for `lorapipe merge --dequantized`."""
GENERATION_AND_PROCESSOR_FILES = ("generation_config.json", "preprocessor_config.json", "processor_config.json")


class ModelExport:
    def __init__(
        self, model: CausalLMPipe, trained_weights: Callable[[], Iterator[tuple[str, Tensor]]], ranks: Ranks
    ) -> None:
        self._model, self._trained_weights, self._ranks = model, trained_weights, ranks
        self._model_config = copy.deepcopy(model.exported_config)
        self._model_config.architectures = [type(model.skeleton.model).__name__]
        if window := model.config.attention_window():
            _record_window(self._model_config.get_text_config(), window)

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
                yield from self._model.source.beside_extras(saved).items()
        yield from self._model.source.extra_tensors(self._ranks.rank, self._ranks.world_size)

    def write_configs(self, folder: Path) -> None:
        config, lora_config = self._model.config, self._model.trainable.lora_config
        if lora_config is not None:
            for_inference = copy.deepcopy(lora_config)
            for_inference.inference_mode = True
            for_inference.save_pretrained(str(folder))
            keys = {
                "load_in_4bit": config.load_in_4bit,
                "quantization": self._model.quantization.model_dump(mode="json"),
                "model_weight_dtype": str(self._model.dtype).removeprefix("torch."),
            }
            (folder / TRAINED_BASE).write_text(json.dumps(keys, indent=2) + "\n", encoding="utf-8")
        changes = config.rope_scaling, config.rope_theta, config.max_position_embeddings, config.sliding_window
        if lora_config is None or any(changes) or self._model.has_new_rows:
            self._model_config.save_pretrained(folder)
        for name in GENERATION_AND_PROCESSOR_FILES:
            if path := find_model_file(config.model, name, config.revision):
                shutil.copyfile(path, folder / name)

    def _adapter_tensors(self) -> Iterator[tuple[str, Tensor]]:
        parameters = self._model.trainable.parameters
        aliases: dict[Tensor, list[str]] = {}
        for name, parameter in parameters.items():
            aliases.setdefault(parameter, []).append(name)
        for name, tensor in self._trained_weights():
            # An adapter that ties its whole modules is saved under both names.
            yield from ((PEFT_PREFIX + alias, tensor) for alias in aliases[parameters[name]])
        for name in self._model.trainable.saved_buffers[self._ranks.rank :: self._ranks.world_size]:
            yield PEFT_PREFIX + name, self._model.source.read(name)

    def _frozen_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Read again from the source, with the ranks taking turns, since no stage holds a vision tower."""
        frozen = [(name, blank) for blank, name in self._model.trainable.origins.items() if not blank.requires_grad]
        for name, blank in frozen[self._ranks.rank :: self._ranks.world_size]:
            tensor = self._model.source.read(name)
            yield name, with_new_rows(tensor, blank.shape).to(blank.dtype)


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
