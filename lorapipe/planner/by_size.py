"""A layout from the layers' sizes alone, for a model that cannot be traced."""

from lorapipe.config import Config
from lorapipe.core.layout import Layout, Schedule, chunks_per_stage
from lorapipe.models import CausalLMPipe
from lorapipe.planner.hardware import Hardware
from lorapipe.planner.partition import balance, check_stage_layers, too_many_stages


def split_by_size(config: Config, model: CausalLMPipe, hardware: Hardware) -> Layout:
    """Each GPU gets weights in proportion to its memory. With no forecast, each `'auto'` saves all that it can."""
    ranks, layer_count = len(hardware.devices), model.skeleton.layer_count
    stages = config.pipeline_stages
    if stages == "auto":
        most = layer_count // (2 if config.pipeline_schedule == "dualpipev" else 1)
        stages = max(count for count in range(1, max(1, most) + 1) if ranks % count == 0)
    schedule: Schedule = "dualpipev" if config.pipeline_schedule == "dualpipev" and stages > 1 else "1f1b"
    chunks = stages * chunks_per_stage(schedule)
    devices = hardware.smallest_devices(stages, config.use_column_major_topology)
    embedding, *layers, head = _layer_bytes(model)

    def fullness(chunk: int, start: int, stop: int) -> float:
        size = sum(layers[start:stop]) + embedding * (chunk == 0) + head * (chunk == chunks - 1)
        return size / devices[min(chunk, 2 * stages - 1 - chunk)].room

    check_stage_layers(config, layer_count)
    split = config.stage_layers or balance(layer_count, chunks, fullness)
    if split is None:
        raise too_many_stages(config, layer_count)
    return Layout(split, split if config.activation_checkpointing else (0,) * chunks, ranks // stages, schedule)


def _layer_bytes(model: CausalLMPipe) -> list[float]:
    """Of each pipeline layer's weights on its device, roughly."""
    skeleton, (bnb, hqq) = model.skeleton, (model.quantization.bnb, model.quantization.hqq)
    bits = hqq.nbits if hqq else bnb and bnb.bits
    sizes = [0.0] * (skeleton.layer_count + 2)
    for name, parameter in skeleton.model.named_parameters(remove_duplicate=False):
        if skeleton.is_text(name):
            is_quantized = skeleton.layer_of(name) is not None and not parameter.requires_grad
            width = bits / 8 if bits and is_quantized else model.dtype.itemsize
            sizes[model.layer_index(name)] += parameter.numel() * width
    if model.first_trainable_layer > 0 and model.device.type == "cuda":
        sizes[0] = 0  # A frozen embedding stays on the host.
    return sizes
