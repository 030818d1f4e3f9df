"""Where a config's values come from: the TOML file, `--set` and a DeepSpeed JSON file, and the paths that they name."""
