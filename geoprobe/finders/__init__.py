"""Ways to find a concept subspace, one a file. Each returns a `Fit`."""
