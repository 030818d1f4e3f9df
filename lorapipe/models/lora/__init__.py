"""LoRA adapters: which modules get them, their forward and backward pass, and their norms."""
