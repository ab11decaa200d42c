"""Components that move elements, but must test a subscript or consult data to know which."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from ... import index
from ...errors import UserError, require
from ...index import Dimension, Index
from ...operator import Component
from ...types import (
    Array,
    DType,
    Shape,
    TensorType,
    normalise_axis,
    static,
)
from .index_maps import Subscripts, replace_at, require_extents

__all__ = ["Concat", "Gather", "GatherElements", "Pad"]

PadMode = Literal["constant", "reflect", "edge", "wrap"]


@dataclass(frozen=True)
class Pad(Component):
    """Adds elements around every axis. The `constant` mode takes a scalar fill, or else fills with zero."""

    before: tuple[Dimension, ...]
    after: tuple[Dimension, ...]
    mode: PadMode = "constant"

    def infer(self, x: TensorType, fill: TensorType | None = None) -> TensorType:
        require(self.mode in get_args(PadMode), f"mode must be one of {', '.join(get_args(PadMode))}")
        require(len(self.before) == len(self.after) == x.rank, "before and after need one count per axis")
        require_extents((*self.before, *self.after))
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
