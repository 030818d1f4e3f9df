"""The quantized formats that checkpoints are published in, each read by its own library."""
