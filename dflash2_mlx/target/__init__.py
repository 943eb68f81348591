"""The user's model: its caches, its passes, and the probe of what is right for it."""
