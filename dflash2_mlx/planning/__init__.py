"""Chooses the drafts that each cycle verifies. Start with `planner.py`."""
