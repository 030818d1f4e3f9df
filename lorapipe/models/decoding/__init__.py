"""Running pipeline layers token by token, with a cache."""
