"""A model's own `forward`, run with stand-ins for its layers and with blanks for the weights that a stage lacks.

So whatever the model does outside its layers, from rotary tables to a multiplier on the logits, is done by its code.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorapipe.models.skeleton import Part, Skeleton, stored_buffers
from lorapipe.models.views import deep_view, view, with_replaced
from lorapipe.models.wiring.calls import Call, as_call
from lorapipe.models.wiring.slots import Wiring

StandIn = Callable[[int, Call], Any]
"""Is called in place of the decoder layer of that index."""


class _Enough(Exception):
    """Leaves the model's `forward` once the last layer that matters has been called."""


class Trunk:
    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        """The skeleton must not have adapters yet."""
        self._device, self._dtype = device, skeleton.model.dtype
        self._decoder_name, self._layers_name = skeleton.decoder_name, skeleton.layers_name
        self._layers = list(skeleton.layers)
        # In training mode some models would skip layers at random.
        self._model = deep_view(with_replaced(skeleton.model, {self._layers_name: nn.ModuleList()})).eval()
        for module in self._model.modules():
            for leaf, buffer in module.named_buffers(recurse=False):
                setattr(module, leaf, buffer.to(device))
            for leaf, tensor in [*module.named_parameters(recurse=False), *stored_buffers(module)]:
                setattr(module, leaf, nn.Parameter(self._blank(tensor.shape, tensor.dtype), requires_grad=False))

    def run(self, inputs: Mapping[str, Tensor], parts: Mapping[str, Part], stand_in: StandIn) -> Any:
        """The decoder's output for `input_ids`, and for `position_ids`, a mask and a cache if they are given."""
        model = with_replaced(self._model, {**parts, self._layers_name: stand_ins(self._layers, stand_in)})
        return model.get_submodule(self._decoder_name)(**{"use_cache": False, **inputs}, return_dict=True)

    def calls(self, wiring: Wiring, inputs: Mapping[str, Tensor], parts: Mapping[str, Part], count: int) -> list[Call]:
        """The arguments of the first `count` layers. Any that come from another layer are blank."""
        calls: list[Call] = []

        def record(index: int, call: Call) -> Any:
            calls.append(call)
            if len(calls) == count:
                raise _Enough
            return self._result(wiring, index, inputs, {})

        with suppress(_Enough):
            self.run(inputs, parts, record)
        return calls

    def finish(
        self, wiring: Wiring, inputs: Mapping[str, Tensor], parts: Mapping[str, Part], slots: Mapping[int, Tensor]
    ) -> Any:
        """The decoder's output, had its layers returned these."""
        return self.run(inputs, parts, lambda index, _: self._result(wiring, index, inputs, slots))

    def logits(self, parts: Mapping[str, Part], decoder_output: Callable[[], Any], rows: int, tokens: int) -> Tensor:
        model = with_replaced(self._model, parts)
        decoder = view(model.get_submodule(self._decoder_name), forward=lambda *_, **__: decoder_output())
        input_ids = torch.zeros(rows, tokens, dtype=torch.int64, device=self._device)
        return with_replaced(model, {self._decoder_name: decoder})(input_ids, use_cache=False, return_dict=True).logits

    def _result(self, wiring: Wiring, index: int, inputs: Mapping[str, Tensor], known: Mapping[int, Tensor]) -> Any:
        layer, tensors = wiring.layers[index], dict(known)
        for _, number in layer.returns:
            if number not in tensors:
                slot = wiring.slots[number]
                tensors[number] = self._blank(slot.shape(*inputs["input_ids"].shape), slot.dtype(self._dtype))
        return layer.result(tensors)

    def _blank(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeros that take no memory."""
        return torch.zeros((), dtype=dtype, device=self._device).expand(shape)


def is_logit_transform(skeleton: Skeleton, wiring: Wiring, transform: Callable[[Tensor], Tensor]) -> bool:
    """Whether the model does just this around its head, also to values large enough for a cap to bite."""
    values = torch.linspace(-1, 1, skeleton.decoder.config.vocab_size) * torch.logspace(0, 3, 4)[:, None, None]
    values = values.to(skeleton.model.dtype)
    head = view(skeleton.model.get_submodule(skeleton.head_name), forward=lambda hidden: hidden)
    trunk = Trunk(skeleton, torch.device("cpu"))
    output_class = type(trunk.finish(wiring, {"input_ids": torch.ones(1, 1, dtype=torch.int64)}, {}, {}))
    own = trunk.logits({skeleton.head_name: head}, lambda: output_class(last_hidden_state=values.clone()), 4, 1)
    ours = transform(values)
    return own.shape == ours.shape and torch.allclose(own.float(), ours.float(), rtol=4 * torch.finfo(values.dtype).eps)


def stand_ins(layers: list[nn.Module], stand_in: StandIn) -> nn.ModuleList:
    """Views, because a model's loop may read its layers' attributes."""

    def forward(index: int, /, *args: Any, **kwargs: Any) -> Any:
        return stand_in(index, as_call(*args, **kwargs))

    return nn.ModuleList(view(layer, forward=partial(forward, index)) for index, layer in enumerate(layers))
