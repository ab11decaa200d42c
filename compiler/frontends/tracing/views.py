"""NumPy's functions that show an array's elements in another shape or order."""

import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.calling import one_or_all
from sketchfuse.ir.errors import require
from sketchfuse.ir.types import broadcast_shapes

from .arrays import Implementation, Trace, Traced
from .memory import Turn, Units
from .operands import as_traced, axes_of, axis_of, listed, shape_of


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """A subscript for one axis, which must count from the start."""
    return (*[slice(None)] * axis, key)


def reshape(trace: Trace, a: Traced, shape: Any, order: str = "C") -> Traced:
    require(order in ("C", "F"), "only the orders C and F can be traced")
    if order == "F":
        return transpose(trace, reshape(trace, transpose(trace, a), listed(shape)[::-1]))
    new = ops.Reshape(shape_of(shape)).infer(a.term.value.type).shape
    if [extent for extent in new if extent != 1] == [extent for extent in a.term.shape if extent != 1]:
        return a.through(Units(new))
    return a.perhaps_viewed_as(a.term.reshape(new))


def ravel(trace: Trace, a: Traced, order: str = "C") -> Traced:
    # Unlike reshape, it copies even a vector if that is strided.
    return a.perhaps_viewed_as(reshape(trace, a, a.size, order).term)


def transpose(trace: Trace, a: Traced, axes: Any = None) -> Traced:
    order = axes_of(axes, a.ndim) if axes is not None else tuple(reversed(range(a.ndim)))
    require(len(order) == a.ndim, f"the order must name each of {a.ndim} axes")
    return a.through(Turn(order))


def swapaxes(trace: Trace, a: Traced, axis1: int, axis2: int) -> Traced:
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    return transpose(trace, a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


def moveaxis(trace: Trace, a: Traced, source: Any, destination: Any) -> Traced:
    sources, destinations = axes_of(source, a.ndim), axes_of(destination, a.ndim)
    require(len(sources) == len(destinations), "source and destination need the same number of axes")
    moved = dict(zip(destinations, sources, strict=True))
    rest = (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(trace, a, [moved[axis] if axis in moved else next(rest) for axis in range(a.ndim)])


def squeeze(trace: Trace, a: Traced, axis: Any = None) -> Traced:
    shape = a.term.shape
    if axis is None:
        is_open = any(not isinstance(extent, int) and index.bounds(extent)[0] <= 1 for extent in shape)
        require(not is_open, "a size with a range may be 1 or not; name the axis to squeeze")
        axis = [position for position, extent in enumerate(shape) if extent == 1]
    return a.through(Units(a.term.squeeze(axes_of(axis, a.ndim)).shape))


def expand_dims(trace: Trace, a: Traced, axis: Any) -> Traced:
    rank = a.ndim + len(listed(axis))
    new, old = axes_of(axis, rank), iter(a.term.shape)
    return a.through(Units(tuple(1 if position in new else next(old) for position in range(rank))))


def at_least(rank: int, trace: Trace, *arrays: Any) -> Any:
    def raised(array: Traced) -> Traced:
        shape = array.term.shape
        leading = (1,) * (min(rank, 2) - len(shape))
        return array.through(Units((*leading, *shape, *(1,) * (rank - len(leading) - len(shape)))))

    return one_or_all([raised(as_traced(trace, array)) for array in arrays])


def broadcast_to(trace: Trace, array: Traced, shape: Any) -> Traced:
    return array.perhaps_viewed_as(array.term.broadcast(shape_of(shape)))


def broadcast_arrays(trace: Trace, *operands: Any) -> tuple[Traced, ...]:
    arrays = [as_traced(trace, operand) for operand in operands]
    shape = broadcast_shapes(*(array.term.shape for array in arrays))
    return tuple(array.perhaps_viewed_as(array.term.broadcast(shape)) for array in arrays)


def flip(trace: Trace, m: Traced, axis: Any = None) -> Any:
    flipped = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if position in flipped else 1) for position in range(m.ndim))]


def rot90(trace: Trace, m: Traced, k: int = 1, axes: Sequence[int] = (0, 1)) -> Traced:
    first, second = axes_of(axes, m.ndim)
    for _ in range(operator.index(k) % 4):
        m = swapaxes(trace, flip(trace, m, second), first, second)
    return m


def split(is_even: bool, trace: Trace, ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    axis = axis_of(axis, ary.ndim)
    cuts = indices_or_sections
    if not isinstance(cuts, Sequence) and np.ndim(cuts) == 0:
        count = operator.index(cuts)
        require(count > 0, "the number of sections must be positive")
        size, rest = divmod(ary.shape[axis], count)
        require(not is_even or rest == 0, f"{count} sections do not divide an axis of {ary.shape[axis]}")
        cuts = [section * size + min(section, rest) for section in range(1, count)]
    return [ary[along(axis, slice(*ends))] for ends in itertools.pairwise((None, *cuts, None))]


def hsplit(trace: Trace, ary: Traced, indices_or_sections: Any) -> list[Traced]:
    return split(True, trace, ary, indices_or_sections, min(ary.ndim - 1, 1))


def unstack(trace: Trace, x: Traced, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(moveaxis(trace, x, axis, 0))


IMPLEMENTATIONS: dict[Any, Implementation] = {
    np.array_split: partial(split, False),
    np.atleast_1d: partial(at_least, 1),
    np.atleast_2d: partial(at_least, 2),
    np.atleast_3d: partial(at_least, 3),
    np.broadcast_arrays: broadcast_arrays,
    np.broadcast_to: broadcast_to,
    np.expand_dims: expand_dims,
    np.flip: flip,
    np.fliplr: partial(flip, axis=1),
    np.flipud: partial(flip, axis=0),
    np.hsplit: hsplit,
    np.matrix_transpose: partial(swapaxes, axis1=-2, axis2=-1),
    np.moveaxis: moveaxis,
    np.ndim: lambda trace, a: a.ndim,
    np.ravel: ravel,
    np.reshape: reshape,
    np.rot90: rot90,
    np.shape: lambda trace, a: a.shape,
    np.size: lambda trace, a, axis=None: a.size if axis is None else a.shape[axis],
    np.split: partial(split, True),
    np.squeeze: squeeze,
    np.swapaxes: swapaxes,
    np.transpose: transpose,
    np.vsplit: partial(split, True, axis=0),
    # It came with NumPy 2.1.
    **({np.unstack: unstack} if hasattr(np, "unstack") else {}),
}
