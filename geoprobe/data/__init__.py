"""What users bring: word lists, examples and text."""
