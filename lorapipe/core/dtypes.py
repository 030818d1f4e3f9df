"""Dtypes as text."""

import torch


def name_of_dtype(dtype: torch.dtype) -> str:
    """As a config spells it, and as `getattr(torch, ...)` reads it back."""
    return str(dtype).removeprefix("torch.")
