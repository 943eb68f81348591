"""A reply's tokens to events, in each family's format."""
