"""The proof, before step 1, that the pipeline computes what the model's own `forward` does."""
