"""Where lorapipe keeps what it can compute again."""

import os
from pathlib import Path


def cache_folder(cache_dir: str | None) -> Path:
    if cache_dir:
        return Path(cache_dir).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lorapipe"
