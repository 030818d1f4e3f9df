"""The user's reward functions. They run in a process of their own, which can be ended if one hangs."""
