"""Values that append their own nodes, so that a decomposition reads as its formula."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ... import index
from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...index import Dimension
from ...operator import Operator
from ...types import Array, DType, Shape, normalise_axis
from ..components.elementwise import Add, And, Cast, Div, Equal, Less, LessEqual, Mul, Neg, Not, Or, Sub, Where
from ..components.generators import Extent, Iota
from ..components.index_maps import Broadcast, Reshape, Slice, Transpose
from ..components.reductions import Kind, Reduce
from .composing import widened

Operand: TypeAlias = "Term | Value | Array | float | index.Expression"


@dataclass(frozen=True, eq=False)
class Term:
    """A number, an array or a dimension that meets a term takes its element type. A step that would change
    nothing appends nothing."""

    builder: Builder
    value: Value

    @staticmethod
    def of(builder: Builder, operand: Operand, dtype: DType) -> Term:
        if isinstance(operand, Term):
            return operand
        if isinstance(operand, Value):
            return Term(builder, operand)
        if isinstance(operand, index.Expression):
            return Term(builder, builder.add(Extent(operand))).cast(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            return Term(builder, builder.constant(np.asarray(operand).astype(dtype.numpy)))

    @staticmethod
    def positions(builder: Builder, count: Dimension, trailing: int = 0) -> Term:
        """0 to `count - 1`, followed by `trailing` axes of one element."""
        return Term(builder, builder.add(Iota(count))).reshape((count, *(1,) * trailing))

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return self.value.rank

    def like(self, operand: Operand) -> Term:
        return Term.of(self.builder, operand, self.dtype)

    def apply(self, operator: Operator, *others: Operand | None) -> Term:
        """An operator on this term and others, of which those that are None are left out."""
        operands = (self.like(other).value for other in others if other is not None)
        return Term(self.builder, self.builder.add(operator, self.value, *operands))

    def cast(self, dtype: DType) -> Term:
        return self if dtype == self.dtype else self.apply(Cast(dtype))

    def widened(self) -> Term:
        """In the type of its arithmetic, so that a formula on 16-bit floats rounds once, at its end."""
        return self.cast(self.dtype.arithmetic)

    def reshape(self, shape: Iterable[Dimension]) -> Term:
        shape = tuple(shape)
        return self if shape == self.shape else self.apply(Reshape(shape))

    def transpose(self, order: Iterable[int]) -> Term:
        order = tuple(order)
        return self if order == tuple(range(self.rank)) else self.apply(Transpose(order))

    def broadcast(self, shape: Iterable[Dimension]) -> Term:
        shape = tuple(shape)
        return self if shape == self.shape else self.apply(Broadcast(shape))

    def slice(self, axis: int, start: Dimension, count: Dimension, step: int = 1) -> Term:
        axis = normalise_axis(axis, self.rank)
        return self if (start, count, step) == (0, self.shape[axis], 1) else self.apply(Slice(axis, start, count, step))

    def flip(self, axis: int) -> Term:
        extent = self.shape[normalise_axis(axis, self.rank)]
        return self if extent in (0, 1) else self.slice(axis, extent - 1, extent, -1)

    def repeat(self, axis: int, times: Dimension, *, whole: bool = False) -> Term:
        """Each element along an axis several times in a row, or else the `whole` axis several times."""
        if times == 1:
            return self
        outer, extent, inner = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        single, repeated = ((1, extent), (times, extent)) if whole else ((extent, 1), (extent, times))
        spread = self.reshape((*outer, *single, *inner)).broadcast((*outer, *repeated, *inner))
        return spread.reshape((*outer, extent * times, *inner))

    def squeeze(self, axes: Iterable[int]) -> Term:
        dropped = {normalise_axis(axis, self.rank) for axis in axes}
        require(all(self.shape[axis] == 1 for axis in dropped), "only an axis of one element can be removed")
        return self.reshape(extent for axis, extent in enumerate(self.shape) if axis not in dropped)

    def reduce(self, kind: Kind, axes: Iterable[int]) -> Term:
        """The reduced axes stay, with extent 1."""
        axes = tuple(sorted({normalise_axis(axis, self.rank) for axis in axes}))
        return self.apply(Reduce(kind, axes)) if axes else self

    def mean(self, axes: Sequence[int]) -> Term:
        count = index.product(self.shape[axis] for axis in {normalise_axis(axis, self.rank) for axis in axes})
        return self.reduce("sum", axes) / count

    def select(self, chosen: Operand, otherwise: Operand) -> Term:
        """`chosen` where this term is true. One of the two must be a term, to give the type."""
        typed = next(operand for operand in (chosen, otherwise) if isinstance(operand, Term))
        return self.apply(Where(), typed.like(chosen), typed.like(otherwise))

    def equals(self, other: Operand) -> Term:
        return self.apply(Equal(), other)

    def __add__(self, other: Operand) -> Term:
        return self.apply(Add(), other)

    def __sub__(self, other: Operand) -> Term:
        return self.apply(Sub(), other)

    def __mul__(self, other: Operand) -> Term:
        return self if isinstance(other, int | float) and other == 1 else self.apply(Mul(), other)

    def __truediv__(self, other: Operand) -> Term:
        return self if isinstance(other, int | float) and other == 1 else self.apply(Div(), other)

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.apply(Neg())

    def __lt__(self, other: Operand) -> Term:
        return self.apply(Less(), other)

    def __le__(self, other: Operand) -> Term:
        return self.apply(LessEqual(), other)

    def __gt__(self, other: Operand) -> Term:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Term:
        return self.like(other) <= self

    def __and__(self, other: Term) -> Term:
        return self.apply(And(), other)

    def __or__(self, other: Term) -> Term:
        return self.apply(Or(), other)

    def __invert__(self) -> Term:
        return self.apply(Not())


def real(builder: Builder, x: Value) -> Term:
    """An operand that must be floating-point, widened."""
    return Term(builder, widened(builder, x))
