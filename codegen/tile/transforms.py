"""Winograd's minimal filtering, F(m, r): m outputs of an r-tap filter from m + r - 1 multiplications.

The matrices come from interpolation at small points and at infinity.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.types import DType

POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)
LARGEST_TILE = len(POINTS) + 1


@dataclass(frozen=True)
class Transforms:
    outputs: int
    taps: int

    @property
    def size(self) -> int:
        """The side of an input tile, and of a transformed one."""
        return self.outputs + self.taps - 1

    @property
    def points(self) -> tuple[float, ...]:
        """The finite ones."""
        return POINTS[: self.size - 1]

    def input_row(self, point: float | None) -> list[float]:
        """What multiplies each input for one point, or for infinity."""
        return list(polyfromroots([other for other in self.points if other != point]).tolist())

    def transform_weights(self, builder: Builder, weights: Value) -> Value:
        """From `[..., taps * taps, n]` to `[..., size * size, n]`."""
        scales = {point: np.prod([point - other for other in self.points if other != point]) for point in self.points}
        rows = [[point**power / scale for power in range(self.taps)] for point, scale in scales.items()]
        matrix = np.array([*rows, np.eye(self.taps)[-1]])
        return builder.add(ops.MatMul(), builder.constant(np.kron(matrix, matrix), DType.F32, "winograd"), weights)


def tile_grid(product: Product, outputs: int) -> tuple[Dimension, ...]:
    """The images, and how many tiles lie along each spatial axis."""
    return product.shape[0], *(index.ceiling_divide(extent, outputs) for extent in product.shape[2:])


def tile_count(product: Product, outputs: int) -> Dimension:
    return index.product(tile_grid(product, outputs))
