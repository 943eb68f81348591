"""From names and folders to a model, its tokenizer and its drafter."""
