"""The scores and their intervals, on arrays: no files, tokenizer or model."""
