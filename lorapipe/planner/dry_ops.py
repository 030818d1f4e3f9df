"""Stand-ins for the operations that behave otherwise on the meta device than on a real one."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lorapipe.models.ops.attention.plain import sdpa_on_meta
from lorapipe.models.views import view


class DryOps(TorchFunctionMode):
    """For Transformers' own code. Where it asks whether a mask can be spared, the answer is no."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.__bool__, Tensor.__contains__) and args[0].is_meta:
            return False
        if function is F.scaled_dot_product_attention and not kwargs.get("dropout_p"):
            return sdpa_on_meta(args[0], args[1], args[2], kwargs.get("attn_mask"))
        return function(*args, **kwargs)


def with_dry_ops(layer: nn.Module) -> nn.Module:
    """Inside the layer's call, because a recomputation does not run under the modes that were on before."""

    def forward(*args: Any) -> Any:
        with DryOps():
            return layer(*args)

    return view(layer, forward=forward)
