"""The names in a run's folder, and the words with which its record says why the run ended early."""

import re

GIVEN_CONFIG = "config.toml"
SWEEP_CONFIG = "sweep.toml"
RESOLVED_CONFIG = "resolved_config.json"
EARLIER_STARTS = "earlier_starts"
METRICS = "metrics.jsonl"
LOCK = ".lock"
FINAL = "final"
BEST = "best_loss"
CHECKPOINT_PREFIX = "global_step"
PROGRESS = "progress.json"

DIVERGED = "diverged"
STOPPED_EARLY = "stopped early"


def folder_number(name: str, prefix: str) -> int | None:
    """The number that follows the prefix, or None for a name of any other form."""
    match = re.fullmatch(f"{prefix}([0-9]+)", name)
    return int(match[1]) if match else None
