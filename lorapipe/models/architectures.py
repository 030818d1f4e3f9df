"""The model families. Windows, attention caps, sinks and embedding scales come from Transformers' own layers."""

import torch
from torch import Tensor

from lorapipe.models.pipe import ARCHITECTURES as ARCHITECTURES
from lorapipe.models.pipe import CausalLMPipe

MULTIMODAL_TYPES = ("gemma3", "mistral3", "qwen3_5")
"""Checkpoints whose text model can be trained by itself."""


class LlamaForCausalLMPipe(CausalLMPipe):
    model_types = ("llama",)


class MistralForCausalLMPipe(CausalLMPipe):
    model_types = ("mistral", "ministral3")


class MixtralForCausalLMPipe(CausalLMPipe):
    model_types = ("mixtral",)


class Qwen2ForCausalLMPipe(CausalLMPipe):
    model_types = ("qwen2",)


class Qwen3ForCausalLMPipe(CausalLMPipe):
    model_types = ("qwen3", "qwen3_moe")


class Qwen35ForCausalLMPipe(CausalLMPipe):
    model_types = ("qwen3_5_text",)
    can_pack = False


class Phi3ForCausalLMPipe(CausalLMPipe):
    model_types = ("phi3",)


class OlmoForCausalLMPipe(CausalLMPipe):
    model_types = ("olmo2", "olmoe")


class GptOssForCausalLMPipe(CausalLMPipe):
    model_types = ("gpt_oss",)


class CohereForCausalLMPipe(CausalLMPipe):
    model_types = ("cohere", "cohere2")

    def transform_logits(self, logits: Tensor) -> Tensor:
        return logits * self.text_config.logit_scale


class GemmaForCausalLMPipe(CausalLMPipe):
    model_types = ("gemma2", "gemma3_text")

    def transform_logits(self, logits: Tensor) -> Tensor:
        cap = self.text_config.final_logit_softcapping
        if cap is None or self.skeleton.is_multimodal:  # There Transformers ignores the text model's cap.
            return logits
        return torch.tanh(logits / cap) * cap
