"""Finding a pretrained model's files, in a folder or on the Hub."""

from pathlib import Path

from huggingface_hub import ResolvedRevision
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file, resolve_revision

from lorapipe.errors import UserError


def find_commit(model: str, revision: str | None) -> str | None:
    """What a Hub branch or tag points to now. Where that cannot be told, as for a folder, `revision` itself."""
    found = resolve_revision(model, revision)
    return found.resolved if isinstance(found, ResolvedRevision) else revision


def read_model_config(model: str, revision: str | None = None) -> PreTrainedConfig:
    """Always of Transformers' own class, as the layers are, even where the model brings code too, as Phi-3 does."""
    try:
        config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"model = '{model}' needs code of its own for its layers. lorapipe runs only architectures that "
                "Transformers has, whatever trust_remote_code says."
            ) from error
        place = "the folder has no usable config.json" if Path(model).is_dir() else "no such folder or Hub model"
        raise UserError(f"model = '{model}': {place}.\n{_first_line(error)}") from error
    vars(config).pop("auto_map", None)  # An export would name files that it does not have.
    return config


def find_model_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """The file's local path, once downloaded if need be; None when the model has no such file."""
    try:
        path = cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        raise UserError(f"model = '{model}': cannot get {name}.\n{_first_line(error)}") from error
    return Path(path) if path else None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
