"""The families that have a class of their own. Every other model takes `AutoForCausalLMPipe`."""

import torch
from torch import Tensor, nn

from lorapipe.models.ops.experts import Experts, Llama4Moe
from lorapipe.models.pipe import ARCHITECTURES as ARCHITECTURES
from lorapipe.models.pipe import CausalLMPipe


class AutoForCausalLMPipe(CausalLMPipe):
    """A small change to a router sends tokens to other experts, and many are balanced by a bias that does not train."""

    adapts_routers = False


class Llama4ForCausalLMPipe(AutoForCausalLMPipe):
    model_types = ("llama4_text",)

    @staticmethod
    def specialize_layer(layer: nn.Module) -> None:
        if isinstance(getattr(layer.feed_forward, "experts", None), Experts):
            layer.feed_forward = Llama4Moe(layer.feed_forward)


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
