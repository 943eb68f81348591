"""The one thread that owns MLX, and what it keeps between requests."""
