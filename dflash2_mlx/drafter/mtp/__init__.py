"""Qwen's multi-token-prediction head: one more layer, which drafts one token in each pass."""
