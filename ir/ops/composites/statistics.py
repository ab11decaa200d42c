"""Reductions that are more than one sum, product, maximum or minimum."""

from dataclasses import dataclass
from typing import ClassVar

from ... import index
from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import AclClass, Composite
from ...types import DType, normalise_axis
from ..components.reductions import Kind
from .terms import Term

__all__ = ["ArgMax", "ArgMin", "Mean"]


@dataclass(frozen=True)
class Mean(Composite):
    """The reduced axes stay, with extent 1. A mean of integers is truncated."""

    axes: tuple[int, ...]
    acl_class = AclClass.UNFUSABLE

    def decompose(self, builder: Builder, x: Value) -> Value:
        source = Term(builder, x)
        wide = source.cast(DType.I64) if x.dtype.is_integer and x.dtype.size < 8 else source.widened()
        return wide.mean(self.axes).cast(x.dtype).value


@dataclass(frozen=True)
class PositionOfExtreme(Composite):
    axis: int = -1
    last: bool = False
    acl_class = AclClass.UNFUSABLE
    extreme: ClassVar[Kind]

    def decompose(self, builder: Builder, x: Value) -> Value:
        axis = normalise_axis(self.axis, x.rank)
        require(x.shape[axis] != 0, "an empty axis has no extreme")
        source = Term(builder, x)
        found = source.equals(source.reduce(self.extreme, [axis]))
        if x.dtype.is_float:
            found |= ~source.equals(source)
        # Positions as wide as an f32 keep the search in full vectors.
        beyond = index.largest(x.shape[axis])
        positions = Term.positions(builder, x.shape[axis], x.rank - axis - 1)
        candidates = found.select(
            positions.cast(DType.I32) if beyond < 2**31 else positions, -1 if self.last else beyond
        )
        return candidates.reduce("max" if self.last else "min", [axis]).cast(DType.I64).value


class ArgMax(PositionOfExtreme):
    """The i64 position of the first, or `last`, greatest element or NaN. The axis stays, with extent 1."""

    extreme = "max"


class ArgMin(PositionOfExtreme):
    """The i64 position of the first, or `last`, least element or NaN. The axis stays, with extent 1."""

    extreme = "min"
