"""A model's safetensors files, in a folder or on the Hub."""

import json
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorapipe.core.pretrained import find_commit, find_model_file
from lorapipe.errors import UserError

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class TensorFiles:
    """A Hub model's shards are downloaded only by the ranks that read them."""

    def __init__(self, location: str, revision: str | None) -> None:
        self.location = location
        # All shards come from one commit, and the Hub is asked for each only once.
        self._find = cache(partial(find_model_file, location, revision=find_commit(location, revision)))
        self._files = self._read_index()
        self.keys = self._files.keys()

    def read(self, key: str) -> Tensor:
        try:
            return self._open(self._files[key]).get_tensor(key)
        except SafetensorError as error:
            raise self.error(f"{self._files[key]} lacks {key}, which the index puts there") from error

    def check(self) -> None:
        if Path(self.location).is_dir():
            self.fetch(self.keys)

    def fetch(self, keys: Iterable[str]) -> None:
        for file in sorted({self._files[key] for key in keys}):
            self._open(file)

    def error(self, fault: str) -> UserError:
        return UserError(f"model = '{self.location}': {fault}. Download or copy the model again.")

    def _read_index(self) -> dict[str, str]:
        if self._find(_SINGLE_FILE):
            return dict.fromkeys(self._open(_SINGLE_FILE).keys(), _SINGLE_FILE)
        index = self._find(_INDEX)
        if index is None:
            raise UserError(
                f"model = '{self.location}' has neither {_SINGLE_FILE} nor {_INDEX}. Only safetensors weights are "
                "read: load others with Transformers and call save_pretrained."
            )
        try:
            return json.loads(index.read_bytes())["weight_map"]
        except (ValueError, KeyError) as error:
            raise self.error(f"{_INDEX} is not a valid index") from error

    def _open(self, file: str) -> Any:
        path = self._find(file)
        if path is None:
            raise self.error(f"the shard {file} is missing")
        try:
            return safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise self.error(f"{file} is cut off or damaged ({error})") from error
