"""Training on DeepSpeed's ZeRO-2 and ZeRO-3 engine."""
