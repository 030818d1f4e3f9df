"""What the proof found out about a model: how it is wired, and which of our faster paths it may take."""

from dataclasses import dataclass
from typing import Literal

from lorapipe.models.wiring.masks import Mask
from lorapipe.models.wiring.slots import Wiring


@dataclass(frozen=True)
class Features:
    """The defaults are the plain path: padded rows through Transformers' own modules."""

    attention: Literal["spans", "sdpa", "eager"] = "eager"
    """Ours, which needs no mask; or one of Transformers' own."""
    packing: bool = False
    shared_prefixes: bool = False
    experts: bool = False
    """Ours, which can be quantized, offloaded and adapted."""
    fused_ops: bool = False
    """Our norms and gated MLPs."""
    recurrent: bool = False
    """Its delta-rule layers take the kernel that we choose, and the boundaries of packed rows."""
    short_last_mlp: bool = False
    """The last layer's MLP runs only on the tokens that predict a trained one."""
    host_tables: bool = False
    router_statistics: bool = False
    direct_head: bool = False
    """The logits are the head's output, with no need to go through the model's `forward`."""


@dataclass(frozen=True)
class Proof:
    wiring: Wiring
    masks: tuple[tuple[Mask, ...], ...]
    """For each decoder layer."""
    features: Features
    idle_linears: frozenset[str] = frozenset()
    """Modules whose output the loss does not depend on, so that an adapter there would never train."""
    layer_kinds: tuple[int, ...] = ()
    """For each decoder layer, the first one like it."""
    is_shrunk: bool = True
    """Whether the model that was tried had narrow MLPs and a short vocabulary."""
