"""The `geoprobe` command: absl flags in, library calls out."""
