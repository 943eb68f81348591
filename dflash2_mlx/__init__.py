"""DFlash 2 speculative decoding for Apple Silicon."""
