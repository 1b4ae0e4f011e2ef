"""Writes any kind of result to a directory, and reads it back."""
