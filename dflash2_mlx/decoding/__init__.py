"""The cycle: propose, verify, accept, commit."""
