"""Texts with labels, for `detect`."""
