"""lorapipe and TRL on the same rows, alternately."""
