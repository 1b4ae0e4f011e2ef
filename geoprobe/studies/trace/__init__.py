"""The trace: a concept over a grid of layers and regions."""
