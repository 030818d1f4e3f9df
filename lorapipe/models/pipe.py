"""A causal language model as a list of pipeline layers."""

import copy
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lorapipe.config import Config
from lorapipe.core.batch import DEFAULT_ADAPTER, MicroBatch
from lorapipe.core.stages import Activations
from lorapipe.core.token_batch import TokenBatch, collate
from lorapipe.errors import UserError
from lorapipe.models.io.module_loader import ModuleLoader
from lorapipe.models.io.weights import open_weights
from lorapipe.models.layers import DecoderLayerPipe, EmbeddingPipe, HeadPipe
from lorapipe.models.lora.trainable import mark_trainable
from lorapipe.models.ops import attention, fused, routing
from lorapipe.models.ops.rope import Rope, apply_context_keys
from lorapipe.models.quantization.quantizer import Quantizer
from lorapipe.models.quantization.saved import pop_saved_quantization, quantization_for
from lorapipe.models.skeleton import Skeleton

logger = logging.getLogger(__name__)

ARCHITECTURES: dict[str, type["CausalLMPipe"]] = {}
"""By `model_type`. A later class replaces an earlier one, so a plugin wins over a built-in architecture."""


class CausalLMPipe:
    """Making one reads no weight, and refuses what cannot work.

    A subclass states only what differs from Llama, and registers itself for its `model_types`.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    """The `model_type`s of the text models that it serves."""
    can_pack: ClassVar[bool] = True
    """False where a layer carries state from token to token, which would leak from one packed row to the next."""

    def __init_subclass__(cls) -> None:
        if isinstance(cls.model_types, str):
            raise TypeError(f"model_types must be a tuple. Write ('{cls.model_types}',), with the comma.")
        ARCHITECTURES.update(dict.fromkeys(cls.model_types, cls))

    def __init__(
        self,
        config: Config,
        model_config: PreTrainedConfig,
        device: torch.device,
        *,
        tokenizer_size: int = 0,
        longest_sequence: int = 0,
        special_tokens: Mapping[int, str] | None = None,
    ) -> None:
        """`longest_sequence` and `special_tokens` are those of the data. The meta device needs no file of weights."""
        self.config, self.device = config, device
        self.dtype = getattr(torch, config.model_weight_dtype or ("float32" if device.type == "cpu" else "bfloat16"))
        self._special_tokens = dict(special_tokens or {})

        model_config = copy.deepcopy(model_config)
        saved_quantization = pop_saved_quantization(model_config)
        self.quantization = quantization_for(config, saved_quantization)
        apply_context_keys(model_config.get_text_config(), config)
        self.skeleton = Skeleton(model_config, self.dtype)
        self.source = open_weights(config, self.skeleton.model, device, saved_quantization)
        self.text_config = self.skeleton.decoder.config
        self.has_new_rows = bool(config.add_tokens) and tokenizer_size > self.text_config.vocab_size
        if self.has_new_rows:
            self.skeleton.model.resize_token_embeddings(tokenizer_size, mean_resizing=False)
        self.exported_config = copy.deepcopy(self.skeleton.model.config)
        self._check_fit()

        self.trainable = mark_trainable(config, self.skeleton, DEFAULT_ADAPTER)
        self.quantizer = Quantizer(self.quantization, device, self.dtype)
        self.loader = ModuleLoader(
            config, self.skeleton, self.trainable, self.source, self.quantizer, device, self.dtype
        )
        self.rope = Rope(type(self.skeleton.decoder.rotary_emb), self.text_config, config, self.dtype)
        # A prefix has one set of hidden states only if its positions do not depend on the length of its row.
        self.shares_prefixes = config.share_prefixes and self.packs_rows and self.rope.is_fixed_up_to(longest_sequence)
        self.attention = attention.choose_attention(config.attn_implementation, device, self.dtype, self.head_size)
        self.fused_swiglu = fused.choose_swiglu(device, self.dtype)
        self.text_config._attn_implementation = attention.IMPLEMENTATION
        if not config.objective.allows_dropout:
            self._switch_dropout_off()

    def transform_logits(self, logits: Tensor) -> Tensor:
        return logits

    def build_layer(self, index: int) -> nn.Module:
        """Load a pipeline layer: the embedding is the first, and the head follows the last decoder layer."""
        if index == 0:
            return self._build_embedding()
        return self._build_decoder_layer(index - 1) if index <= self.skeleton.layer_count else self._build_head()

    @property
    def first_trainable_layer(self) -> int:
        return min(self.layer_index(name) for name in self.trainable.parameters)

    def layer_index(self, parameter_name: str) -> int:
        layer = self.skeleton.layer_of(parameter_name)
        if layer is not None:
            return layer + 1
        return 0 if parameter_name.startswith(self.skeleton.embedding_name) else self.skeleton.layer_count + 1

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return self.loader.trained

    def collate(self, micro_batch: MicroBatch) -> TokenBatch:
        return collate(micro_batch, self.device, packed=self.packs_rows, share_prefixes=self.shares_prefixes)

    def with_rotary_tables(self, batch: TokenBatch) -> TokenBatch:
        return batch._replace(rotary_tables=self.rope.tables(batch))

    def empty_activations(self, batch: TokenBatch) -> Activations:
        hidden = torch.empty(*batch.input_ids.shape, self.text_config.hidden_size, dtype=self.dtype, device=self.device)
        if self.skeleton.expert_count:
            return hidden, hidden.new_empty(routing.ROWS, self.skeleton.expert_count, dtype=torch.float32)
        return (hidden,)

    @property
    def is_built_in(self) -> bool:
        """A plugin's code may change from run to run, so nothing that is computed with it is cached."""
        return type(self).__module__.startswith("lorapipe.")

    @property
    def head_size(self) -> int:
        text = self.text_config
        return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads

    @property
    def packs_rows(self) -> bool:
        return self.config.sample_packing and self.can_pack

    def _build_embedding(self) -> EmbeddingPipe:
        # A look-up is all that a frozen embedding does, so it needs no room on the GPU.
        on_host = self.first_trainable_layer > 0 and self.config.zero_stage < 3 and self.device.type != "meta"
        embedding, _ = self.loader.load(self.skeleton.embedding_name, torch.device("cpu") if on_host else self.device)
        self._warn_of_untrained_tokens(embedding)
        return EmbeddingPipe(embedding, self.dtype, expert_count=self.skeleton.expert_count, stays_on_host=on_host)

    def _build_decoder_layer(self, index: int) -> DecoderLayerPipe:
        name = self.skeleton.layer_name(index)
        layer: Any
        layer, host_weights = self.loader.load(name)
        fused.fuse_norms(layer)
        # DoRA would have to repeat the MLP's last matmul to recompute the gate, and ZeRO-3 to gather its weight again.
        recomputes_gate = not getattr(self.trainable.lora_config, "use_dora", False) and self.config.zero_stage < 3
        if recomputes_gate and fused.is_gated_mlp(layer.mlp):
            layer.mlp = fused.GatedMlp(layer.mlp, self.fused_swiglu, bool(self.config.lora_dropout))
        # Only the head reads the last layer's output, so its MLP skips the tokens that predict no trained one. A router
        # still sees every token, for its balance.
        mlp = "mlp.experts" if hasattr(layer.mlp, "experts") else "mlp"
        layer_types = getattr(self.text_config, "layer_types", None)
        return DecoderLayerPipe(
            layer,
            self.attention,
            layer_type=layer_types[index] if layer_types else None,
            routers=self.skeleton.routers_in(index),
            last_mlp=mlp if index == self.skeleton.layer_count - 1 else None,
            prefetch=partial(self.loader.prefetcher.prefetch, host_weights) if host_weights else None,
        )

    def _build_head(self) -> HeadPipe:
        (norm, _), (head, _) = map(self.loader.load, (self.skeleton.norm_name, self.skeleton.head_name))
        return HeadPipe(
            norm,
            head,
            self.transform_logits,
            vocab_size=self.text_config.vocab_size,
            logit_scale=self.config.objective.logit_scale,
            router_count=len(self.skeleton.router_names),
        )

    @torch.no_grad()
    def _warn_of_untrained_tokens(self, embedding: Any) -> None:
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
