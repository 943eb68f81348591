"""The user's model. Every reach into mlx-lm's internals is in this package."""
