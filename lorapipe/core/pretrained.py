"""Finding a pretrained model's files, in a folder or on the Hub."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    ResolvedRevision,
    get_cached_repo_tree,
    hf_hub_download,
    is_offline_mode,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import resolve_revision

from lorapipe.errors import UserError, first_line

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja")

_absent_from_hub: set[tuple[str, str | None, str]] = set()
"""The Hub's cache notes this too, but not where it is read-only, nor behind every mirror."""


def find_commit(model: str, revision: str | None) -> str | None:
    """What a Hub branch or tag points to now. Where that cannot be told, as for a folder, `revision` itself."""
    found = resolve_revision(model, revision)
    return found.resolved if isinstance(found, ResolvedRevision) else revision


def read_model_config(model: str, revision: str | None = None) -> PreTrainedConfig:
    """Always of Transformers' own class, as the layers are, even where the model brings code too, as Phi-3 does."""
    try:
        config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        _raise_if_outage(error, model, "config.json")
        if "trust_remote_code" in str(error):
            raise UserError(
                f"model = '{model}' needs code of its own for its layers. lorapipe runs only architectures that "
                "Transformers has, whatever trust_remote_code says."
            ) from error
        place = "the folder has no usable config.json" if Path(model).is_dir() else "no such folder or Hub model"
        raise UserError(f"model = '{model}': {place}.\n{first_line(error)}") from error
    vars(config).pop("auto_map", None)  # An export would name files that it does not have.
    return config


def find_model_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """The file's local path, once downloaded if need be; None when the model has no such file.

    Transformers' `cached_file` would give None for a file that an outage hides, too.
    """
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    revision = find_commit(model, revision)
    try:
        if not _is_known_absent(model, name, revision):
            return Path(hf_hub_download(model, name, revision=revision))
    except (OSError, ValueError, HTTPError) as error:
        if isinstance(error, RemoteEntryNotFoundError) or _is_bare_404(error):
            _absent_from_hub.add((model, revision, name))
            return None
        _raise_if_outage(error, model, name)
        if not isinstance(error, LocalEntryNotFoundError):
            raise UserError(f"model = '{model}': cannot get {name}.\n{first_line(error)}") from error
    return None


def fetch_tokenizer_files(location: str, revision: str | None) -> None:
    """In an outage, Transformers would load a tokenizer from the files that are cached, without its template, say."""
    for name in _TOKENIZER_FILES:
        try:
            find_model_file(location, name, revision)
        except UserError as error:
            _raise_if_outage(error, location, name)  # Loading the tokenizer names any other fault.


def _is_known_absent(model: str, name: str, revision: str | None) -> bool:
    if (model, revision, name) in _absent_from_hub:
        return True
    if cached := try_to_load_from_cache(model, name, revision=revision):
        return not isinstance(cached, str)
    with suppress(CachedRepoTreeNotFoundError):  # `hf download` leaves a list of the commit's files.
        return name not in {file.path for file in get_cached_repo_tree(model, revision=revision)}
    return False


def _is_bare_404(error: BaseException) -> bool:
    """A mirror may not say what is missing, and the Hub's client then reports that it could not connect."""
    cause = error.__cause__
    is_404 = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
    return is_404 and isinstance(error, LocalEntryNotFoundError)


def _raise_if_outage(error: BaseException, model: str, name: str) -> None:
    """With `HF_HUB_OFFLINE` set, the user has chosen to take the cache for all that there is."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    failure = next((cause for cause in causes if isinstance(cause, HTTPError | LocalEntryNotFoundError)), None)
    status = failure.response.status_code if isinstance(failure, HfHubHTTPError) else None
    has_answered = status is not None and status < 500 and status != 429
    if failure and not has_answered and not _is_bare_404(failure) and not is_offline_mode():
        raise UserError(
            f"'{model}' is not a folder here, and the Hub cannot be reached to look for its {name}. Try again later, "
            f"or set HF_HUB_OFFLINE=1 to use only what is cached.\n{first_line(causes[-1])}"
        ) from error
