"""Results of one kind side by side. It needs no model."""
