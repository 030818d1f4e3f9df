"""Importing the user's own Python files and modules, whose objectives and architectures register themselves."""

import hashlib
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from lorapipe.config.findings import Findings, show
from lorapipe.config.sources.paths import find_file, search_folders
from lorapipe.errors import UserError


def import_plugins(values: dict[str, Any], findings: Findings) -> None:
    """Runs before validation, since a plugin brings keys. It makes the files' paths in `values` absolute."""
    plugins = values.get("plugins", [])
    if not isinstance(plugins, list) or not all(isinstance(plugin, str) for plugin in plugins):
        findings.unreadable.add("rl")  # Validation names the mistake, and the objective may be the plugin's.
        return
    for index, plugin in enumerate(plugins):
        try:
            plugins[index] = _import(plugin, search_folders(findings.path))
        except (Exception, SystemExit) as error:
            findings.mistake(f"plugins: {show(plugin)}: {_cause(error)}", "plugins")
            findings.unreadable.add("rl")


def _import(plugin: str, folders: Sequence[Path]) -> str:
    if not plugin.endswith(".py") and all(part.isidentifier() for part in plugin.split(".")):
        _search_too(folders)
        import_module(plugin)
        return plugin
    path = find_file(plugin, folders)
    # By its content, so that a file that was edited is imported again, and no file hides an installed module.
    name = f"plugin_{hashlib.sha256(os.fsencode(path) + Path(path).read_bytes()).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        if not (spec and spec.loader):
            raise UserError("a plugin is a file that ends in .py, or the name of a module.")
        _search_too([Path(path).parent])
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return path


def _search_too(folders: Sequence[Path]) -> None:
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]


def _cause(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"importing it failed with {type(error).__name__}: {error}{place}"
