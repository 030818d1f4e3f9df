"""The operations that stand in for Transformers' own: attention, experts, fused norms and MLPs, rope and the head."""
