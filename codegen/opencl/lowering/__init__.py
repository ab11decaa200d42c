"""Lowers tile programs to work-items that share local memory."""

from .grid import lower_grid

__all__ = ["lower_grid"]
