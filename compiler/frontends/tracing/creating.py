"""NumPy's functions that make or convert an array. Those with no array among their arguments come through `like=`."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sketchfuse.ir import index
from sketchfuse.ir.errors import require
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType

from .arrays import Number, Trace, Traced
from .assembling import stack
from .indexing import subscript
from .memory import Memory
from .operands import extent_of, shape_of, stand_in, store


def full(
    trace: Trace, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None
) -> Traced:
    """`order` and `device` say where elements lie, which is the compiler's to choose."""
    fill = trace.term(fill_value)
    fill = fill if dtype is None else fill.cast(DType.of(dtype))
    return Traced(trace, Memory(fill.broadcast(shape_of(shape))))


def filled(value: int, trace: Trace, shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Traced:
    return full(trace, shape, value, float if dtype is None else dtype)


def full_like(trace: Trace, a: Traced, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Traced:
    return full(trace, a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


def filled_like(value: int, trace: Trace, a: Traced, dtype: Any = None, *, shape: Any = None) -> Traced:
    return full_like(trace, a, value, dtype, shape=shape)


def arange(trace: Trace, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Term | Traced:
    start, stop = (0, start) if stop is None else (start, stop)
    if not isinstance(start, Number) and not isinstance(stop, Number):
        return trace.term(np.arange(start, stop, step, dtype=dtype))
    first, step = extent_of(start), operator.index(step)
    distance = extent_of(stop) - first
    count = index.maximum(index.ceiling_divide(distance if step > 0 else -distance, abs(step)), 0)
    result = trace.array(Term.positions(trace.builder, count), subscript(-1, count)) * step + start
    return astype(trace, result, np.int64 if dtype is None else dtype, copy=False)


def fromfunction(trace: Trace, function: Callable[..., Any], shape: Any, *, dtype: Any = float, **keywords: Any) -> Any:
    extents = shape_of(shape)
    subscripts = []
    for axis, extent in enumerate(extents, -len(extents)):
        positions = Term.positions(trace.builder, extent, -1 - axis).broadcast(extents)
        subscripts.append(astype(trace, trace.array(positions, subscript(axis, extent)), dtype, copy=False))
    return function(*subscripts, **keywords)


def astype(trace: Trace, x: Traced, dtype: Any, *, copy: bool = True) -> Term | Traced:
    return x if not copy and x.dtype == dtype else x.term.cast(DType.of(dtype))


def array(trace: Trace, object: Any, dtype: Any = None, *, copy: bool | None = True) -> Term | Traced:
    if isinstance(object, Traced):
        is_kept = not copy and object.python_type is np.ndarray and (dtype is None or object.dtype == dtype)
        return object if is_kept else Traced(trace, Memory(trace.term(object, dtype)))
    if not _holds_traced(object):
        return Traced(trace, Memory(trace.term(object, dtype)))
    rows = (array(trace, row, dtype) for row in object)
    return stack(trace, [trace.array(row) if isinstance(row, Term) else row for row in rows])


def _holds_traced(given: Any) -> bool:
    return isinstance(given, Traced) or (type(given) in (list, tuple) and any(map(_holds_traced, given)))


def copyto(trace: Trace, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    np.copyto(stand_in(dst), stand_in(src), casting)  # For its refusal.
    require(isinstance(dst, Traced), "a traced array cannot be copied into a plain one; make that with like=")
    value = trace.term(src, dst.dtype)
    store(dst, value if where is True else trace.term(where, bool).select(value, dst.term))


def result_type(trace: Trace, *arrays_and_dtypes: Any) -> np.dtype[Any]:
    return np.result_type(*(stand_in(given) if isinstance(given, Traced) else given for given in arrays_and_dtypes))


IMPLEMENTATIONS = {
    np.arange: arange,
    np.array: array,
    np.asanyarray: partial(array, copy=None),
    np.asarray: partial(array, copy=None),
    np.ascontiguousarray: array,
    np.astype: astype,
    np.copy: lambda trace, a, order="K": array(trace, a),
    np.copyto: copyto,
    np.empty: partial(filled, 0),
    np.empty_like: partial(filled_like, 0),
    np.fromfunction: fromfunction,
    np.full: full,
    np.full_like: full_like,
    np.ones: partial(filled, 1),
    np.ones_like: partial(filled_like, 1),
    np.result_type: result_type,
    np.zeros: partial(filled, 0),
    np.zeros_like: partial(filled_like, 0),
}
