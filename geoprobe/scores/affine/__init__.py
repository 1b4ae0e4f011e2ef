"""The exact engine, for logits that are an affine map of the state."""
