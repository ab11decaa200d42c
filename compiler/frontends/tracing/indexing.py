"""NumPy's subscripts: slices, which give views, and arrays of positions, which give copies."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.interpreter import Sizes
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.components.serial import Update
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, Shape, broadcast_shapes, shape_text

from .arrays import Number, Trace, Traced, formula_of
from .memory import Lens, Part, Units
from .operands import as_traced, axis_of, extent_of, store, with_axis
from .views import moveaxis


def subscript(axis_from_end: int, extent: Dimension) -> Index:
    """The variable for one axis of an array. Axes count from the end, so that broadcasting keeps formulas true."""
    return index.variable(f"axis{axis_from_end}", extent)


def get_item(trace: Trace, array: Traced, key: Any) -> Term | Traced:
    entries = _entries(trace, array, key)
    if not any(map(_is_array, entries)):
        view = array.through(*_lenses(array.term.shape, entries))
        return view if view.ndim else view.term
    return _Selection.of(trace, array, entries).read()


@dataclass(frozen=True)
class _Selection:
    """What a subscript picks if it has arrays of positions in it."""

    array: Traced
    """A view, with the slices applied, and the axes that have positions first."""
    positions: Sequence[Term]
    formulas: Sequence[Index | None]
    place: int
    """Where the positions' axes stand in the result."""

    @staticmethod
    def of(trace: Trace, array: Traced, entries: Sequence[Any]) -> "_Selection":
        # Beside an array, a whole number counts as an array too.
        given = {
            at: entry for at, entry in enumerate(entries) if not (entry is None or entry is ... or type(entry) is slice)
        }
        slices = [slice(None) if at in given else entry for at, entry in enumerate(entries)]
        sliced = array.through(*_lenses(array.term.shape, slices))
        axes = [at - any(entry is ... for entry in entries[:at]) for at in given]
        operands = [trace.size(entry) if isinstance(entry, index.Expression) else entry for entry in given.values()]
        # The axes of adjacent arrays take their place; those of others go first.
        place = axes[0] if max(given) - min(given) < len(given) else 0
        turned = moveaxis(trace, sliced, axes, range(len(axes)))
        return _Selection(turned, list(map(trace.term, operands)), list(map(formula_of, operands)), place)

    @property
    def _picked(self) -> Shape:
        return broadcast_shapes(*(term.shape for term in self.positions))

    @property
    def _extents(self) -> Shape:
        return self.array.term.shape[: len(self.positions)]

    @property
    def _rest(self) -> Shape:
        return self.array.term.shape[len(self.positions) :]

    def read(self) -> Term:
        x, new = self.array.term, len(self._picked)
        affine = _affine(self.formulas, self._picked, self._rest)
        if affine and affine.stays_within(x.shape):
            result = x.apply(affine)
        else:
            result = self._merged().apply(ops.Gather(0), _flat_positions(self.positions, self._extents))
        return result.transpose((*range(new, new + self.place), *range(new), *range(new + self.place, result.rank)))

    def write(self, value: Term, kind: Update = "replace") -> None:
        """Of two values for one element, the later counts."""
        x, place, new, count = self._merged(), self.place, len(self._picked), index.product(self._picked)
        value = value.broadcast((*self._rest[:place], *self._picked, *self._rest[place:]))
        value = value.transpose((*range(place, place + new), *range(place), *range(place + new, value.rank)))
        # A scatter would drop a position that is outside, where a lookup reports it.
        checked = Term.positions(x.builder, x.shape[0]).apply(
            ops.Gather(0), _flat_positions(self.positions, self._extents)
        )
        places = checked.reshape((count, *(1 for _ in self._rest)))
        result = x.apply(ops.Scatter(0, kind), places, value.reshape((count, *self._rest)))
        store(self.array, result.reshape(self.array.term.shape))

    def _merged(self) -> Term:
        return self.array.term.reshape((index.product(self._extents), *self._rest))


def update_at(trace: Trace, kind: Update, array: Any, key: Any, value: Any) -> None:
    """A ufunc's `at`, under which every update of an element counts."""
    require(isinstance(array, Traced), "a plain array cannot be updated with traced values; make it with like=")
    entries = _entries(trace, array, key)
    require(any(map(_is_array, entries)), "`at` can be traced only with an array of positions")
    _Selection.of(trace, array, entries).write(trace.term(value, array.dtype), kind)


