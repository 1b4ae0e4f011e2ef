"""The jobs: they take a model and data, and give a result."""
