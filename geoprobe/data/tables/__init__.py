"""The one reader under all inputs: rows of named cells, from any file or from memory."""
