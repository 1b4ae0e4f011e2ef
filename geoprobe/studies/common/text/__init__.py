"""Running text: its token sequences, states, logits and the cost of an edit on it."""
