"""The base model's weights: as they are on disk, or as quantization made them for training."""

import copy
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor

from lorapipe.config.schema.model import ModelKeys
from lorapipe.core.atomic import read_json
from lorapipe.core.pretrained import read_model_config
from lorapipe.errors import UserError
from lorapipe.models.export import TRAINED_BASE
from lorapipe.models.io.weights import PretrainedWeights
from lorapipe.models.quantization.quantizer import Quantizer
from lorapipe.models.quantization.saved import pop_saved_quantization, stored_format
from lorapipe.models.skeleton import Skeleton, UnsupportedModelError


class Base:
    def __init__(self, location: str, revision: str | None) -> None:
        self.location, self.revision = location, revision
        try:
            self.config = read_model_config(location, revision)
        except UserError as error:
            raise UserError(f"Cannot open the base model. If it has moved, name it with --base.\n{error}") from error
        saved_quantization = pop_saved_quantization(self.config)
        self.is_packed = stored_format(location, saved_quantization) is not None
        # GPT-OSS's config names no dtype, and float32 would double the merged model.
        packed_dtype = self.config.get_text_config().dtype or torch.bfloat16
        self.dtype: torch.dtype = self.config.dtype or (packed_dtype if self.is_packed else torch.float32)
        try:
            self.skeleton = Skeleton(self.config, self.dtype)
        except ValueError as error:
            raise UserError(f"{location} is not a causal language model that Transformers knows.") from error
        except UnsupportedModelError as reason:
            raise UserError(f"An adapter cannot be merged into {location}: {reason}.") from reason
        self.source = PretrainedWeights(self.skeleton.model, location, revision, saved_quantization)
        self.source.check(self.skeleton.model.state_dict())
        self.is_quantized = self.source.is_quantized

    def read(self, name: str) -> Tensor:
        # float32 holds a packed weight's values, so that adding the adapter rounds them only once.
        tensor = self.source.read(name, torch.float32)
        # bitsandbytes expands eight bits to float32, whatever the model's dtype.
        return tensor.to(self.dtype) if self.is_quantized and tensor.ndim > 1 and tensor.is_floating_point() else tensor

    def under_adapter(self, name: str, weight: Tensor) -> Tensor:
        """What the adapter is added to, given the weight as it was read."""
        return weight


class DequantizedBase(Base):
    """Each matrix that training quantized goes through the same quantization, and back."""

    def __init__(self, location: str, revision: str | None, adapter_folder: Path) -> None:
        super().__init__(location, revision)
        keys = trained_base_keys(adapter_folder)
        if keys is None:
            raise UserError(
                f"--dequantized: {adapter_folder} has no {TRAINED_BASE} that says how its base was quantized. Save the "
                "quantized model with Transformers, name that with --base, and drop the flag."
            )
        if not (keys.is_quantized or self.is_packed):
            raise UserError(f"--dequantized: {adapter_folder} was trained without quantization. Drop the flag.")
        dtype = getattr(torch, keys.model_weight_dtype or "float32")
        # Some families keep a few weights in float32 under half precision, and those are not quantized.
        trained = Skeleton(copy.deepcopy(self.config), dtype)
        self._quantizable = trained.quantizable()
        self._trained_dtypes = {name: tensor.dtype for name, tensor in trained.model.state_dict().items()}
        # On the kind of device that training would choose, since HQQ's search ends elsewhere on a CPU than on a GPU.
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._quantizer = Quantizer(keys.effective_quantization, device, dtype)

    def under_adapter(self, name: str, weight: Tensor) -> Tensor:
        if not self.skeleton.is_text(name) or not weight.is_floating_point():
            return weight
        # Training quantizes the experts even of a model that bitsandbytes saved, and nothing else of it.
        if name not in self._quantizable or (self.is_quantized and weight.ndim == 2):
            return weight.to(self._trained_dtypes[name])
        matrices = weight.mT if self._quantizable[name] else weight
        if weight.ndim == 2:
            seen = self._round_trip(name.removesuffix(".weight"), matrices)
        else:
            seen = torch.stack([self._round_trip(name, matrix) for matrix in matrices])
        return seen.mT if self._quantizable[name] else seen

    def _round_trip(self, name: str, matrix: Tensor) -> Tensor:
        return self._quantizer.quantize(name, matrix).dequantize().cpu()


def trained_base_keys(adapter_folder: Path) -> ModelKeys | None:
    """None for an adapter from another trainer."""
    record = read_json(adapter_folder / TRAINED_BASE)
    try:
        return ModelKeys.model_validate(record | {"model": "base"}) if record else None
    except ValidationError:
        return None
