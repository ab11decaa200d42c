"""Winograd's minimal filtering, F(m, r): m outputs of an r-tap filter from m + r - 1 multiplications.

The matrices come from interpolation at small points and at infinity. Points go in pairs of opposite sign, whose
rows differ only in the sign of their odd terms, so the transforms share half their work.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.types import DType

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.elements import Elements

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

    @cached_property
    def _points(self) -> tuple[float, ...]:
        return POINTS[: self.size - 1]

    def _others(self, point: float) -> list[float]:
        return [other for other in self._points if other != point]

    def transform_weights(self, builder: Builder, weights: Value) -> Value:
        """From `[..., taps * taps, n]` to `[..., size * size, n]`."""
        rows = [
            [point**power / np.prod([point - other for other in self._others(point)]) for power in range(self.taps)]
            for point in self._points
        ]
        matrix = np.array([*rows, np.eye(self.taps)[-1]])
        return builder.add(ops.MatMul(), builder.constant(np.kron(matrix, matrix), DType.F32, "winograd"), weights)

    def transform_input(self, elements: Elements, line: Sequence[Expr]) -> list[Expr]:
        results: dict[float, Expr] = {}
        for point in self._points:
            terms = list(zip(polyfromroots(self._others(point)).tolist(), line, strict=False))
            if point > 0 and all(-other in self._points for other in self._points):
                even, odd = _combine(elements, terms[0::2]), _combine(elements, terms[1::2])
                results[point], results[-point] = elements.code.bind(even + odd), elements.code.bind(even - odd)
            elif point not in results:
                results[point] = _combine(elements, terms)
        last = _combine(elements, zip(polyfromroots(self._points).tolist(), line, strict=True))
        return [*(results[point] for point in self._points), last]

    def transform_output(self, elements: Elements, line: Sequence[Expr]) -> list[Expr]:
        at = dict(zip(self._points, line, strict=False))
        # For each point, what its even powers multiply, and what its odd ones do.
        folded = {
            point: (elements.code.bind(value + at[-point]), elements.code.bind(value - at[-point]))
            if point and -point in at
            else (value, value)
            for point, value in at.items()
            if point >= 0
        }
        results = []
        for power in range(self.outputs):
            terms = [(point**power, pair[power % 2]) for point, pair in folded.items()]
            results.append(_combine(elements, [*terms, (float(power == self.outputs - 1), line[-1])]))
        return results


def tile_grid(product: Product, outputs: int) -> tuple[Dimension, ...]:
    """The images, and how many tiles lie along each spatial axis."""
    return product.shape[0], *(index.ceiling_divide(extent, outputs) for extent in product.shape[2:])


def _combine(elements: Elements, terms: Iterable[tuple[float, Expr]]) -> Expr:
    """A weighted sum that starts, if it can, from a term that needs no multiplication."""
    (factor, total), *others = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    if factor != 1:
        total = total * elements.constant(factor, DType.F32)
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = value * elements.constant(factor, DType.F32) + total
    return elements.code.bind(total)
