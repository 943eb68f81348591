"""Drafters' networks: DFlash, DSpark and MTP heads. `formats` reads their files."""
