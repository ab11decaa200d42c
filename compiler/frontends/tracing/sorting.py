"""NumPy's functions that put elements in order."""

from typing import Any

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.ops.composites.terms import Term

from .arrays import Trace, Traced
from .operands import as_numbers, axes_of, with_axis
from .views import moveaxis


def argsort(trace: Trace, a: Traced, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Term:
    """It is always stable, which serves for any `kind`."""
    x, axis = with_axis(as_numbers(a.term), axis)
    return x.apply(ops.ArgSort(axis))


def sort(trace: Trace, a: Traced, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Term:
    x, along = with_axis(a.term, axis)
    return x.apply(ops.GatherElements(along), argsort(trace, a, axis))


def median(trace: Trace, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = axes_of(axis, a.ndim)
    rows = moveaxis(trace, a, axes, range(-len(axes), 0))
    ordered = trace.array(sort(trace, rows.reshape(*rows.shape[: a.ndim - len(axes)], -1)))
    count = ordered.shape[-1]
    result = ordered[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    if a.term.dtype.is_float:
        # NaN is sorted last.
        result = np.where(np.isnan(ordered[..., -1]), np.nan, result)
    return np.expand_dims(result, axes) if keepdims else result


IMPLEMENTATIONS = {np.argsort: argsort, np.median: median, np.sort: sort}
