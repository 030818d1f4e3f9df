"""Proofs that were found before, in this process or on this machine, under a digest of all that they depend on."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from pydantic import TypeAdapter
from transformers import PreTrainedConfig

from lorapipe.models.features import Proof

_AS_JSON = TypeAdapter(Proof)
_IN_THIS_PROCESS: dict[object, Proof] = {}


def cached_proof(
    model_config: PreTrainedConfig, pipe_facts: object, folder: Path | None, prove: Callable[[], Proof]
) -> Proof:
    """`pipe_facts` is what the pipe class adds to the proof. With no folder, nothing is kept on disk."""
    settings = {key: value for key, value in model_config.to_dict().items() if key != "_name_or_path"}
    key = type(model_config), repr(settings), pipe_facts
    if key not in _IN_THIS_PROCESS:
        _IN_THIS_PROCESS[key] = _from_disk(folder / f"{_digest(model_config, key)}.json", prove) if folder else prove()
    return _IN_THIS_PROCESS[key]


def _from_disk(path: Path, prove: Callable[[], Proof]) -> Proof:
    with suppress(OSError, ValueError):
        return _AS_JSON.validate_json(path.read_bytes())
    proof = prove()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_AS_JSON.dump_json(proof))
    return proof


def _digest(model_config: PreTrainedConfig, key: object) -> str:
    # A version number does not change with every change to lorapipe, or to a checkout of Transformers.
    folders = {Path(inspect.getfile(type(each))).parent for each in (model_config, model_config.get_text_config())}
    files = [path for folder in (*sorted(folders), Path(__file__).parents[1]) for path in sorted(folder.rglob("*.py"))]
    facts = key, torch.__version__, transformers.__version__, [path.read_bytes() for path in files]
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()
