"""Where drafts come from: the DFlash drafter, and copies of earlier text."""
