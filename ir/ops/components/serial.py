"""Components whose steps depend on earlier ones. Each is a kernel of its own, and fuses with nothing."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from ... import index
from ...errors import require
from ...index import Dimension
from ...operator import AclClass, Component
from ...types import Array, DType, TensorType, broadcast_shapes, normalise_axis, static
from .elementwise import Binary
from .index_maps import replace_at
from .reductions import COMBINERS

__all__ = ["ArgSort", "Scatter", "Suppress"]

Update = Literal["replace", "sum", "product", "max", "min"]


class Serial(Component):
    acl_class = AclClass.UNFUSABLE


@dataclass(frozen=True)
class Scatter(Serial):
    """`x`, with each update put at its position along `axis`, in order. One whose position is outside is dropped.

    The positions broadcast to the shape of the updates.
    """

    axis: int = 0
    kind: Update = "replace"

    @property
    def combiner(self) -> Binary | None:
        return None if self.kind == "replace" else COMBINERS[self.kind]()

    def infer(self, x: TensorType, positions: TensorType, updates: TensorType) -> TensorType:
        axis = normalise_axis(self.axis, x.rank)
        require(self.kind in get_args(Update), f"kind must be one of {', '.join(get_args(Update))}")
        require(self.kind == "replace" or x.dtype != DType.BOOL, "takes numbers; cast bool first")
        require(positions.dtype in (DType.I32, DType.I64), f"indices must be i32 or i64, not {positions.dtype}")
        require(updates.dtype == x.dtype, "the element types differ; cast one operand")
        require(broadcast_shapes(positions.shape, updates.shape) == updates.shape, "each update needs an index")
        require(
            updates.rank == x.rank and all(map(index.at_most, replace_at(updates.shape, axis, 0), x.shape)),
            "the updates must have the data's rank, and be no larger along the other axes",
        )
        return x

    def evaluate(self, x: Array, positions: Array, updates: Array) -> Array:
        grid: list[Array] = list(np.indices(updates.shape))
        grid[self.axis] = np.broadcast_to(positions, updates.shape)
        lands = (grid[self.axis] >= 0) & (grid[self.axis] < x.shape[self.axis])
        result, places = x.copy(), tuple(subscripts[lands] for subscripts in grid)
        if self.combiner is None:
            result[places] = updates[lands]
        else:
            function: Any = type(self.combiner).function
            function.at(result, places, updates[lands])
        return result


@dataclass(frozen=True)
class ArgSort(Serial):
    """The i64 positions of the least elements along `axis`, in order: the first `count`, or else all.

    Equal elements keep their order, and NaN is greater than any number.
    """

    axis: int = -1
    count: Dimension | None = None
    descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        axis = normalise_axis(self.axis, x.rank)
        require(x.dtype != DType.BOOL, "takes numbers; cast bool first")
        count = x.shape[axis] if self.count is None else self.count
        require(
            index.at_most(0, count) and index.at_most(count, x.shape[axis]),
            f"cannot take {count} of {x.shape[axis]} elements",
        )
        return TensorType(DType.I64, replace_at(x.shape, axis, count))

    def evaluate(self, x: Array) -> Array:
        order = _descending_order(x, self.axis) if self.descending else np.argsort(x, self.axis, kind="stable")
        return order if self.count is None else np.take(order, np.arange(static([self.count])[0]), self.axis)


@dataclass(frozen=True)
class Suppress(Serial):
    """Non-maximum suppression, of boxes `[B, N, 4]` for each row of scores `[B, C, N]`.

    A box is its two low and then its two high coordinates. In order of score, a box is kept if its score is above
    `floor`, and its intersection over union with each kept box is at most `overlap`. The result `[B, C, count]` has
    the positions of the first that are kept, and then -1.
    """

    count: Dimension

    def infer(self, boxes: TensorType, scores: TensorType, overlap: TensorType, floor: TensorType) -> TensorType:
        require(scores.rank == 3 and scores.dtype.is_float, "the scores must be floats, as [batch, classes, boxes]")
        wanted = scores.with_shape((scores.shape[0], scores.shape[2], 4))
        require(boxes == wanted, f"the boxes must be {wanted}")
        require(overlap == floor == scores.with_shape(()), f"the thresholds must be scalars of type {scores.dtype}")
        require(index.at_most(0, self.count), "the count cannot be negative")
        return TensorType(DType.I64, (*scores.shape[:2], self.count))

    def evaluate(self, boxes: Array, scores: Array, overlap: Array, floor: Array) -> Array:
        result = np.full(static((*scores.shape[:2], self.count)), -1)
        for image, row in np.ndindex(*scores.shape[:2]):
            low, high = boxes[image, :, :2], boxes[image, :, 2:]
            areas, order = np.maximum(high - low, 0).prod(1), _descending_order(scores[image, row], 0)
            left = order[scores[image, row, order] > floor]
            for place in range(result.shape[2]):
                if not left.size:
                    break
                best, left = left[0], left[1:]
                shared = np.maximum(np.minimum(high[left], high[best]) - np.maximum(low[left], low[best]), 0).prod(1)
                left = left[~(shared / (areas[left] + areas[best] - shared) > overlap)]
                result[image, row, place] = best
        return result


def _descending_order(x: Array, axis: int) -> Array:
    """Not the order of `-x`, which overflows for integers."""
    from_end: Array = np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    return np.asarray(x.shape[axis] - 1 - from_end)
