"""How a model's own `forward` connects its layers, and running that `forward` with the layers left out."""
