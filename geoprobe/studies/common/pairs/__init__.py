"""A task's pairs of sentences: their selection, tokens, alignment and clusters."""
