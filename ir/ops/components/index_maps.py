"""Components that move elements without computing on them, and those that make elements from subscripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from ... import index
from ...errors import UserError, require
from ...index import Dimension, Index
from ...operator import AclClass, Component
from ...types import (
    Array,
    DType,
    Shape,
    TensorType,
    broadcast_shapes,
    broadcast_subscripts,
    normalise_axis,
    shape_text,
    static,
)

__all__ = [
    "Broadcast", "Concat", "Extent", "Gather", "GatherElements", "Iota", "Pad", "Refit", "Reshape", "Slice",
    "Transpose",
]  # fmt: skip

Subscripts = tuple[Index, ...]
PadMode = Literal["constant", "reflect", "edge", "wrap"]


class IndexMap(Component):
    """Each element of the result is one element of the first operand, found from subscripts alone."""

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        """The operand's element that the result holds `at` these subscripts."""
        raise NotImplementedError


class Permutation(IndexMap):
    """An index map that uses each element once, so that a producer can store straight through it."""

    def destination(self, at: Subscripts, operand: Shape) -> Subscripts:
        """Where the result holds this element of the operand."""
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(Permutation):
    """One extent may be -1, for whatever is left."""

    shape: tuple[Dimension, ...]

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self._resolved(x.shape))

    def evaluate(self, x: Array) -> Array:
        return x.reshape(static(self._resolved(x.shape)))

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        return _regroup(at, self._resolved(operand), operand)

    def destination(self, at: Subscripts, operand: Shape) -> Subscripts:
        return _regroup(at, operand, self._resolved(operand))

    def _resolved(self, operand: Shape) -> Shape:
        known = [extent for extent in self.shape if extent != -1]
        _require_extents(known)
        require(len(self.shape) - len(known) <= 1, "only one extent may be -1")
        elements, others = index.product(operand), index.product(known)
        shape = tuple(elements // others if extent == -1 and others != 0 else extent for extent in self.shape)
        require(
            index.product(shape) == elements and -1 not in shape,
            f"{elements} elements do not fill the shape {shape_text(self.shape)}",
        )
        return shape


@dataclass(frozen=True)
class Transpose(Permutation):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.order) == list(range(x.rank)), f"order {self.order} must name each axis once")
        return x.with_shape(self.destination(x.shape, x.shape))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        return tuple(at[self.order.index(axis)] for axis in range(len(at)))

    def destination(self, at: Subscripts, operand: Shape) -> Subscripts:
        return tuple(at[axis] for axis in self.order)


@dataclass(frozen=True)
class Refit(Permutation):
    """The operand, whose shape is taken to be `shape`. Where the two are spelled differently, each run checks."""

    shape: tuple[Dimension, ...]
    acl_class = AclClass.SIMPLE

    def infer(self, x: TensorType) -> TensorType:
        _require_extents(self.shape)
        require(
            len(self.shape) == x.rank and all(map(may_be_equal, x.shape, self.shape)),
            f"the shape must be {shape_text(self.shape)}",
        )
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return x

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        return at

    def destination(self, at: Subscripts, operand: Shape) -> Subscripts:
        return at


@dataclass(frozen=True)
class Slice(IndexMap):
    """Along one axis, `count` elements: `start`, `start + step` and so on."""

    axis: int
    start: Dimension
    count: Dimension
    step: int = 1

    def infer(self, x: TensorType) -> TensorType:
        axis = normalise_axis(self.axis, x.rank)
        _require_extents([self.count])
        ends = (self.start, self.start + (self.count - 1) * self.step)
        # Only the outer side of each end is tested, so that a bounded count may come to 0.
        low, high = ends if self.step >= 0 else ends[::-1]
        require(
            self.count == 0 or (index.at_most(0, low) and index.at_most(high + 1, x.shape[axis])),
            f"elements {ends[0]} to {ends[1]} are not all within an axis of {x.shape[axis]}",
        )
        return x.with_shape(replace_at(x.shape, axis, self.count))

    def evaluate(self, x: Array) -> Array:
        start, count = static((self.start, self.count))
        return np.take(x, start + self.step * np.arange(count), self.axis)

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        return replace_at(at, self.axis, self.start + at[self.axis] * self.step)


