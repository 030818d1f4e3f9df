"""A causal language model as a list of pipeline layers."""

import copy
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lorapipe.config import Config
from lorapipe.core.batch import DEFAULT_ADAPTER, MicroBatch
from lorapipe.core.cache_folder import cache_folder
from lorapipe.core.capabilities import GEFORCE, Capabilities
from lorapipe.core.stages import Activations
from lorapipe.core.token_batch import TokenBatch, collate
from lorapipe.errors import UserError
from lorapipe.models import notices
from lorapipe.models.assembly import Assembly
from lorapipe.models.checks import rounding_of
from lorapipe.models.circuit import Circuit
from lorapipe.models.compiled.head import GPU_LOGITS_PER_CHUNK, CompiledScorer
from lorapipe.models.compiled.layers import CompiledDecoderLayer, LayerCompiler
from lorapipe.models.decoding.passes import Caching, DecodingPath, DecodingProof
from lorapipe.models.fast_paths import FastPaths, choose_fast_paths
from lorapipe.models.features import Features, Proof
from lorapipe.models.io.module_loader import ModuleLoader
from lorapipe.models.io.weights import open_weights
from lorapipe.models.layers import EmbeddingPipe
from lorapipe.models.lora.targets import Targets
from lorapipe.models.lora.trainable import mark_trainable
from lorapipe.models.ops import fused
from lorapipe.models.ops.head import Scorer, score
from lorapipe.models.ops.rope import Rope, apply_context_keys
from lorapipe.models.ops.tables import is_large_table
from lorapipe.models.proof.cache import cached_proof
from lorapipe.models.proof.decoding import prove_decoding
from lorapipe.models.proof.search import prove
from lorapipe.models.quantization.quantizer import Quantizer
from lorapipe.models.quantization.saved import pop_saved_quantization, quantization_for
from lorapipe.models.skeleton import Part, Skeleton
from lorapipe.models.untrained_tokens import warn_of_untrained_tokens
from lorapipe.models.views import deep_view
from lorapipe.models.wiring.trunk import is_logit_transform

logger = logging.getLogger(__name__)

ARCHITECTURES: dict[str, type["CausalLMPipe"]] = {}
"""By `model_type`. A later class replaces an earlier one, so a plugin wins over a built-in architecture."""


