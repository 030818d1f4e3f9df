"""Frozen weights, stored plain or quantized, on the device or on the host."""