@dataclass(frozen=True)
class Broadcast(IndexMap):
    shape: tuple[Dimension, ...]

    def infer(self, x: TensorType) -> TensorType:
        _require_extents(self.shape)
        shape = tuple(self.shape)
        require(broadcast_shapes(x.shape, shape) == shape, f"does not broadcast to {shape_text(shape)}")
        return x.with_shape(shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, static(self.shape))

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        return broadcast_subscripts(at, operand)


@dataclass(frozen=True)
class Pad(Component):
    """Adds elements around every axis. The `constant` mode takes a scalar fill, or else fills with zero."""

    before: tuple[Dimension, ...]
    after: tuple[Dimension, ...]
    mode: PadMode = "constant"

    def infer(self, x: TensorType, fill: TensorType | None = None) -> TensorType:
        require(self.mode in get_args(PadMode), f"mode must be one of {', '.join(get_args(PadMode))}")
        require(len(self.before) == len(self.after) == x.rank, "before and after need one count per axis")
        _require_extents((*self.before, *self.after))
        if self.mode == "constant":
            require(fill in (None, x.with_shape(())), f"the fill must be a scalar of type {x.dtype}")
        else:
            require(fill is None, f"mode {self.mode} takes no fill")
            require(x.elements != 0, f"mode {self.mode} cannot pad an empty tensor")
        sides = zip(self.before, x.shape, self.after, strict=True)
        return x.with_shape([before + extent + after for before, extent, after in sides])

    def evaluate(self, x: Array, fill: Array | None = None) -> Array:
        widths = list(zip(static(self.before), static(self.after), strict=True))
        options: dict[str, Any] = {} if fill is None else {"constant_values": fill}
        return np.pad(x, widths, self.mode, **options) if widths else x

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        """An element within the operand. In `constant` mode the fill replaces it outside."""

        def fold(position: Index, before: Index, extent: Index, after: Index) -> Index:
            position -= before
            if before == after == 0:
                return position
            if self.mode == "wrap":
                return position % extent
            if self.mode == "reflect" and extent != 1:
                period = index.maximum(2 * extent - 2, 1)
                return index.minimum(position % period, period - position % period)
            return index.clamp(position, 0, extent - 1)

        return tuple(map(fold, at, self.before, operand, self.after))


@dataclass(frozen=True)
class Concat(Component):
    axis: int

    def infer(self, first: TensorType, *others: TensorType) -> TensorType:
        axis = normalise_axis(self.axis, first.rank)
        total = first.shape[axis]
        for other in others:
            require(
                other.rank == first.rank
                and other == first.with_shape(replace_at(first.shape, axis, other.shape[axis])),
                f"the operands must agree in all but axis {axis}",
            )
            total += other.shape[axis]
        return first.with_shape(replace_at(first.shape, axis, total))

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Lookup(Component):
    """Reads `axis` at positions that are data. Negative ones count from the end; others outside are errors."""

    axis: int = 0

    def position(self, at: Subscripts, rank: int, positions_rank: int) -> Subscripts:
        """The element of the second operand that the result consults `at` these subscripts."""
        raise NotImplementedError

    def source(self, at: Subscripts, rank: int, position: Index) -> Subscripts:
        """The element of the first operand that is then read."""
        raise NotImplementedError

    def _checked_axis(self, x: TensorType, positions: TensorType) -> int:
        require(positions.dtype in (DType.I32, DType.I64), f"indices must be i32 or i64, not {positions.dtype}")
        axis = normalise_axis(self.axis, x.rank)
        require(x.shape[axis] != 0 or positions.elements == 0, "cannot gather from an empty axis")
        return axis

    def check_range(self, extent: int, positions: Array) -> None:
        outside = positions[(positions < -extent) | (positions >= extent)]
        if outside.size:
            raise UserError(f"{self.name}: index {outside[0]} is out of range for an axis of {extent}")


