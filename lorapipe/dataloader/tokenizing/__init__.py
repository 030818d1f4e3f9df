"""From a file's records to token ids and labels, which are cached on disk."""
