"""Whether Transformers' SDPA takes all that a model's layers pass to it. It drops the rest without a word."""

import inspect
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from lorapipe.models.ops.attention import ignored_arguments
from lorapipe.models.proof.probe import Probe
from lorapipe.models.wiring.tracing import sample_ids

_IMPLEMENTATION = "lorapipe_strict_sdpa"
_SDPA = AttentionInterface()["sdpa"]
_IN_THE_MASK = ("indices", "block_indices")
"""Sparse attention's choice of keys, for kernels that take no mask."""


class _IgnoredArgumentError(Exception):
    pass


def sdpa_ignores_an_argument(probe: Probe) -> bool:
    """A cap on the scores, say, which the probe's are too small to reach."""
    model = probe.model_with(probe.run_layer)
    probe.skeleton.model.config._attn_implementation = _IMPLEMENTATION
    try:
        with torch.no_grad():
            model(sample_ids(probe.skeleton, (1, 5)), use_cache=False)
    except Exception as error:  # A model with an SDPA of its own does not know this name. The trials judge that one.
        return isinstance(error, _IgnoredArgumentError)
    return False


def _strict_sdpa(*args: Any, **kwargs: Any) -> Any:
    if set(ignored_arguments(kwargs)) - {*inspect.signature(_SDPA).parameters, *_IN_THE_MASK}:
        raise _IgnoredArgumentError
    return _SDPA(*args, **kwargs)


AttentionInterface.register(_IMPLEMENTATION, _strict_sdpa)
AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
