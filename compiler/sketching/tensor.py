"""The tensors that sketches are built from, and arithmetic on them."""

from __future__ import annotations

from dataclasses import dataclass, field
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.calling import number_among
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Value
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.types import DType, Shape, TensorType

if TYPE_CHECKING:
    from .sketch import Sketch

Operand: TypeAlias = "Tensor | float"

_HOW_TO_COMPARE = "to compare elements, use sketch.add(ops.Equal(), a, b), with ops.Not() for !="


class _NoElementsYet(UserError, TypeError):
    """Python was asked about elements that exist only when a workload runs."""


@dataclass(frozen=True)
class _Identity:
    """Whether two tensors are one object, as lists and dicts ask. A bool could slip into a sketch as a number."""

    holds: bool

    def __bool__(self) -> bool:
        return self.holds

    def __repr__(self) -> str:
        return repr(self.holds)


class _Recipe(NamedTuple):
    operator: Operator
    operands: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A user tensor, which any sketch may read, or a virtual one, which exists only within its own sketch."""

    _value: Value
    _sketch: Sketch | None = field(default=None, repr=False)
    _recipe: _Recipe | None = field(default=None, repr=False)
    """Arithmetic on user tensors alone has no sketch yet. It joins each one that reads its result."""

    __array_ufunc__ = None  # So that a NumPy scalar on the left hands over to this class.

    @property
    def name(self) -> str:
        return self._value.name

    @property
    def type(self) -> TensorType:
        return self._value.type

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def is_virtual(self) -> bool:
        return self._sketch is not None or self._recipe is not None

    def __repr__(self) -> str:
        return f"<{'virtual' if self.is_virtual else 'user'} tensor {self.name!r}: {self.type}>"

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Number | np.bool_ | np.ndarray):
            raise _NoElementsYet(f"== and != do not compare {self!r} with numbers; {_HOW_TO_COMPARE}")
        return _Identity(self is other) if isinstance(other, Tensor) else NotImplemented

    def __ne__(self, other: object) -> Any:
        same = self.__eq__(other)
        return same if same is NotImplemented else _Identity(not same)

    def __add__(self, other: Operand) -> Tensor:
        return _apply(ops.Add(), self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return _apply(ops.Add(), other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return _apply(ops.Sub(), self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return _apply(ops.Sub(), other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return _apply(ops.Mul(), self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return _apply(ops.Mul(), other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return _apply(ops.Div(), self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return _apply(ops.Div(), other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return _apply(ops.Pow(), self, other)

    def __matmul__(self, other: Tensor) -> Tensor:
        return _apply(ops.MatMul(), self, other)

    def __neg__(self) -> Tensor:
        return _apply(ops.Neg(), self)


def as_tensors(operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
    """A number becomes a constant of its neighbours' element type."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Tensor)]

    def convert(operand: object) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        if isinstance(operand, _Identity):
            raise UserError(f"== and != only tell whether two tensors are the same object; {_HOW_TO_COMPARE}")
        number = operand.item() if isinstance(operand, np.generic) else operand
        if not isinstance(number, int | float):
            kind = type(operand).__name__
            raise UserError(f"an operand is a tensor or a number, not {kind}; make one with context.constant")
        return Tensor(Builder().constant(number_among(number, dtypes), name="number"))

    return tuple(map(convert, operands))


def _apply(operator: Operator, *operands: Operand) -> Tensor:
    tensors = as_tensors(operands)
    if sketch := next((tensor._sketch for tensor in tensors if tensor._sketch), None):
        result: Tensor = sketch.add(operator, *tensors)
        return result
    return Tensor(Builder().add(operator, *(tensor._value for tensor in tensors)), _recipe=_Recipe(operator, tensors))
