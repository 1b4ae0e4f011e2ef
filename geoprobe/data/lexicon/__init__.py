"""Builds a paired word list from a tagged corpus."""
