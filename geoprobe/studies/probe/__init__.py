"""The `probe` study: contexts, states, fits, scores and control."""
