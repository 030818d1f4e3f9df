"""A PEFT folder, read as changes to the base model's weights."""

import copy
import re
from pathlib import Path

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from lorapipe.core.batch import DEFAULT_ADAPTER
from lorapipe.errors import UserError
from lorapipe.merge.deltas import Delta
from lorapipe.models.lora.peft_config import ADAPTER_FILE, PEFT_PREFIX
from lorapipe.models.lora.trainable import add_adapters
from lorapipe.models.skeleton import Skeleton, stored_buffers

_WRAPPERS = re.compile(rf"\.(base_layer|modules_to_save\.{DEFAULT_ADAPTER})(?=\.|$)")


class Adapter:
    """PEFT adapts a skeleton as the folder's config says, and every tensor of the file must find its place there."""

    deltas: dict[str, Delta]
    replacements: dict[str, Tensor]
    """Weights that the adapter holds whole. Like the deltas, by the base model's names."""
    vocab_size: int

    def __init__(self, folder: Path, lora_config: LoraConfig, base: Skeleton) -> None:
        self._path = folder / ADAPTER_FILE
        tensors = self._read()
        # An adapter may have been trained on the text model of a multimodal checkpoint, loaded by itself.
        is_text_only = base.is_multimodal and any(name.startswith("model.layers.") for name in tensors)
        self._prefixes = ("model.", f"{base.decoder_name}.") if is_text_only else ("", "")
        skeleton = Skeleton(copy.deepcopy((base.decoder if is_text_only else base.model).config), torch.float32)

        ends = "|".join(re.escape(name.rpartition(".")[2]) for name in (base.embedding_name, base.head_name))
        is_whole_table = re.compile(rf"(^|\.)({ends})(\.base_layer)?\.weight$").search
        sizes = (len(tensor) for name, tensor in tensors.items() if is_whole_table(name))
        self.vocab_size = next(sizes, base.decoder.config.vocab_size)
        if self.vocab_size != base.decoder.config.vocab_size:
            skeleton.model.resize_token_embeddings(self.vocab_size, mean_resizing=False)

        lora_config = copy.deepcopy(lora_config)
        lora_config.inference_mode, lora_config.init_lora_weights, lora_config.lora_dropout = False, True, 0.0
        lora_config.base_model_name_or_path = None  # Else PEFT warns of a base that has moved.
        for module in skeleton.model.modules():
            for leaf, buffer in list(stored_buffers(module)):  # A module that trained whole is saved with these.
                setattr(module, leaf, nn.Parameter(buffer.to("meta", torch.float32), requires_grad=False))
        required = add_adapters(skeleton, lora_config, DEFAULT_ADAPTER)
        # Beside what trained, PEFT saves embeddings that were resized or adapted, from inside their wrappers.
        adapted = skeleton.model.state_dict(keep_vars=True)
        places = {name.replace(f".{DEFAULT_ADAPTER}", ""): place for name, place in adapted.items()} | required
        self._fill(places, _under_current_names(tensors, places, skeleton.model, lora_config), required)

        self.replacements = {
            self._base_name(name): place.detach()
            for name, place in adapted.items()
            if not place.is_meta and ".lora_" not in name and ".original_module." not in name
        }
        self.deltas = dict(
            self._delta(name, layer) for name, layer in skeleton.model.named_modules() if isinstance(layer, LoraLayer)
        )

    def changes(self, name: str) -> bool:
        return name in self.deltas or name in self.replacements

    def _read(self) -> dict[str, Tensor]:
        """The tensors map the file, so that they take no memory of their own."""
        if not self._path.exists() and self._path.with_suffix(".bin").exists():
            raise UserError(
                f"{self._path.parent} holds a pickle, which is never read. Load it with PEFT and call save_pretrained."
            )
        try:
            return {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in load_file(self._path).items()}
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self._path} is missing, cut off or damaged: {error}") from error

    def _fill(self, places: dict[str, Tensor], tensors: dict[str, Tensor], required: dict[str, nn.Parameter]) -> None:
        faults = []
        for name, tensor in tensors.items():
            place = places.get(name)
            if place is None:
                faults.append(f"the model has no place for {name}")
            elif place.shape != tensor.shape:
                faults.append(f"{name} is {list(tensor.shape)}, where the model needs {list(place.shape)}")
            elif place.is_meta:
                # In place, so that weights which are tied stay so.
                torch.utils.swap_tensors(place, nn.Parameter(tensor, requires_grad=False))
            elif not torch.equal(place, tensor):
                faults.append(f"{name} differs from the weight that it is tied to")
        faults += [f"{name} is missing" for name, place in required.items() if place.is_meta and name not in tensors]
        if faults:
            more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise UserError(
                f"{self._path} does not fit its config and this base model: {'; '.join(faults[:3])}{more}. "
                "Was it trained on another model?"
            )

    def _delta(self, name: str, layer: LoraLayer) -> tuple[str, Delta]:
        if getattr(layer.get_base_layer(), "groups", 1) > 1:
            raise UserError(f"The adapter on {name}, a grouped convolution, cannot be merged.")
        return self._base_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"), Delta.of(layer, DEFAULT_ADAPTER)

    def _base_name(self, name: str) -> str:
        own_prefix, base_prefix = self._prefixes
        name = _WRAPPERS.sub("", name)
        return base_prefix + name.removeprefix(own_prefix) if name.startswith(own_prefix) else name


def _under_current_names(
    tensors: dict[str, Tensor], places: dict[str, Tensor], model: nn.Module, lora_config: LoraConfig
) -> dict[str, Tensor]:
    """Transformers 4 had other prefixes in multimodal models, and a module, and so an adapter, for each expert."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    current = {name: tensor for name, tensor in tensors.items() if name in places}
    per_expert = {}
    for name in tensors.keys() - current.keys():
        if re.search(r"\.experts\.\d+\.", name):
            per_expert[PEFT_PREFIX + name] = tensors[name]
        else:
            renamed, _ = rename_source_key(name, renamings, [])
            current[renamed if renamed in places and renamed not in current else name] = tensors[name]
    if per_expert:
        try:
            joined = convert_peft_adapter_state_dict_for_transformers(model, lora_config, per_expert)
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(f"The adapters of the experts do not fit together: {error}") from error
        current |= {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in joined.items()}
    return current
