"""Teaching a drafter its user's text: from a file of conversations, or as a server runs."""
