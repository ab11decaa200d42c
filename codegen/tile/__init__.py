"""Tile programs: what a kernel does, on blocks of tensors, with no TVM and no target's syntax."""
