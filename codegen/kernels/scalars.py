"""Formulas that a kernel needs for its own bookkeeping, and that no sketch holds."""

from collections.abc import Sequence

import numpy as np

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import DType, TensorType

from ..tile.operations import Axis, Element, Formula, Map, Place, Tile


class Scalars:
    """Builds a formula on single elements of tiles."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self._builder = dtype, Builder()
        self.loads: list[Element] = []

    def load(self, name: str, source: Tile, at: Subscripts = ()) -> Value:
        self.loads.append(Element(self._builder.input(name, TensorType(source.dtype, ())), source, at))
        return self.loads[-1].value

    def apply(self, name: str, operator: Operator, *operands: Value | float) -> Value:
        values = (
            value if isinstance(value, Value) else self._builder.constant(value, self.dtype) for value in operands
        )
        return self._builder.add(operator, *values, name=name)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._builder.nodes)

    def map(self, axes: tuple[Axis, ...], stores: Sequence[Element]) -> Map:
        formula = Formula.of(Sketch(self.nodes, ()), {store.value: () for store in stores}, self.loads)
        return Map(axes, formula, tuple(stores))


def dense_element(value: Value, axes: Sequence[Axis], place: Place) -> Element:
    """A new dense tile over some axes, and the value's element in it."""
    extents = tuple(axis.range.most for axis in axes)
    strides = tuple(map(index.largest, index.dense_strides(extents)))
    tile = Tile(value.name, value.dtype.arithmetic, extents, place, strides, tuple(axis.range.start for axis in axes))
    return Element(value, tile, tuple(axis.position for axis in axes))


def lowest(dtype: DType) -> float:
    return float(np.finfo(dtype.numpy).min) if dtype.is_float else dtype.limits[0]
