"""The drafter: its config, checkpoint, network and context cache."""
