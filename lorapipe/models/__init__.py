"""Transformers' models as pipeline layers: loading, quantization, adapters and attention."""

from lorapipe.models.export import ModelExport
from lorapipe.models.factory import check_model, open_model, open_models
from lorapipe.models.pipe import CausalLMPipe

__all__ = ["CausalLMPipe", "ModelExport", "check_model", "open_model", "open_models"]
