"""The OpenAI-compatible server: routes and wire formats."""
