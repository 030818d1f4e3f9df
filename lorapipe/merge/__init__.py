"""Merging a LoRA adapter into its base model, one tensor at a time."""

from lorapipe.merge.merging import merge_adapter

__all__ = ["merge_adapter"]
