"""Messages to a prompt, and a conversation that keeps its caches."""
