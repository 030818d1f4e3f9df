"""What to tell the user of a model before it loads: the keys that do not fit it, and the paths that it takes."""

import logging
from collections.abc import Mapping, Sequence

from torch import nn

from lorapipe.config import Config
from lorapipe.errors import UserError
from lorapipe.models.features import Features
from lorapipe.models.skeleton import Skeleton

logger = logging.getLogger(__name__)


def check_fit(config: Config, skeleton: Skeleton, features: Features, longest_sequence: int) -> None:
    has_experts = bool(skeleton.experts) and features.experts
    if not has_experts and not isinstance(config.offload_mlp_to_cpu, bool) and config.offload_mlp_to_cpu:
        raise UserError("offload_mlp_to_cpu is a number of experts, but the model has none. Set it to true.")
    if config.load_balancing_loss_coef and not features.router_statistics:
        if skeleton.experts:
            raise UserError("load_balancing_loss_coef: this model's routers have no load-balancing loss. Remove it.")
        logger.warning("load_balancing_loss_coef has no effect: the model has no experts.")
    if config.sliding_window and features.attention != "spans":
        raise UserError("sliding_window needs lorapipe's attention, which this model cannot use. Remove it.")

    modules = skeleton.text_modules()
    tables = [name for name, module in modules.items() if isinstance(module, nn.Embedding)]
    limit = getattr(skeleton.decoder.config, "max_position_embeddings", None) or longest_sequence
    if longest_sequence > limit and any("pos" in name or name.endswith("wpe") for name in tables):
        raise UserError(
            f"The data has a row of {longest_sequence} tokens, and the model has learned only {limit} positions. Set "
            f"the dataset's sequence_len to {limit} or less."
        )


def check_full_fine_tune(skeleton: Skeleton, split_names: Sequence[str]) -> None:
    if split_names:
        raise UserError(
            f"full_fine_tune could not export this model: {split_names[0]} is only a part of a tensor on disk. "
            "Train an adapter, and merge it."
        )
    dtype, parameters = skeleton.model.dtype, skeleton.model.named_parameters()
    if wider := [name for name, parameter in parameters if skeleton.is_text(name) and parameter.dtype != dtype]:
        logger.warning("Weights that Transformers keeps in float32, such as %s, are rounded if they train.", wider[0])


def warn_of_plain_stacks(skeleton: Skeleton, quantizable: Mapping[str, bool]) -> None:
    """For a run that quantizes."""
    parameters = skeleton.layers.named_parameters(prefix=skeleton.layers_name)
    stacks = [name for name, each in parameters if each.ndim == 3 and each.shape[2] > 16 and name not in quantizable]
    if stacks:
        logger.warning("This model's stacks of matrices, such as %s, are not quantized and get no adapters.", stacks[0])


def describe_paths(features: Features, kernels: Sequence[str]) -> str:
    used = {
        "packed rows" if features.packing else "padded rows": True,
        "shared prefixes": features.shared_prefixes,
        "fused norms and MLPs where they fit": features.fused_ops,
        "lorapipe's experts": features.experts,
    }
    return ", ".join([*(name for name, is_used in used.items() if is_used), *kernels])
