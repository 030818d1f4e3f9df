"""Proofs that were found before, in this process or on this machine, under a digest of all that they depend on."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from pydantic import TypeAdapter
from transformers import PreTrainedConfig

T = TypeVar("T")

_IN_THIS_PROCESS: dict[object, Any] = {}


def cached_proof(
    kind: type[T], model_config: PreTrainedConfig, pipe_facts: object, folder: Path | None, prove: Callable[[], T]
) -> T:
    """`pipe_facts` is what the pipe class adds to the proof. With no folder, nothing is kept on disk."""
    settings = {key: value for key, value in model_config.to_dict().items() if key != "_name_or_path"}
    key = kind, type(model_config), repr(settings), pipe_facts
    if key not in _IN_THIS_PROCESS:
        path = folder and folder / f"{_digest(model_config, key)}.json"
        _IN_THIS_PROCESS[key] = _from_disk(path, TypeAdapter(kind), prove) if path else prove()
    return _IN_THIS_PROCESS[key]


def _from_disk(path: Path, as_json: TypeAdapter[T], prove: Callable[[], T]) -> T:
    with suppress(OSError, ValueError):
        return as_json.validate_json(path.read_bytes())
    proof = prove()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_json.dump_json(proof))
    return proof


def _digest(model_config: PreTrainedConfig, key: object) -> str:
    # A version number does not change with every change to lorapipe, or to a checkout of Transformers.
    folders = {Path(inspect.getfile(type(each))).parent for each in (model_config, model_config.get_text_config())}
    files = [path for folder in (*sorted(folders), Path(__file__).parents[1]) for path in sorted(folder.rglob("*.py"))]
    facts = key, torch.__version__, transformers.__version__, [path.read_bytes() for path in files]
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()
