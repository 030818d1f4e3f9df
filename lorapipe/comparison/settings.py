"""The settings on which runs differ, and how they are spelled."""

import json
from collections.abc import Sequence
from typing import Any

from lorapipe.comparison.record import Key, is_table_list
from lorapipe.comparison.run import Run
from lorapipe.core.escaping import one_line

_LEFT_OUT = ("run_name", "output_dir", "resume_from_checkpoint")


def differing_keys(runs: Sequence[Run]) -> list[Key]:
    """Those that any run's user set, and whose values are not all equal. A table's keys stay together."""
    given = dict.fromkeys(key for run in runs for key in run.given_keys if key[0] not in _LEFT_OUT)
    tables = [key[0] for key in given]
    differing = (key for key in given if any(setting(run, key) != setting(runs[0], key) for run in runs))
    return sorted(differing, key=lambda key: tables.index(key[0]))


def setting(run: Run, key: Key) -> Any:
    """A key names a table only if it was given empty. What is in the table then comes under keys of its own."""
    value = run.record.value(*key)
    return {} if isinstance(value, dict) else [] if is_table_list(value) else value


def shown_settings(run: Run, keys: Sequence[Key]) -> dict[str, str]:
    """By dotted key, safe to print, and never shortened."""
    return {plain(".".join(key)): _shown(run, key) for key in keys}


def plain(text: str) -> str:
    """A user's text, so that it keeps to its line and its column."""
    return one_line(text).replace("\t", r"\t")


def _shown(run: Run, key: Key) -> str:
    value = setting(run, key)
    if value is None:
        return "default" if run.record.has_place_for(key) else "-"
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return plain(value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False))
