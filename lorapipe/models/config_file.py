"""An export's config.json: the base model's own, with the keys that the run changed.

Transformers 5 would write the file afresh, with a rope that version 4 does not read and silently replaces.
"""

import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

logger = logging.getLogger(__name__)

Table = dict[str, Any]

_NOT_COMPARED = ("_name_or_path", "transformers_version", "dtype", "quantization_config", "auto_map", "rope_parameters")

# The families that differ in Transformers 4: by their names for the keys, by a rope for each type of layer, or by
# refusing any other key in a scaling.
_OWN_ROPE_NAMES = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "gpt_neox_japanese": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "gemma3_text": {"local_theta": "rope_local_base_freq"},
    "gemma3n_text": {"local_theta": "rope_local_base_freq"},
    "modernbert-decoder": {"rope_theta": "global_rope_theta", "local_theta": "local_rope_theta"},
}
_ROPE_BY_LAYER_TYPE = ("gemma3_text", "gemma3n_text", "modernbert-decoder", "olmo3")
_ONLY_SCALING_KEYS = {
    ("phi3", "longrope"): ("short_factor", "long_factor"),
    **{(family, kind): ("factor",) for family in ("olmo", "olmo2") for kind in ("linear", "dynamic")},
}


def edited_config(base: Table, trained: PreTrainedConfig) -> Table:
    """`base` is the content of the base model's file. Its dtype and its quantization are left as they are."""
    wanted = _as_json(trained)
    if base.get("model_type") != trained.model_type:  # Only the text model of this checkpoint is a causal model.
        base = json.loads(trained.to_json_string())
    # The code that `auto_map` names was not trained, and is not copied.
    edited = {key: value for key, value in base.items() if key != "auto_map"}
    edited = _with_changes(edited, _as_read(edited), wanted)
    least_changed = _with_rope(edited, wanted, _as_read(edited), adds_newer=False)
    in_both_forms = _with_rope(edited, wanted, {}, adds_newer=True)
    # A family may read the older keys in its own way, or not at all, so each form is tried.
    for form in (least_changed, in_both_forms, _with_newer_rope_only(edited, wanted)):
        if _ropes(_as_read(form)) == _ropes(wanted):
            return form
    logger.warning(
        "Transformers does not read this rope from the config of a %s model, so it will refuse the exports or give "
        "them other positions. Choose another [rope_scaling] type, or none.",
        trained.model_type,
    )
    return in_both_forms


def without_quantization(config: Table) -> Table:
    """A multimodal checkpoint may have it in its `text_config`."""
    parts = {key: without_quantization(part) for key, part in config.items() if key == "text_config" and part}
    return {key: value for key, value in (config | parts).items() if key != "quantization_config"}


def _as_json(config: PreTrainedConfig) -> Table:
    return json.loads(config.to_json_string(use_diff=False))


def _as_read(content: Table) -> Table:
    """With the defaults filled in, and the older keys translated. Empty if Transformers refuses it."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(content))
        try:
            return _as_json(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        except (KeyError, TypeError, ValueError, StrictDataclassError):
            return {}


def _parts(config: Table) -> dict[str, Table]:
    return {key: part for key, part in config.items() if isinstance(part, dict) and "model_type" in part}


def _with_changes(content: Table, before: Table, after: Table) -> Table:
    edited = dict(content)
    for key, value in after.items():
        if key in _NOT_COMPARED or before.get(key) == value:
            continue
        if key not in _parts(after) or key not in _parts(before):
            edited[key] = value
        elif part := _with_changes(content.get(key) or {}, before[key], value):
            edited[key] = part
    return edited


def _ropes(config: Table) -> list[Table]:
    def essential(rope: Table) -> Table:
        return {key: essential(each) if isinstance(each, dict) else each for key, each in rope.items() if key != "type"}

    parts = (rope for _, part in sorted(_parts(config).items()) for rope in _ropes(part))
    return [essential(config.get("rope_parameters") or {}), *parts]


def _with_rope(content: Table, wanted: Table, current: Table, *, adds_newer: bool) -> Table:
    """The rope under the keys of Transformers 4, unless `current` says that the file has it so already."""
    edited = dict(content)
    for key, part in _parts(wanted).items():
        if own := _with_rope(content.get(key) or {}, part, current.get(key) or {}, adds_newer=adds_newer):
            edited[key] = own
    rope, has_newer = wanted.get("rope_parameters"), "rope_parameters" in content
    if not rope or (not has_newer and _ropes(current)[0] == _ropes(wanted)[0]):
        return edited
    older = _older_rope_keys(rope, wanted["model_type"])
    older = {key: value for key, value in older.items() if value is not None or key in content}
    return edited | older | ({"rope_parameters": rope} if has_newer or adds_newer else {})


def _with_newer_rope_only(content: Table, wanted: Table) -> Table:
    parts = {key: _with_newer_rope_only(content.get(key) or {}, part) for key, part in _parts(wanted).items()}
    edited = content | {key: part for key, part in parts.items() if part}
    if rope := wanted.get("rope_parameters"):
        edited = {key: value for key, value in edited.items() if key != "rope_scaling"} | {"rope_parameters": rope}
    return edited


def _older_rope_keys(rope: Table, model_type: str) -> Table:
    """Where each layer type has its own rope, these keys describe that of the layers which see the whole row."""
    scaling = dict(rope.get("full_attention") or rope) if model_type in _ROPE_BY_LAYER_TYPE else dict(rope)
    kind = scaling.get("rope_type")
    if kind in (None, "axial"):  # Version 4 has no such keys for a vision tower, or for a later family.
        return {}
    keys = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    values = keys | {"local_theta": (rope.get("sliding_attention") or {}).get("rope_theta")}
    keys |= {name: values[key] for key, name in _OWN_ROPE_NAMES.get(model_type, {}).items() if values.get(key)}
    if only := _ONLY_SCALING_KEYS.get((model_type, kind)):
        scaling = {"type": kind} | {key: scaling[key] for key in only}
    return keys | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}
