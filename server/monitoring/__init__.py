"""What the server is doing and has done, in counts and times. No text of a client is kept."""
