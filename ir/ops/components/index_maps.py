"""Components that move elements without computing on them, by arithmetic on subscripts alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ... import index
from ...errors import require
from ...index import Dimension, Index
from ...operator import AclClass, Component
from ...types import (
    Array,
    Shape,
    TensorType,
    broadcast_shapes,
    broadcast_subscripts,
    normalise_axis,
    shape_text,
    static,
)

__all__ = ["Broadcast", "Refit", "Reshape", "Slice", "Transpose"]

Subscripts = tuple[Index, ...]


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
        require_extents(known)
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
        require_extents(self.shape)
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
        require_extents([self.count])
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
        require_extents(self.shape)
        shape = tuple(self.shape)
        require(broadcast_shapes(x.shape, shape) == shape, f"does not broadcast to {shape_text(shape)}")
        return x.with_shape(shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, static(self.shape))

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        return broadcast_subscripts(at, operand)


def replace_at(items: Sequence[Index], axis: int, item: Index) -> tuple[Index, ...]:
    result = list(items)
    result[axis] = item
    return tuple(result)


def may_be_equal(left: Dimension, right: Dimension) -> bool:
    return left == right or not (index.at_most(left + 1, right) or index.at_most(right + 1, left))


def require_extents(extents: Sequence[Dimension]) -> None:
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
