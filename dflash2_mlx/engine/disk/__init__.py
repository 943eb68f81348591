"""Saved points on disk. docs/prefix-cache.md describes the format."""
