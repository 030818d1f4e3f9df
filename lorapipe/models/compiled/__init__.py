"""Layers and the head under `torch.compile`."""
