"""Finding the features that a model passes with, or the reason to refuse it."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig

from lorapipe.errors import first_line
from lorapipe.models.features import Features, Proof
from lorapipe.models.ops.recurrent import is_recurrent
from lorapipe.models.proof.idle import find_idle_linears
from lorapipe.models.proof.probe import Probe
from lorapipe.models.proof.sdpa import sdpa_ignores_an_argument
from lorapipe.models.proof.trials import MismatchError, Trials
from lorapipe.models.skeleton import UnsupportedModelError
from lorapipe.models.wiring.masks import trace_masks
from lorapipe.models.wiring.slots import Wiring
from lorapipe.models.wiring.tracing import trace_shape, trace_wiring

logger = logging.getLogger(__name__)

Changes = list[dict[str, Any]]
"""Each sets some fields of `Features`."""


def prove(model_config: PreTrainedConfig, specialize_layer: Callable[[nn.Module], None], *, can_pack: bool) -> Proof:
    """Raises `UnsupportedModelError`."""
    attempt = partial(_prove, model_config, specialize_layer, can_pack)
    with undisturbed():
        try:
            return attempt(is_shrunk=True)
        except UnsupportedModelError as refusal:
            if refusal.__cause__ is not None:  # The model's own code failed, perhaps only because it was shrunk.
                with suppress(UnsupportedModelError):
                    return attempt(is_shrunk=False)
            raise


def _prove(
    model_config: PreTrainedConfig,
    specialize_layer: Callable[[nn.Module], None],
    can_pack: bool,
    *,
    is_shrunk: bool,
) -> Proof:
    make_probe = partial(Probe, model_config, is_shrunk=is_shrunk)
    with _refusing("Transformers cannot build it"):
        probe = make_probe(torch.float32)
    with _refusing("its forward does not run layer by layer"):
        proof = Proof(
            trace_wiring(probe.skeleton, probe.run_layer), (), Features(), layer_kinds=probe.kinds, is_shrunk=is_shrunk
        )
    try:
        with _refusing("its masks cannot be traced"):
            proof = replace(proof, masks=trace_masks(probe.skeleton, proof.wiring))
    except UnsupportedModelError as reason:
        logger.debug("Not using lorapipe's attention: %s", reason)

    @cache
    def trials(seed: int) -> Trials:
        return Trials(make_probe(torch.float32, seed=seed) if seed else probe, proof, specialize_layer, seed)

    @cache
    def failure(features: Features) -> UnsupportedModelError | None:
        # Rounding can tip a router's choice or a clamp. That does not happen again with other weights; a fault does.
        for seed in (0, 1):
            try:
                with _refusing("it fails in a pipeline"):
                    trials(seed).check(features)
                return None
            except UnsupportedModelError as error:
                found = error
                if not isinstance(error, MismatchError):
                    break
        logger.debug("Not using %s: %s", features, found)
        return found

    with _refusing("it fails on rows of text"):
        idle_linears = find_idle_linears(probe)
        is_direct = trials(0).has_direct_head()
    features = _search(failure, *_candidates(probe, proof, can_pack, is_direct))
    return replace(
        proof,
        wiring=_with_half_precision_dtypes(proof.wiring, make_probe),
        features=features,
        idle_linears=idle_linears,
    )


def _candidates(probe: Probe, proof: Proof, can_pack: bool, is_direct: bool) -> tuple[Changes, Changes]:
    """The ways to attend, each of which builds on the one before; and the replacements, which stand alone."""
    skeleton = probe.skeleton
    config, last = skeleton.decoder.config, skeleton.layers[-1]
    has_state = any(map(is_recurrent, skeleton.layers))
    attention: Changes = []
    if skeleton.model._supports_sdpa and not sdpa_ignores_an_argument(probe):
        attention.append({"attention": "sdpa"})
    if any(proof.masks):
        attention.append({"attention": "spans"})
        attention += [{"attention": "spans", "packing": True}] * can_pack
        attention += [{"attention": "spans", "packing": True, "shared_prefixes": True}] * (can_pack and not has_state)
    applies = {
        "experts": bool(skeleton.experts),
        "fused_ops": True,
        "recurrent": has_state,
        "short_last_mlp": hasattr(last, "mlp"),
        "host_tables": True,
        "direct_head": is_direct,
        # Models without this setting balance their experts by a bias, and their scores are no softmax.
        "router_statistics": bool(skeleton.router_names) and hasattr(config, "router_aux_loss_coef"),
    }
    return attention, [{name: True} for name, is_applicable in applies.items() if is_applicable]


def _search(
    failure: Callable[[Features], UnsupportedModelError | None], attention: Changes, replacements: Changes
) -> Features:
    """Most models pass with everything, in one trial."""
    together = {name: value for each in replacements for name, value in each.items()}
    if attention and not failure(best := Features(**attention[-1], **together)):
        return best
    features = Features()
    if refusal := failure(features):
        raise refusal
    for group in ([together], replacements):
        for change in group:
            if not failure(candidate := replace(features, **change)):
                features = candidate
        if features == Features(**together):
            break
    better = (replace(features, **change) for change in reversed(attention))
    return next((candidate for candidate in better if not failure(candidate)), features)


def _with_half_precision_dtypes(wiring: Wiring, make_probe: Callable[[torch.dtype], Probe]) -> Wiring:
    """In float32 it cannot be seen which tensors a model keeps in float32 whatever its dtype."""
    try:
        with _refusing("it fails in half precision"):
            probe = make_probe(torch.bfloat16)
            pairs = list(zip(wiring.slots, trace_shape(probe.skeleton, probe.run_layer).slots, strict=True))
    except UnsupportedModelError:  # It still trains in float32, and in half precision fails as the stock model does.
        return wiring
    return replace(wiring, slots=tuple(replace(slot, dtype_name=half.dtype_name) for slot, half in pairs))


@contextmanager
def _refusing(reason: str) -> Iterator[None]:
    """A model's code can raise anything when it is run in a way that it was not written for."""
    try:
        yield
    except (UnsupportedModelError, MemoryError):
        raise
    except Exception as error:
        cause = first_line(error)
        raise UnsupportedModelError(f"{reason} ({type(error).__name__}: {cause})") from error


@contextmanager
def undisturbed() -> Iterator[None]:
    """Leaves the random numbers as they were. What the libraries say of the probe is not about the run."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
