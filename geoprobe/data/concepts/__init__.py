"""Word lists: the record, its files, the bundled lists and the builder."""
