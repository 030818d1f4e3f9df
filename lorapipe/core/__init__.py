"""What the other packages share: the types that they hand each other, and helpers for files and the terminal."""
