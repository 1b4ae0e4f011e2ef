"""Tasks for a trace: sentences in regions, each with a value and the word that shows it."""
