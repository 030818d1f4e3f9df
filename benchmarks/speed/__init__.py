"""lorapipe and TRL on the same rows, in turns."""
