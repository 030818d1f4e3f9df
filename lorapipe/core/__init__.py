"""What the other packages hand each other: rows, micro-batches, token batches, the layout and the training state."""
