"""Matrices that repeat along their diagonals, as causal masks, sliding windows and relative positions do."""

from dataclasses import dataclass

import numpy as np

from ... import index
from ...errors import require
from ...index import Dimension
from ...types import Array, Shape, TensorType, static
from .index_maps import IndexMap, Subscripts

__all__ = ["Toeplitz"]


@dataclass(frozen=True)
class Toeplitz(IndexMap):
    """Turns the last axis into a matrix. It lists the diagonals, from the top right corner to the bottom left."""

    columns: Dimension

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank >= 1, "takes at least one axis")
        require(
            index.at_most(1, self.columns) and index.at_most(self.columns, x.shape[-1]),
            f"columns must be from 1 to the {x.shape[-1]} diagonals",
        )
        return x.with_shape((*x.shape[:-1], x.shape[-1] - self.columns + 1, self.columns))

    def evaluate(self, x: Array) -> Array:
        (columns,) = static([self.columns])
        return np.lib.stride_tricks.sliding_window_view(x, columns, -1)[..., ::-1]

    def source(self, at: Subscripts, operand: Shape) -> Subscripts:
        return (*at[:-2], at[-2] - at[-1] + self.columns - 1)
