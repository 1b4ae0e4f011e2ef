"""Erasing a concept from a model's weights, and the audit of that edit."""
