"""Reads NumPy code, by running it on arrays that record what is done with them. docs/jit.md is the guide."""

from .arrays import Number, Trace, Traced
from .functions import applied, new_trace
from .places import blaming_the_line

__all__ = ["Number", "Trace", "Traced", "applied", "blaming_the_line", "new_trace"]