def set_item(trace: Trace, array: Traced, key: Any, value: Any) -> None:
    require(array.python_type is np.ndarray, "a scalar cannot be changed in place")
    if isinstance(key, Traced) and key.dtype == np.bool_:
        mask, part = trace.term(key), trace.term(value, array.dtype)
        require(
            mask.shape == array.term.shape[: mask.rank],
            f"the mask's shape is not the array's: {shape_text(mask.shape)}",
        )
        require(
            part.rank <= array.ndim - mask.rank,
            "how many elements a mask picks depends on data; use np.where(mask, new, old)",
        )
        store(array, mask.reshape((*mask.shape, *(1,) * (array.ndim - mask.rank))).select(part, array.term))
        return
    entries = _entries(trace, array, key)
    if any(map(_is_array, entries)):
        _Selection.of(trace, array, entries).write(trace.term(value, array.dtype))
        return
    view = array.through(*_lenses(array.term.shape, entries))
    # `a[key] += b` ends by assigning a view to itself.
    if not (isinstance(value, Traced) and value.memory is view.memory and value.lenses == view.lenses):
        store(view, trace.term(value, array.dtype))


def _entries(trace: Trace, array: Traced, key: Any) -> list[Any]:
    """An entry for each axis, with None for each new one. An ellipsis stays, since it parts arrays even if empty."""
    entries: list[Any] = []
    for entry in key if type(key) is tuple else (key,):
        if entry is None or entry is ... or type(entry) is slice:
            entries.append(entry)
        elif isinstance(entry, Traced):
            require(entry.dtype != np.bool_, "how many elements a mask picks depends on data; use np.where")
            require(entry.dtype.kind in "iu", f"subscripts must be integers, not {entry.dtype}")
            entries.append(entry.formula if isinstance(entry, Number) and entry.formula is not None else entry)
        else:
            entries += _known_entries(entry)
    rest = array.ndim - sum(entry is not None and entry is not ... for entry in entries)
    require(rest >= 0, f"too many subscripts for an array of shape {shape_text(array.term.shape)}")
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    require(len(ellipses) <= 1, "a subscript can have only one ellipsis")
    end = ellipses[0] if ellipses else len(entries)
    return [*entries[:end], *[slice(None)] * rest, *entries[end:]]


def _known_entries(entry: Any) -> Sequence[Any]:
    positions = np.asarray(entry)
    if positions.dtype == np.bool_:
        require(positions.ndim, "True and False cannot be traced as subscripts")
        return np.nonzero(positions)
    require(positions.dtype.kind in "iu" or not positions.size, f"subscripts must be integers, not {positions.dtype}")
    return [positions.astype(np.int64) if positions.ndim else int(positions)]


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Traced | np.ndarray)


def _lenses(shape: Shape, entries: Sequence[Any]) -> list[Lens]:
    parts: list[Lens] = []
    result: list[Dimension] = []
    axes = iter(enumerate(shape))
    for entry in entries:
        if entry is None:
            result.append(1)
        elif type(entry) is slice:
            parts.append(part := _part(*next(axes), entry))
            result.append(part.count)
        elif entry is not ...:
            axis, extent = next(axes)
            position = _from_start(entry, extent)
            require(
                index.at_most(0, position) and index.at_most(position + 1, extent),
                f"index {entry} is out of range for axis {axis}, of size {extent}",
            )
            parts.append(Part(axis, position, 1, 1))
    return [*parts, Units(tuple(result))]


def _part(axis: int, extent: Dimension, given: slice) -> Part:
    step = 1 if given.step is None else operator.index(given.step)
    require(step != 0, "a slice's step cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    start, stop = (
        default if bound is None else index.clamp(_from_start(extent_of(bound), extent), low, high)
        for bound, default in zip((given.start, given.stop), (low, high) if step > 0 else (high, low), strict=True)
    )
    count = index.maximum(index.ceiling_divide(stop - start if step > 0 else start - stop, abs(step)), 0)
    return Part(axis, 0, 0, 1) if count == 0 else Part(axis, start, count, step)


def _from_start(position: Index, extent: Dimension) -> Index:
    if index.at_most(0, position):
        return position
    if not index.at_most(position + 1, 0):
        raise UserError(f"the subscript {position} counts from the start for some sizes, and from the end for others")
    return position + extent


