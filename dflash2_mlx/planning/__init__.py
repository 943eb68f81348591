"""How many rows a cycle verifies, and for whom."""
