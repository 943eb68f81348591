"""Saved points on disk. docs/formats.md describes the format."""
