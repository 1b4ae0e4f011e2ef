"""Datasets and text: one reader a format, and the named downloads."""
