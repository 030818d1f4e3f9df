"""The names in a run's folder, and the endings that its record can name. The run writes them, and `compare` reads."""

GIVEN_CONFIG = "config.toml"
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
