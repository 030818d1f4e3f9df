"""What is wrong with a config: bad values, unknown keys, conflicts, and keys that have no effect."""