class CausalLMPipe:
    """Making one reads no weight, and refuses what cannot work.

    It serves any decoder, through the model's own `forward`. A subclass states what a family needs beyond that, and
    registers itself for its `model_types`.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    """The `model_type`s of the text models that it serves."""
    can_pack: ClassVar[bool] = True
    """False keeps rows padded, even where the proof finds that nothing leaks from one packed row to the next."""
    adapts_routers: ClassVar[bool] = True
    """Whether `'all-linear'` includes the routers of a mixture of experts."""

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
        label_tokens: Collection[int] | None = None,
        proof: Proof | None = None,
        capabilities: Capabilities | None = None,
        fast_paths: FastPaths | None = None,
    ) -> None:
        """`longest_sequence` and `special_tokens` are those of the data, and `label_tokens` those that it trains the
        model to write, by default all. `capabilities` are those that all ranks have. The meta device needs no file of
        weights, and stands for a GPU unless they say otherwise.
        """
        self.config, self.device = config, device
        self.capabilities = capabilities or (GEFORCE if device.type == "meta" else Capabilities.of(device))
        default = self.capabilities.default_dtype
        if config.full_fine_tune and default == "float16":  # It is too coarse to add small updates to.
            default = "float32"
        self.dtype = getattr(torch, config.model_weight_dtype or default)
        self._special_tokens = dict(special_tokens or {})
        self._label_tokens = self._special_tokens.keys() if label_tokens is None else label_tokens

        self.proof = proof = proof or self.prove(config, model_config)
        self._stock_config, model_config = model_config, copy.deepcopy(model_config)
        saved_quantization = pop_saved_quantization(model_config)
        self.quantization = quantization_for(config, saved_quantization)
        apply_context_keys(model_config.get_text_config(), config)
        self.skeleton = skeleton = Skeleton(model_config, self.dtype)
        skeleton.restrict_text(proof.wiring.parts)
        self.source = open_weights(config, skeleton.model, device, saved_quantization)
        self.text_config = skeleton.decoder.config
        self.has_new_rows = bool(config.add_tokens) and tokenizer_size > self.text_config.vocab_size
        if self.has_new_rows:
            skeleton.resize_vocabulary(tokenizer_size)
        if config.full_fine_tune:
            notices.check_full_fine_tune(skeleton, self.source.split_names)
        self.exported_config = copy.deepcopy(skeleton.model.config)
        skeleton.switch_outputs_off()
        if not config.objective.allows_dropout:
            skeleton.switch_dropout_off()

        self.rope = Rope(skeleton, is_dynamic_yarn=getattr(config.rope_scaling, "type", None) == "dynamic-yarn")
        self.features = self._choose_features(longest_sequence)
        notices.check_fit(config, skeleton, self.features, longest_sequence)
        self.circuit = Circuit(skeleton, replace(proof, features=self.features), self.rope, device)
        self.fast_paths = fast_paths or choose_fast_paths(config, skeleton, self.features, self.capabilities, device)

        quantizable = self._quantizable()
        targets = Targets.of(skeleton, proof, adapts_routers=self.adapts_routers)
        self.trainable = mark_trainable(config, skeleton, targets, DEFAULT_ADAPTER)
        self.quantizer = Quantizer(self.quantization, device, self.dtype)
        self.loader = ModuleLoader(
            config, skeleton, self.trainable, quantizable, self.source, self.quantizer, self.fast_paths, device
        )
        self._assembly = self._make_assembly()
        self.compiler: LayerCompiler | None = None
        self.scorer: Scorer = score
        if self.fast_paths.compiles and device.type != "meta":
            self.compiler, self.scorer = self._make_compiler(), CompiledScorer()

    @classmethod
    def prove(cls, config: Config, model_config: PreTrainedConfig) -> Proof:
        """Check the pipeline against the stock model, or recall that it was checked. The weights play no part."""
        can_pack = cls.can_pack and config.sample_packing
        attempt = partial(prove, model_config, cls.specialize_layer, can_pack=can_pack)
        return cached_proof(Proof, model_config, (cls, can_pack), cls._proofs_folder(config), attempt)

    @classmethod
    def _proofs_folder(cls, config: Config) -> Path | None:
        is_cacheable = cls.__module__.startswith("lorapipe.") and not config.plugins
        return cache_folder(config.cache_dir) / "proofs" if is_cacheable else None

    def prove_decoding(self) -> DecodingProof:
        """Check the cache against passes over whole rows, or recall that it was checked."""
        attempt = partial(prove_decoding, self._stock_config, self.proof, self.specialize_layer)
        facts, folder = (type(self), self.proof.features), self._proofs_folder(self.config)
        return cached_proof(DecodingProof, self._stock_config, facts, folder, attempt)

    def decoding_path(self, caching: Caching) -> DecodingPath:
        return DecodingPath(
            caching,
            self.skeleton.model.config,
            self.features,
            self.circuit,
            self.rope,
            self.device,
            self.with_layer_arguments,
            self.config.attention_window(),
        )

    def transform_logits(self, logits: Tensor) -> Tensor:
        """What to make of the head's output. Unless a subclass says, the model's own `forward` does that."""
        return logits

    @staticmethod
    def specialize_layer(layer: nn.Module) -> None:
        """Put faster modules into a decoder layer that has its weights. The proof checks the result."""

    def build_layer(self, index: int) -> nn.Module:
        """Load a pipeline layer: the embedding is the first, and the head follows the last decoder layer."""
        wiring = self.proof.wiring
        if index == 0:
            return self._build_embedding()
        if index > self.skeleton.layer_count:
            parts = self._load_parts((*wiring.final_parts, *wiring.head_parts))
            logits_per_chunk = GPU_LOGITS_PER_CHUNK if self.fast_paths.compiles and self.capabilities.is_gpu else None
            return self._assembly.head(parts, self.config.objective.logit_scale, self.scorer, logits_per_chunk)
        layer, offloaded = self.loader.load(self.skeleton.layers[index - 1], tables_on_host=self._tables_on_host)
        prefetch = partial(self.loader.prefetcher.prefetch, offloaded) if offloaded else None
        plain = self._assembly.decoder_layer(index - 1, layer, prefetch)
        if self.compiler and self.compiles(index):
            return CompiledDecoderLayer(plain, index, self.proof.layer_kinds[index - 1], self.compiler)
        return plain

    def compiles(self, index: int) -> bool:
        """Whether the decoder layer at this place in the pipeline is compiled. Recurrent layers cannot be."""
        return self.fast_paths.compiles and not self.circuit.recurrent_layers[index - 1]

    @property
    def first_trainable_layer(self) -> int:
        return min(self.layer_index(name) for name in self.trainable.parameters)

    def layer_index(self, parameter_name: str) -> int:
        layer = self.skeleton.layer_of(parameter_name)
        if layer is not None:
            return layer + 1
        is_early = f"{parameter_name}.".startswith(tuple(f"{part}." for part in self.proof.wiring.embedding_parts))
        return 0 if is_early else self.skeleton.layer_count + 1

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return self.loader.trained

    def collate(self, micro_batch: MicroBatch) -> TokenBatch:
        return collate(micro_batch, self.device, packed=self.packs_rows, share_prefixes=self.shares_prefixes)

    def with_layer_arguments(self, batch: TokenBatch) -> TokenBatch:
        return self.circuit.with_layer_arguments(batch, self.fast_paths.attention, self.fast_paths.delta_rule)

    def empty_activations(self, index: int, batch: TokenBatch) -> Activations:
        return self.circuit.empty_activations(index, batch)

    @property
    def is_built_in(self) -> bool:
        """A plugin's code may change from run to run, so nothing that is computed with it is cached."""
        return type(self).__module__.startswith("lorapipe.")

    @property
    def expert_adapter_size(self) -> int:
        """Parameters in the experts' adapters, if they are new and so take their rank from the config."""
        experts = tuple(f"{name}." for name in self.skeleton.experts if not self.config.init_adapter)
        trained = self.trainable.parameters.items()
        return sum(parameter.numel() for name, parameter in trained if name.startswith(experts) and ".lora_" in name)

    @property
    def host_tables(self) -> set[str]:
        """The names of the look-up tables that stay in host memory."""
        modules: dict[str, Any] = self.skeleton.text_modules() if self._tables_on_host else {}
        tables = (name for name, module in modules.items() if is_large_table(module, self.text_config.vocab_size))
        return {name for name in tables if not modules[name].weight.requires_grad and not name.endswith("base_layer")}

    @property
    def packs_rows(self) -> bool:
        return self.features.packing

    @property
    def shares_prefixes(self) -> bool:
        return self.features.shared_prefixes

    @property
    def attention_name(self) -> str:
        names = {
            "spans": self.fast_paths.attention.name,
            "sdpa": "Transformers' SDPA",
            "eager": "Transformers' eager attention",
        }
        return names[self.features.attention]

    @property
    def paths_in_use(self) -> str:
        return notices.describe_paths(self.features, [self.attention_name, *self.fast_paths.names])

    @property
    def _tables_on_host(self) -> bool:
        return self.features.host_tables and self.config.zero_stage < 3

    def _choose_features(self, longest_sequence: int) -> Features:
        """Those that passed the proof, less those that this run has no use for."""
        config, proven = self.config, self.proof.features
        # A prefix has one set of hidden states only if its positions do not depend on the length of its row.
        shares = proven.shared_prefixes and config.share_prefixes and self.rope.is_fixed_up_to(longest_sequence)
        features = replace(proven, shared_prefixes=shares)
        if features.attention == "sdpa" and config.attn_implementation == "eager":
            features = replace(features, attention="eager")
        if type(self).transform_logits is CausalLMPipe.transform_logits:
            return features
        name, wiring = type(self).__name__, self.proof.wiring
        if wiring.head_parts != (self.skeleton.head_name,):
            raise UserError(f"{name}.transform_logits cannot be used: this model's head is more than one module.")
        if not is_logit_transform(self.skeleton, wiring, self.transform_logits):
            logger.warning("%s.transform_logits differs from what the model does to its logits, and is used.", name)
        return replace(features, direct_head=True)

    def _quantizable(self) -> dict[str, bool]:
        skeleton = self.skeleton
        stock_experts = () if self.features.experts else skeleton.experts
        found = {
            name: flag for name, flag in skeleton.quantizable().items() if name.rpartition(".")[0] not in stock_experts
        }
        if self.quantization.is_on:
            notices.warn_of_plain_stacks(skeleton, found)
        return found

    def _make_assembly(self) -> Assembly:
        config = self.config
        # DoRA would have to repeat the MLP's last matmul to recompute the gate, and ZeRO-3 to gather its weight again.
        recomputes_gate = not getattr(self.trainable.lora_config, "use_dora", False) and config.zero_stage < 3
        gated_mlp = partial(fused.GatedMlp, fused_swiglu=self.fast_paths.swiglu, has_dropout=bool(config.lora_dropout))
        return Assembly(
            self.skeleton,
            self.circuit,
            self.features,
            self.specialize_layer,
            self.transform_logits,
            gated_mlp if recomputes_gate else None,
        )

    def _make_compiler(self) -> LayerCompiler:
        def prepare_batch(micro_batch: MicroBatch) -> TokenBatch:
            return self.with_layer_arguments(self.collate(micro_batch))

        bnb = self.quantization.bnb
        # Where activations are quantized, a difference in their last bit grows to one of a whole level.
        tolerance = 0.2 if self.fast_paths.fp8 or (bnb and bnb.bits == 8) else rounding_of(self.dtype)
        lengths = (331, 167, 510) if self.capabilities.is_gpu else (61, 43, 24)
        return LayerCompiler(self.circuit, prepare_batch, lengths, tolerance)

    def _build_embedding(self) -> EmbeddingPipe:
        parts = self._load_parts(self.proof.wiring.embedding_parts)
        # The head is checked here too, since only the first stage's warnings are printed.
        if self.device.type != "meta" and self._special_tokens:
            embedding, head = map(self._read_if_frozen, (self.skeleton.embedding_name, self.skeleton.head_name))
            warn_of_untrained_tokens(self.skeleton, embedding, head, self._special_tokens, self._label_tokens)
        return EmbeddingPipe(parts, self.circuit)

    def _read_if_frozen(self, module_name: str) -> Tensor | None:
        module = self.skeleton.model.get_submodule(module_name)
        if any(parameter.requires_grad for parameter in module.parameters()) or not hasattr(module, "weight"):
            return None
        return self.source.read(self.trainable.origins[module.weight])

    def _load_parts(self, names: Iterable[str]) -> dict[str, Part]:
        """From views, since the embedding and the head may both use a part."""
        parts = self.skeleton.parts()
        blanks = {name: part if isinstance(part := parts[name], Tensor) else deep_view(part) for name in names}
        return {name: self.loader.load(part, tables_on_host=self._tables_on_host)[0] for name, part in blanks.items()}