class Gather(Lookup):
    """NumPy's `take`."""

    def infer(self, x: TensorType, positions: TensorType) -> TensorType:
        axis = self._checked_axis(x, positions)
        return x.with_shape((*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]))

    def evaluate(self, x: Array, positions: Array) -> Any:
        self.check_range(x.shape[self.axis], positions)
        return np.take(x, positions, self.axis)

    def position(self, at: Subscripts, rank: int, positions_rank: int) -> Subscripts:
        return at[self.axis % rank :][:positions_rank]

    def source(self, at: Subscripts, rank: int, position: Index) -> Subscripts:
        axis = self.axis % rank
        return (*at[:axis], position, *at[len(at) - (rank - axis - 1) :])


class GatherElements(Lookup):
    """NumPy's `take_along_axis`, without broadcasting."""

    def infer(self, x: TensorType, positions: TensorType) -> TensorType:
        axis = self._checked_axis(x, positions)
        require(
            positions.rank == x.rank and all(map(index.at_most, replace_at(positions.shape, axis, 0), x.shape)),
            "the indices must have the data's rank, and be no larger along the other axes",
        )
        return x.with_shape(positions.shape)

    def evaluate(self, x: Array, positions: Array) -> Any:
        self.check_range(x.shape[self.axis], positions)
        grid: list[Array] = list(np.indices(positions.shape, sparse=True))
        grid[self.axis] = positions
        return x[tuple(grid)]

    def position(self, at: Subscripts, rank: int, positions_rank: int) -> Subscripts:
        return at

    def source(self, at: Subscripts, rank: int, position: Index) -> Subscripts:
        return replace_at(at, self.axis, position)


class Generator(Component):
    """An i64 tensor that needs no operand."""

    acl_class = AclClass.SIMPLE

    def element(self, at: Subscripts) -> Index:
        raise NotImplementedError


@dataclass(frozen=True)
class Iota(Generator):
    """0, 1, ... `count - 1`."""

    count: Dimension

    def infer(self) -> TensorType:
        _require_extents([self.count])
        return TensorType(DType.I64, (self.count,))

    def evaluate(self) -> Array:
        return np.arange(static([self.count])[0])

    def element(self, at: Subscripts) -> Index:
        return at[0]


@dataclass(frozen=True)
class Extent(Generator):
    """The size that a bounded dimension has in this run, as a scalar."""

    of: Dimension

    def infer(self) -> TensorType:
        return TensorType(DType.I64, ())

    def evaluate(self) -> Array:
        return np.array(self.of)

    def element(self, at: Subscripts) -> Index:
        return self.of


def replace_at(items: Sequence[Index], axis: int, item: Index) -> tuple[Index, ...]:
    result = list(items)
    result[axis] = item
    return tuple(result)


def may_be_equal(left: Dimension, right: Dimension) -> bool:
    return left == right or not (index.at_most(left + 1, right) or index.at_most(right + 1, left))


def _require_extents(extents: Sequence[Dimension]) -> None:
    require(all(index.at_most(0, extent) for extent in extents), f"{shape_text(extents)} holds a negative size")


def _regroup(at: Subscripts, old: Shape, new: Shape) -> Subscripts:
    """Reshape subscripts, run by run of axes with equal size, so that untouched axes keep their subscripts."""
    result: list[Index] = []
    start = 0
    sizes: dict[Index, int] = {index.product(new[:end]): end for end in range(len(new) + 1)}
    for stop in range(len(old) + 1):
        end = sizes.get(index.product(old[:stop]))
        if end is not None and end > len(result):
            result += index.unravel(index.ravel(at[start:stop], old[start:stop]), new[len(result) : end])
            start = stop
    return tuple(result)
