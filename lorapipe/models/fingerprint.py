"""A digest of the function that a model computes before its first update."""

import hashlib
from pathlib import Path

from lorapipe.models.pipe import CausalLMPipe

_KEYS = {"quantization", "load_in_4bit", "attn_implementation", "rope_scaling", "add_tokens", "from_scratch"}


def model_fingerprint(model: CausalLMPipe) -> str:
    """New adapters add nothing at first, so their rank and seed have no part in it."""
    config = model.config
    facts = [
        config.model_dump_json(include=_KEYS | ({"seed"} if config.from_scratch else set())),
        # Trained modules are not quantized, and not always held in the model's dtype.
        sorted(name for name in model.trainable.parameters if ".lora_" not in name),
        model.exported_config.to_json_string(use_diff=False),
        config.revision,
        (model.device.type, str(model.dtype), config.lora_weight_dtype),
        [_files(Path(folder)) for folder in (config.model, config.init_adapter) if folder],
        config.objective.logit_scale,
    ]
    if saved := model.source.saved_quantization:
        facts.append(saved)
    if model.fast_paths.fp8:
        facts.append("fp8_matmul")
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


def _files(folder: Path) -> list[tuple[str, int, int]]:
    """Sizes and times: hashing a hundred gigabytes of weights would take longer than the work that it saves."""
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("adapter_config.json")])
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
