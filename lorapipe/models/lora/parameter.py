"""An adapter on a bare parameter, such as a router's matrix."""

from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import nn
from torch.func import functional_call


class AdaptedParameter(ParamWrapper):
    """PEFT's wrapper gives its module a new class in every call, which is slow and cannot be compiled."""

    @classmethod
    def of(cls, wrapper: nn.Module) -> "AdaptedParameter":
        """Takes over all that it holds."""
        adapted: Any = object.__new__(cls)
        vars(adapted).update(vars(wrapper))
        return adapted

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (adapter,) = self.active_adapters
        if adapter not in self.lora_A:
            return self.base_layer(*args, **kwargs)
        weight = self.get_param() + self.get_delta_weight(adapter)
        return functional_call(self.base_layer, {self.parameter_name: weight}, args, kwargs, tie_weights=False)
