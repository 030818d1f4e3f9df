"""The config of a command that runs a model without training it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorapipe.config.findings import Findings
from lorapipe.config.load import checked
from lorapipe.config.schema import Config, InferenceConfig
from lorapipe.config.sources.export import check_export, has_tokenizer, is_adapter, values_of_export
from lorapipe.config.sources.overrides import apply_override
from lorapipe.config.sources.toml_file import parse_toml, read_text
from lorapipe.errors import UserError

_OF_THE_BASE = ("model_revision", "from_scratch", "rope_scaling", "rope_theta", "max_position_embeddings", "add_tokens")


def load_inference_config(
    path: Path | None, exports: Sequence[Path], overrides: Sequence[str], *, scores: bool, world_size: int | None = None
) -> Config:
    """With no file, the first export says what it is.

    Only the datasets that it `scores` need to exist.
    """
    for export in exports:
        check_export(export)
    if path is None and not exports:
        raise UserError("Give --config, or an export of a run as --adapter.")
    findings = Findings(path or exports[0])
    values = parse_toml(read_text(path), findings) if path else values_of_export(exports[0])
    if exports and has_tokenizer(exports[0]):
        values["tokenizer"] = str(exports[0].absolute())
        values.pop("chat_template", None)
    if exports and not is_adapter(exports[0]):
        # A whole model has these built in.
        values = {key: value for key, value in values.items() if key not in _OF_THE_BASE}
        values["model"] = str(exports[0].absolute())
    for override in overrides:
        apply_override(values, override, findings)
    for key in "output_dir", "resume_from_checkpoint", "sample_prompts", "pipeline_schedule", "sweep":
        values.pop(key, None)
    if exports and not (scores and "rl" in values):  # Scoring under [rl] needs init_adapter as the reference.
        values.pop("init_adapter", None)
    if not scores:
        for key in "eval_datasets", "rl", "rejected_sampling":
            values.pop(key, None)
    if isinstance(datasets := values.get("datasets"), list) and not scores:
        # An Axolotl file may name the chat template.
        has_template = exports and has_tokenizer(exports[0])
        values["datasets"] = [] if has_template else [each for each in datasets if _is_axolotl(each)]
    config = checked(values, findings, InferenceConfig, world_size)
    return config.model_copy(update={"full_fine_tune": False, "modules_to_save": (), "compile": False})


def _is_axolotl(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("dataset_type") == "axolotl"
