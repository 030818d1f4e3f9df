"""Training on DeepSpeed's pipeline engine."""
