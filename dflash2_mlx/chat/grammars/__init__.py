"""What tools' schemas say, and grammars that hold a reply to a schema or to calls."""
