"""Pipeline layers from modules that have their weights. The proof and the run build theirs by this same code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from lorapipe.models.circuit import Circuit
from lorapipe.models.features import Features
from lorapipe.models.layers import DecoderLayerPipe, HeadPipe
from lorapipe.models.ops import fused, recurrent
from lorapipe.models.ops.experts import Experts
from lorapipe.models.ops.head import Scorer, chunk_tokens, score
from lorapipe.models.skeleton import Part, Skeleton


@dataclass(frozen=True)
class Assembly:
    skeleton: Skeleton
    circuit: Circuit
    features: Features
    specialize_layer: Callable[[nn.Module], None]
    transform_logits: Callable[[Tensor], Tensor]
    gated_mlp: Callable[[nn.Module], nn.Module] | None
    """Makes our MLP of a gated one."""

    def decoder_layer(
        self, index: int, layer: nn.Module, prefetch: Callable[[], None] | None = None
    ) -> DecoderLayerPipe:
        """The layer is changed in place."""
        features, mlp = self.features, getattr(layer, "mlp", None)
        self.specialize_layer(layer)
        if features.recurrent:
            recurrent.reroute(layer)
        if features.fused_ops:
            fused.fuse_norms(layer, self.skeleton.model.dtype)
            if self.gated_mlp and isinstance(mlp, nn.Module) and fused.is_gated_mlp(mlp):
                layer.mlp = self.gated_mlp(mlp)
        # Only the head reads the last layer's output, so its MLP skips the tokens that predict no trained one. A router
        # still sees every token, for its balance.
        is_short = features.short_last_mlp and index == self.skeleton.layer_count - 1
        return DecoderLayerPipe(
            layer,
            index,
            self.circuit,
            routers=self.skeleton.routers_in(index) if features.router_statistics else (),
            last_mlp=("mlp.experts" if hasattr(mlp, "experts") else "mlp") if is_short else None,
            token_wise=self._token_wise(layer),
            prefetch=prefetch,
        )

    def head(
        self,
        parts: Mapping[str, Part],
        logit_scale: float = 1.0,
        scorer: Scorer = score,
        logits_per_chunk: int | None = None,
    ) -> HeadPipe:
        finals = self.circuit.wiring.final_parts if self.features.fused_ops else ()
        return HeadPipe(
            parts,
            self.circuit,
            direct_head=(self.skeleton.head_name, self.transform_logits) if self.features.direct_head else None,
            scorer=scorer,
            chunk_tokens=chunk_tokens(self.skeleton.decoder.config.vocab_size, logits_per_chunk),
            norms=[name for name in finals if fused.is_token_norm(parts[name])],
            logit_scale=logit_scale,
            router_count=len(self.skeleton.router_names),
        )

    def _token_wise(self, layer: nn.Module) -> list[str]:
        """The paths of its MLPs, experts and norms. The proof has seen a short last MLP treat each token alone."""
        paths = ["mlp"] if self.features.short_last_mlp and not self.skeleton.experts and hasattr(layer, "mlp") else []
        for path, module in layer.named_modules():
            is_norm = self.features.fused_ops and fused.is_token_norm(module)
            is_inside = f"{path}.".startswith(tuple(f"{outer}." for outer in paths))
            if not is_inside and (is_norm or isinstance(module, fused.GatedMlp | Experts)):
                paths.append(path)
        return paths
