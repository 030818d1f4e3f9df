"""The layout of a model that only generates or is scored."""

from collections.abc import Sequence

from lorapipe.core.layout import Layout
from lorapipe.errors import UserError
from lorapipe.models import CausalLMPipe
from lorapipe.models.decoding.budget import CacheBudget
from lorapipe.planner.hardware import Hardware
from lorapipe.planner.partition import layer_bytes, split_by_size
from lorapipe.planner.report import show_bytes


def plan_inference(
    models: Sequence[CausalLMPipe], hardware: Hardware, budget: CacheBudget | None, tokens: int, rows: int
) -> Layout:
    """The models share their frozen weights. With a budget, they write so many rows of up to so many tokens.

    A new token takes as long as reading the weights, so a split by their size is also an even split of the time.
    """
    model, config = models[0], models[0].config
    layout, sizes = split_by_size(config, model, hardware), layer_bytes(model)
    if budget:
        budget.check(layout, tokens)
    for other in models[1:]:
        for name, parameter in other.trainable.parameters.items():
            sizes[other.layer_index(name)] += parameter.nbytes
    for stage, device in enumerate(hardware.smallest_devices(layout.stages, config.use_column_major_topology)):
        layers = layout.layers_of(stage)
        weights = sum(sizes[index] for index in layers)
        cache = budget.peak_bytes(layers, tokens, rows, layout.stages) if budget else 0
        # Offloaded weights are counted among the sizes, though the GPU holds only one layer's.
        if config.check_memory and not config.offload_mlp_to_cpu and weights + cache > device.room:
            raise UserError(
                f"The model does not fit: stage {stage} is predicted to need {show_bytes(weights)} for weights and "
                f"{show_bytes(cache)} for its cache, and has room for {show_bytes(device.room)}. "
                "Raise pipeline_stages, set load_in_4bit = true, or lower sampling.cache_gib. To try it as it is, "
                "set check_memory = false."
            )
    return layout
