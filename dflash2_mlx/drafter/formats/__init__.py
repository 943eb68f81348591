"""Drafters' files: their configs in every dialect, their tensors, and where they are."""
