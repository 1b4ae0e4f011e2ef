"""Applies a study's result: `steer` generates text, and `attach` edits a torch model."""
