"""What the studies share: options, checks, pairs of sentences and running text."""
