"""`dflash2 bench`: several loops on the same prompts, interleaved."""
