"""Reading a model's weights, and loading them into its modules."""
