"""The index map for subscripts that no chain of slices and transposes can spell, such as `x[i + k]` and `x[i, i]`."""

from dataclasses import dataclass

import numpy as np

from ... import index
from ...errors import require
from ...index import Dimension
from ...types import Array, Shape, TensorType, shape_text, static
from .index_maps import IndexMap, Subscripts

__all__ = ["Affine"]


@dataclass(frozen=True)
class Affine(IndexMap):
    """The result's element `at` is the operand's element `starts + steps @ at`."""

    shape: tuple[Dimension, ...]
    starts: tuple[Dimension, ...]
    steps: tuple[tuple[int, ...], ...]
    """A row for each of the operand's axes, and a column for each of the result's."""

    def infer(self, x: TensorType) -> TensorType:
        require(all(index.at_most(0, extent) for extent in self.shape), f"{shape_text(self.shape)} has a negative size")
        require(len(self.starts) == len(self.steps) == x.rank, "starts and steps need an entry for each axis")
        require(all(len(row) == len(self.shape) for row in self.steps), "each row of steps needs an entry per extent")
        require(self.stays_within(x.shape), f"not every element lies within {shape_text(x.shape)}")
        return x.with_shape(self.shape)

    def stays_within(self, operand: Shape) -> bool:
        last = [extent - 1 for extent in self.shape]
        return 0 in self.shape or all(
            index.at_most(0, start + index.dot([min(step, 0) for step in row], last))
            and index.at_most(start + index.dot([max(step, 0) for step in row], last) + 1, extent)
            for start, row, extent in zip(self.starts, self.steps, operand, strict=True)
        )

    def evaluate(self, x: Array) -> Array:
        shape = static(self.shape)
        if 0 in shape:
            return np.empty(shape, x.dtype)
        first = np.asarray(x[tuple(slice(start, None) for start in static(self.starts))])
        strides = [
            sum(row[axis] * step for row, step in zip(self.steps, x.strides, strict=True)) for axis in range(len(shape))
        ]
        # NumPy's stride tricks do not keep bfloat16, so they are shown integers.
        view: Array = np.lib.stride_tricks.as_strided(first.view(f"u{x.itemsize}"), shape, strides, writeable=False)
        return view.view(x.dtype)

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        return tuple(start + index.dot(row, at) for start, row in zip(self.starts, self.steps, strict=True))
