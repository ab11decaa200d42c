"""All that can be traced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import require
from sketchfuse.ir.graph import Value
from sketchfuse.ir.ops.composites.terms import Term

from . import assembling, creating, elementwise, indexing, products, reductions, sorting, ufuncs, views
from .arrays import Implementation, Trace, Traced
from .memory import Memory
from .places import blaming_the_line

IMPLEMENTATIONS: Mapping[Any, Implementation] = {
    function: implementation
    for module in (assembling, creating, elementwise, indexing, products, reductions, sorting, ufuncs, views)
    for function, implementation in module.IMPLEMENTATIONS.items()
}


def new_trace(builder: Builder, *, names_lines: bool = False) -> Trace:
    """With `names_lines`, each node is attributed to the user's line that made it."""
    return Trace(builder, IMPLEMENTATIONS, names_lines)


def applied(
    builder: Builder, function: Callable[..., Any], operands: Sequence[Value | None], attributes: Mapping[str, Any]
) -> tuple[Value, ...]:
    """Append what a NumPy function does with these operands, and give its results."""
    trace = new_trace(builder)
    arrays = [value and Traced(trace, Memory(Term(builder, value))) for value in operands]
    with trace, blaming_the_line():
        returned = function(*arrays, **attributes)
        results = returned if type(returned) in (tuple, list) else [returned]
        are_arrays = all(isinstance(result, np.ndarray | np.generic) for result in results)
        require(results and are_arrays, f"it must return an array or a tuple of arrays, not {returned!r:.60}")
        return tuple(trace.term(result).value for result in results)
