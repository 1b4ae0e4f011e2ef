"""The paper's scores where the logits are no affine map of the state, as at an inner site."""
