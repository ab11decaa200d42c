"""NumPy's functions that put a new array together from the elements of others."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, static

from ..shaping import flat, joined, padded
from .arrays import Trace, Traced
from .operands import as_traced, axes_of, axis_of, extent_of, listed, promoted, shape_of, with_axis
from .views import along, at_least, expand_dims, moveaxis


def concatenate(trace: Trace, arrays: Sequence[Any], axis: Any = 0, *, dtype: Any = None) -> Term:
    operands = [as_traced(trace, array) for array in arrays]
    terms = promoted(trace, *operands) if dtype is None else [trace.term(operand, dtype) for operand in operands]
    return joined(list(map(flat, terms)), 0) if axis is None else joined(terms, axis_of(axis, terms[0].rank))


def stack(trace: Trace, arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Term:
    layers = [expand_dims(trace, as_traced(trace, array), axis) for array in arrays]
    return concatenate(trace, layers, axis, dtype=dtype)


def side_by_side(rank: int, axis: int, trace: Trace, tup: Sequence[Any], *, dtype: Any = None) -> Term:
    arrays = [at_least(rank, trace, array) for array in tup]
    return concatenate(trace, arrays, min(axis, arrays[0].ndim - 1), dtype=dtype)


def column_stack(trace: Trace, tup: Sequence[Any]) -> Term:
    arrays = [at_least(1, trace, array) for array in tup]
    return concatenate(trace, [array[:, None] if array.ndim == 1 else array for array in arrays], 1)


def tile(trace: Trace, A: Any, reps: Any) -> Term:
    x, counts = trace.term(A), shape_of(reps)
    x = x.reshape((*(1,) * (len(counts) - x.rank), *x.shape))
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = x.repeat(axis, count, whole=True)
    return x


def repeat(trace: Trace, a: Any, repeats: Any, axis: Any = None) -> Term:
    x, counts = trace.term(a), shape_of(repeats)
    x, axis = with_axis(x, axis)
    if len(counts) == 1:
        return x.repeat(axis, counts[0])
    (extent,) = static([x.shape[axis]], "an axis with a count for each element")
    return x.apply(ops.Gather(axis), trace.term(np.repeat(np.arange(extent), static(counts))))


def roll(trace: Trace, a: Any, shift: Any, axis: Any = None) -> Term:
    x = trace.term(a)
    if axis is None:
        return roll(trace, trace.array(flat(x)), shift, 0).reshape(x.shape)
    shifts, axes = listed(shift), listed(axis)
    count = max(len(shifts), len(axes))
    for distance, rolled in zip(*(side * count if len(side) == 1 else side for side in (shifts, axes)), strict=True):
        rolled = axis_of(rolled, x.rank)
        if (extent := x.shape[rolled]) == 0:
            continue
        # A padding that wraps around is address arithmetic, where a concatenation would be stored.
        distance = extent_of(distance)
        before, after = index.maximum(distance, 0), index.maximum(-distance, 0)
        x = padded(x, rolled, before, after, mode="wrap").slice(rolled, after, extent)
    return x


def pad(trace: Trace, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Term:
    x = trace.term(array)
    before, after = (shape_of(side) for side in _per_side(pad_width, x.rank))
    if mode == "symmetric":
        for axis, (extent, *widths) in enumerate(zip(*map(static, (x.shape, before, after)), strict=True)):
            x = x.apply(ops.Gather(axis), trace.term(np.pad(np.arange(extent), widths, "symmetric")))
        return x
    if mode != "constant":
        require(mode in ("edge", "reflect", "wrap"), f"np.pad cannot be traced in the mode {mode!r}")
        return x.apply(ops.Pad(before, after, mode))  # type: ignore[arg-type]
    fills = [fill for row in listed(constant_values) for fill in listed(row)]
    if len(fills) == 1:
        return x.apply(ops.Pad(before, after), trace.term(fills[0], x.dtype.numpy))
    for axis, (first, last) in enumerate(zip(*_per_side(constant_values, x.rank), strict=True)):
        x = padded(x, axis, before[axis], 0, trace.term(first, x.dtype.numpy))
        x = padded(x, axis, 0, after[axis], trace.term(last, x.dtype.numpy))
    return x


def _per_side(given: Any, rank: int) -> tuple[list[Any], list[Any]]:
    """For before and after each axis: one thing, one pair, or a pair for each axis."""
    rows = listed(given)
    is_nested = any(listed(row)[0] is not row for row in rows)
    pairs = [listed(row) for row in rows] if is_nested else [rows]
    require(len(pairs) in (1, rank) and all(len(pair) in (1, 2) for pair in pairs), f"{given} does not fit {rank} axes")
    pairs *= rank if len(pairs) == 1 else 1
    return [pair[0] for pair in pairs], [pair[-1] for pair in pairs]


def diff(trace: Trace, a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = as_traced(trace, a)
    axis = axis_of(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = (as_traced(trace, part) for part in (prepend, a, append) if part is not None)
        a = np.concatenate([part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = later != earlier if a.dtype == np.bool_ else later - earlier
    return a


def gradient(trace: Trace, f: Traced, *varargs: Any, axis: Any = None) -> Any:
    axes = axes_of(axis, f.ndim)
    spacings = list(varargs or [1.0]) * (len(axes) if len(varargs) <= 1 else 1)
    require(len(spacings) == len(axes) and not any(map(np.ndim, spacings)), "each axis takes one number as its spacing")
    f = f if DType.of(f.dtype).is_float else f.astype(np.float64)
    slopes = []
    for moved, spacing in zip(axes, spacings, strict=True):
        x = moveaxis(trace, f, moved, 0)
        parts = (x[1:2] - x[:1]) / spacing, (x[2:] - x[:-2]) / (2.0 * spacing), (x[-1:] - x[-2:-1]) / spacing
        slopes.append(np.concatenate([np.moveaxis(part, 0, moved) for part in parts], moved, dtype=f.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def triangle(is_lower: bool, trace: Trace, m: Any, k: Any = 0) -> Term:
    x = trace.term(m)
    rows, columns = x.shape[-2:] if x.rank > 1 else x.shape * 2
    edge, column = Term.positions(x.builder, rows, 1) + extent_of(k), Term.positions(x.builder, columns)
    return (column <= edge if is_lower else column >= edge).select(x, 0)


def diag(trace: Trace, v: Traced, k: int = 0) -> Any:
    require(v.ndim in (1, 2), "np.diag takes a vector or a matrix")
    if v.ndim == 2:
        return np.diagonal(v, k)
    k = operator.index(k)
    row = v.term.apply(ops.Pad((max(k, 0),), (max(-k, 0),)))
    (size,) = row.shape
    return (Term.positions(row.builder, size, 1) + k).equals(Term.positions(row.builder, size)).select(row, 0)


def meshgrid(trace: Trace, *xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    require(indexing in ("xy", "ij"), "indexing must be xy or ij")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [
        trace.array(trace.term(line).reshape(replace_at((1,) * len(xi), axis, -1)))
        for line, axis in zip(xi, axes, strict=True)
    ]
    return tuple(lines if sparse else map(np.copy, np.broadcast_arrays(*lines)))


IMPLEMENTATIONS = {
    np.append: lambda trace, arr, values, axis=None: concatenate(trace, (arr, values), axis),
    np.column_stack: column_stack,
    np.concatenate: concatenate,
    np.diag: diag,
    np.diff: diff,
    np.dstack: partial(side_by_side, 3, 2),
    np.gradient: gradient,
    np.hstack: partial(side_by_side, 1, 1),
    np.meshgrid: meshgrid,
    np.pad: pad,
    np.repeat: repeat,
    np.roll: roll,
    np.stack: stack,
    np.tile: tile,
    np.tril: partial(triangle, True),
    np.triu: partial(triangle, False),
    np.vstack: partial(side_by_side, 2, 0),
}
