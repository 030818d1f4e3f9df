"""The life of a run's processes: starting them, joining them, and ending them together."""
