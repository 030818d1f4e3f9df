"""The small files beside a model's weights, which an export copies. They are held in memory, by their relative path."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars
from transformers.dynamic_module_utils import get_relative_import_files

from lorapipe.core.pretrained import find_model_file
from lorapipe.errors import UserError, first_line

logger = logging.getLogger(__name__)

Files = dict[str, bytes]

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    "tokenizer*.json",
    "tokenizer.model*",
    "*.model",
    "*.tiktoken",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    *TEMPLATE_FILES,
)
MODEL_FILES = (CONFIG, GENERATION_CONFIG, "*processor_config.json", "LICENSE*", "NOTICE*", "USE_POLICY*")
SPECIAL_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_model_files(location: str | Path, revision: str | None = None) -> Files:
    return _read(_local_folder(str(location), revision, MODEL_FILES), MODEL_FILES)


def read_tokenizer_files(location: str | Path, revision: str | None = None, more: Sequence[str] = ()) -> Files:
    patterns = (*TOKENIZER_FILES, *more)
    folder = _local_folder(str(location), revision, (*patterns, "tokenization*.py"))
    files = _read(folder, patterns)
    return files | _read(folder, [path.name for path in _own_code(folder, json_in(files, TOKENIZER_CONFIG))])


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def json_in(files: Files, name: str) -> dict[str, Any]:
    """Empty where the file is missing or damaged. Transformers has already refused one that matters."""
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (TypeError, ValueError):
        return {}


def with_json(files: Files, name: str, value: dict[str, Any]) -> Files:
    """A file that already says the same keeps its bytes."""
    if json_in(files, name) == value:
        return files
    return files | {name: (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()}


def with_dtype(model_config: dict[str, Any], dtype_name: str) -> dict[str, Any]:
    """The config with its dtype replaced, in its parts (such as `text_config`) too, under the names that it uses."""

    def named(table: dict[str, Any]) -> dict[str, str]:
        return {key: dtype_name for key in ("dtype", "torch_dtype") if table.get(key)}

    # `transformers.js_config` is no part: its dtype is that of other files.
    parts = {key: part | named(part) for key, part in model_config.items() if isinstance(part, dict) and "." not in key}
    return model_config | parts | (named(model_config) or {"dtype": dtype_name})


def _local_folder(location: str, revision: str | None, patterns: Sequence[str]) -> Path:
    if Path(location).is_dir():
        return Path(location)
    try:
        with disable_progress_bars():
            return Path(snapshot_download(location, revision=revision, allow_patterns=list(patterns)))
    except (OSError, HfHubHTTPError) as error:
        # A cache that Transformers filled has all that a run needs, but no licence, for one.
        cause = first_line(error)
        cached = find_model_file(location, CONFIG, revision) or find_model_file(location, TOKENIZER_CONFIG, revision)
        if cached is None:
            raise UserError(f"Cannot get the files of {location}: {cause}") from error
        logger.warning("Not all files of %s can be fetched, so only those in the cache are copied: %s", location, cause)
        return cached.parent


def _read(folder: Path, patterns: Sequence[str]) -> Files:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    try:
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    except OSError as error:
        raise UserError(f"Cannot read the files in {folder}: {error}") from error


def _own_code(folder: Path, tokenizer_config: dict[str, Any]) -> Iterator[Path]:
    """The modules that a tokenizer's config names, and those that they import from beside them."""
    named = tokenizer_config.get("auto_map") or {}
    for reference in filter(None, named.get("AutoTokenizer", ()) if isinstance(named, dict) else named):
        yield (module := folder / f"{reference.rpartition('.')[0]}.py")
        with suppress(FileNotFoundError):  # The code may be another repository's.
            yield from map(Path, get_relative_import_files(module))
