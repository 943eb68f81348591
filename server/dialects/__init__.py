"""A module or a package for each API: its body to an `Ask`, and replies and errors to its wire."""
