"""What the importer takes at most. Each limit is well above real use, and is stated in docs/limits.md."""

OLDEST_OPSET = 7
NEWEST_OPSET = 29
"""The last opset whose operators the translations were checked against."""
MOST_NODES = 250_000
"""With functions expanded."""
DEEPEST_NESTING = 32
"""Of functions and branches."""
LARGEST_FOLD = 2**22
"""Elements of a tensor that is computed to decide a shape."""
LONGEST_WINDOW = 2**20
"""For a window's size, stride, dilation or padding."""
LONGEST_SEQUENCE = 4096
"""Of tensors, and the turns of a loop that is unrolled because it carries one."""
LARGEST_INFERRED_BOUND = 2**20
"""Arithmetic that bounds a computed size no better than this is taken not to bound it."""
MOST_COUNTED_TURNS = 2**31 - 2
"""Exporters write a larger count for a loop that only its condition ends."""
