"""Label rows with a language model, asking it about as few of them as possible."""
