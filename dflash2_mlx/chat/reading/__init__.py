"""A reply's tokens to events, and grammars for replies that read as JSON or as tool calls."""
