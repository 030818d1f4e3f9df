"""Importing the user's own Python files and modules, whose objectives and architectures register themselves."""

import hashlib
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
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
            module = import_plugin(plugin, search_folders(findings.path))
            plugins[index] = plugin if _is_module_name(plugin) else module.__file__
        except (Exception, SystemExit) as error:
            findings.mistake(f"plugins: {show(plugin)}: {describe_failure(error)}", "plugins")
            findings.unreadable.add("rl")


def find_rewards(values: dict[str, Any], findings: Findings) -> None:
    """Makes the files' paths in `rl.rewards` absolute. A process of its own will import them."""
    rewards = values["rl"].get("rewards") if isinstance(values.get("rl"), dict) else None
    for index, reward in enumerate(rewards if isinstance(rewards, list) else ()):
        place, _, function = str(reward).rpartition(":")
        try:
            if not place or not function.isidentifier():
                raise UserError("write it as 'file.py:function'.")
            if _is_module_name(place):
                _search_too(search_folders(findings.path))
            else:
                values["rl"]["rewards"][index] = f"{find_file(place, search_folders(findings.path))}:{function}"
        except UserError as error:
            findings.mistake(f"rl.rewards: {show(reward)}: {error}", "rl.rewards")


def _is_module_name(plugin: str) -> bool:
    return not plugin.endswith(".py") and all(part.isidentifier() for part in plugin.split("."))


def import_plugin(plugin: str, folders: Sequence[Path]) -> ModuleType:
    if _is_module_name(plugin):
        _search_too(folders)
        return import_module(plugin)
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
    return sys.modules[name]


def _search_too(folders: Sequence[Path]) -> None:
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]


def describe_failure(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"importing it failed with {type(error).__name__}: {error}{place}"
