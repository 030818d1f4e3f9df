"""Pipeline layers from modules that have their weights. The proof and the run build theirs by this same code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from lorapipe.models.circuit import Circuit
from lorapipe.models.features import Features
from lorapipe.models.layers import DecoderLayerPipe, HeadPipe
from lorapipe.models.ops import fused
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
            prefetch=prefetch,
        )

    def head(self, parts: Mapping[str, Part], logit_scale: float = 1.0) -> HeadPipe:
        return HeadPipe(
            parts,
            self.circuit,
            direct_head=(self.skeleton.head_name, self.transform_logits) if self.features.direct_head else None,
            vocab_size=self.skeleton.decoder.config.vocab_size,
            logit_scale=logit_scale,
            router_count=len(self.skeleton.router_names),
        )
