"""Pipeline-parallel fine-tuning. The commands and the config file are public; no Python name is."""

__version__ = "0.1.0"
