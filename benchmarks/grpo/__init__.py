"""GRPO: its speed against TRL, and whether it learns."""
