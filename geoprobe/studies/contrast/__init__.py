"""The study `contrast`: a behaviour's steering direction, layer, coefficient and side effect."""
