"""A causal language model as a list of pipeline layers."""

import copy
import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from deepspeed.pipe import LayerSpec
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lorapipe.config import Config
from lorapipe.core.stages import Activations
from lorapipe.core.token_batch import TokenBatch
from lorapipe.errors import UserError
from lorapipe.models.io.module_loader import Loader
from lorapipe.models.io.weights import PretrainedWeights, RandomWeights, WeightSource
from lorapipe.models.layers import DecoderLayerPipe, EmbeddingPipe, HeadPipe
from lorapipe.models.lora.trainable import mark_trainable
from lorapipe.models.ops import attention, fused, routing
from lorapipe.models.ops.rope import Rope, apply_context_keys
from lorapipe.models.skeleton import Skeleton

logger = logging.getLogger(__name__)


class CausalLMPipe:
    """Making one reads no weight, and refuses what cannot work. A subclass states only what differs from Llama."""

    model_types: ClassVar[tuple[str, ...]]
    """The `model_type`s of the text models that it serves."""
    can_pack: ClassVar[bool] = True
    """False where a layer carries state from token to token, which would leak from one packed row to the next."""

    def __init__(
        self,
        config: Config,
        model_config: PreTrainedConfig,
        device: torch.device,
        *,
        tokenizer_size: int = 0,
        special_tokens: Mapping[int, str] | None = None,
    ) -> None:
        """`special_tokens` are those that the training data holds. On the meta device, no file of weights is needed."""
        self.config, self.device = config, device
        self.dtype = getattr(torch, config.model_weight_dtype or ("float32" if device.type == "cpu" else "bfloat16"))
        self._special_tokens = dict(special_tokens or {})

        model_config = copy.deepcopy(model_config)
        apply_context_keys(model_config.get_text_config(), config)
        self.skeleton = Skeleton(model_config, self.dtype)
        self.source = self._weight_source()
        self.text_config = self.skeleton.decoder.config
        self.has_new_rows = bool(config.add_tokens) and tokenizer_size > self.text_config.vocab_size
        if self.has_new_rows:
            self.skeleton.model.resize_token_embeddings(tokenizer_size, mean_resizing=False)
        self.exported_config = copy.deepcopy(self.skeleton.model.config)
        self._check_fit()

        self.trainable = mark_trainable(config, self.skeleton)
        self.loader = Loader(config, self.skeleton, self.trainable, self.source, device, self.dtype)
        self.rope = Rope(type(self.skeleton.decoder.rotary_emb), self.text_config, config, self.dtype)
        self.attention = attention.choose_attention(config.attn_implementation, device, self.dtype, self.head_size)
        self.fused_swiglu = fused.choose_swiglu(device, self.dtype)
        self.text_config._attn_implementation = attention.IMPLEMENTATION
        if config.rl:
            self._switch_dropout_off()

    def transform_logits(self, logits: Tensor) -> Tensor:
        return logits

    def layer_specs(self) -> list[LayerSpec]:
        decoder_layers = [LayerSpec(DecoderLayerPipe, self, index) for index in range(self.skeleton.layer_count)]
        return [LayerSpec(EmbeddingPipe, self), *decoder_layers, LayerSpec(HeadPipe, self)]

    @property
    def first_trainable_layer(self) -> int:
        return min(self.spec_index(name) for name in self.trainable.parameters)

    def spec_index(self, parameter_name: str) -> int:
        layer = self.skeleton.layer_of(parameter_name)
        if layer is not None:
            return layer + 1
        return 0 if parameter_name.startswith(self.skeleton.embedding_name) else self.skeleton.layer_count + 1

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return self.loader.trained

    def empty_activations(self, batch: TokenBatch) -> Activations:
        hidden = torch.empty(*batch.input_ids.shape, self.text_config.hidden_size, dtype=self.dtype, device=self.device)
        if self.skeleton.expert_count:
            return hidden, hidden.new_empty(routing.ROWS, self.skeleton.expert_count, dtype=torch.float32)
        return (hidden,)

    @property
    def head_size(self) -> int:
        text = self.text_config
        return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads

    @property
    def packs_rows(self) -> bool:
        return self.config.sample_packing and self.can_pack

    def shares_prefixes(self, longest_sequence: int) -> bool:
        """A prefix has one set of hidden states only if its positions do not depend on the length of its row."""
        return self.config.share_prefixes and self.packs_rows and self.rope.is_fixed_up_to(longest_sequence)

    @property
    def embeds_on_host(self) -> bool:
        return self.first_trainable_layer > 0 and self.config.zero_stage < 3 and self.device.type != "meta"

    @property
    def recomputes_gates(self) -> bool:
        """DoRA would have to repeat the MLP's last matmul for that, and ZeRO-3 to gather its weight again."""
        return not getattr(self.trainable.lora_config, "use_dora", False) and self.config.zero_stage < 3

    @property
    def logit_sharpness(self) -> float:
        return (self.config.focal_loss_gamma or 1.0) if self.config.loss_type == "focal_loss_star" else 1.0

    @torch.no_grad()
    def inspect_embedding(self, embedding: Any) -> None:
        """Base models often reserve their chat tokens and leave the rows at zero, where no adapter can use them."""
        if self.first_trainable_layer == 0 or self.device.type == "meta" or not self._special_tokens:
            return
        table = embedding.weight
        typical_norm = table[:: max(1, len(table) // 4096)].float().norm(dim=1).median()
        rows = table[list(self._special_tokens)].float()
        has_twin = (rows[:, None] == rows[None]).all(dim=2).sum(dim=1) > 1 if len(rows) < 256 else False
        is_untrained = (rows.norm(dim=1) < 0.05 * typical_norm) | has_twin
        untrained = [token for token, flag in zip(self._special_tokens.values(), is_untrained, strict=True) if flag]
        if untrained:
            logger.warning(
                "The data holds tokens whose embeddings were never trained, and are frozen: %s. Start from the "
                "instruct model, or set modules_to_save = ['embed_tokens', 'lm_head'].",
                ", ".join(untrained),
            )

    def _weight_source(self) -> WeightSource:
        if self.device.type == "meta":
            return WeightSource(self.skeleton.model)
        if self.config.from_scratch:
            return RandomWeights(self.skeleton.model, self.config.seed)
        return PretrainedWeights(self.skeleton.model, self.config.model, self.config.model_revision)

    def _check_fit(self) -> None:
        config, is_mixture = self.config, self.skeleton.expert_count > 0
        if getattr(self.text_config, "use_bidirectional_attention", False):
            raise UserError(f"model = '{config.model}' attends in both directions, and only causal models are trained.")
        if not is_mixture and not isinstance(config.offload_mlp_to_cpu, bool) and config.offload_mlp_to_cpu:
            raise UserError("offload_mlp_to_cpu is a number of experts, but the model has none. Set it to true.")
        if not is_mixture and config.load_balancing_loss_coef:
            logger.warning("load_balancing_loss_coef has no effect: the model has no experts.")
        if config.sample_packing and not self.can_pack:
            logger.info("Rows are padded, not packed: this model's recurrent layers would carry one into the next.")

    def _switch_dropout_off(self) -> None:
        """The adapters' is off already; this is the model's own."""
        for module in self.skeleton.text_modules().values():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for rate in ("attention_dropout", "jitter_noise"):
                if rate in vars(module):
                    setattr(module, rate, 0.0)