def _affine(formulas: Sequence[Index | None], shape: Shape, rest: Shape) -> ops.Affine | None:
    """Positions that are sums of multiples of subscripts need no lookup: they are addresses."""
    variables = [subscript(axis - len(shape), extent) for axis, extent in enumerate(shape)]
    origin: Sizes = {leaf: 0 for variable in variables for leaf in index.leaves(variable)}
    starts, steps = [], []
    for formula in formulas:
        if formula is None:
            return None
        row = [0 if variable == 0 else index.stride(formula, variable) for variable in variables]
        whole = tuple(step for step in row if isinstance(step, int))
        if len(whole) < len(row):
            return None
        starts.append(index.substitute(formula, origin))
        steps.append((*whole, *(0 for _ in rest)))
    for axis in range(len(rest)):
        starts.append(0)
        steps.append(tuple(int(column == len(shape) + axis) for column in range(len(shape) + len(rest))))
    return ops.Affine((*shape, *rest), tuple(starts), tuple(steps))


def _flat_positions(positions: Sequence[Term], extents: Shape) -> Term:
    """Row-major. A position outside its own axis gives one outside the whole, which a run reports."""
    if len(positions) == 1:
        return _as_positions(positions[0])
    result = Term.of(positions[0].builder, 0, DType.I64)
    is_inside = Term.of(result.builder, True, DType.BOOL)
    for term, extent in zip(positions, extents, strict=True):
        term = term.cast(DType.I64)
        term = (term < 0).select(term + extent, term)
        result, is_inside = result * extent + term, is_inside & (term >= 0) & (term < extent)
    return is_inside.select(result, index.product(extents))


def _as_positions(term: Term) -> Term:
    require(not term.dtype.is_float, f"positions must be integers, not {term.dtype.numpy}")
    return term if term.dtype == DType.I32 else term.cast(DType.I64)


def take(trace: Trace, a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Term:
    x, positions = trace.term(a), _as_positions(trace.term(indices))
    x, axis = with_axis(x, axis)
    require(mode in ("raise", "wrap", "clip"), "mode must be raise, wrap or clip")
    if mode == "wrap":
        positions = positions.apply(ops.Mod(), x.shape[axis])
    elif mode == "clip":
        positions = positions.apply(ops.Maximum(), 0).apply(ops.Minimum(), x.shape[axis] - 1)
    return x.apply(ops.Gather(axis), positions)


def take_along_axis(trace: Trace, arr: Any, indices: Any, axis: Any = -1) -> Term:
    x, positions = trace.term(arr), _as_positions(trace.term(indices))
    x, axis = with_axis(x, axis)
    require(x.rank == positions.rank, "the array and the indices need the same number of axes")
    others = broadcast_shapes(replace_at(x.shape, axis, 1), replace_at(positions.shape, axis, 1))
    x, positions = (term.broadcast(replace_at(others, axis, term.shape[axis])) for term in (x, positions))
    return x.apply(ops.GatherElements(axis), positions)


def diagonal(trace: Trace, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    x = moveaxis(trace, as_traced(trace, a), (axis1, axis2), (-2, -1))
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    *leading, rows, columns = x.term.shape
    steps = np.eye(x.ndim, x.ndim - 1, dtype=int)
    steps[-1, -1] = 1
    shape = (*leading, index.minimum(rows, columns))
    return _strided(x, shape, steps)


def sliding_window_view(trace: Trace, x: Traced, window_shape: Any, axis: Any = None) -> Traced:
    sizes = np.atleast_1d(window_shape).tolist()
    axes = range(x.ndim) if axis is None else [axis_of(one, x.ndim) for one in np.atleast_1d(axis)]
    require(len(sizes) == len(axes), f"the window needs {len(axes)} sizes, not {len(sizes)}")
    shape, steps = list(x.term.shape), np.eye(x.ndim, x.ndim + len(sizes), dtype=int)
    for column, (moved, size) in enumerate(zip(axes, sizes, strict=True), x.ndim):
        require(index.at_most(size, shape[moved]), f"a window of {size} does not fit in {shape[moved]} elements")
        shape[moved] -= size - 1
        steps[moved, column] = 1
    return _strided(x, (*shape, *sizes), steps)


def _strided(x: Traced, shape: Shape, steps: Any) -> Traced:
    return x.perhaps_viewed_as(x.term.apply(ops.Affine(shape, (0,) * x.ndim, tuple(map(tuple, steps.tolist())))))


IMPLEMENTATIONS = {
    operator.getitem: get_item,
    operator.setitem: set_item,
    np.diagonal: diagonal,
    np.lib.stride_tricks.sliding_window_view: sliding_window_view,
    np.take: take,
    np.take_along_axis: take_along_axis,
    np.trace: lambda trace, a, offset=0, axis1=0, axis2=1: diagonal(trace, a, offset, axis1, axis2).sum(-1),
}
