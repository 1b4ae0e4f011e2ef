"""Reading a concept in any text, with controls and a test of whether the model uses it."""
