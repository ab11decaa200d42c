"""Lowers tile programs to loops and vectors for one thread."""

from .grid import lower_grid

__all__ = ["lower_grid"]
