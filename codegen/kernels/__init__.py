"""The algorithms. Each turns a sketch into a tile program, for any target."""
