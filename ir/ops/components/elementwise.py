"""Components that compute each element from the same element of their operands, which broadcast."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ...errors import require
from ...operator import AclClass, Component
from ...types import Array, DType, TensorType, broadcast_shapes

__all__ = [
    "Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "Cast", "Ceil", "Copy", "Cos",
    "Cosh", "Div", "Equal", "Erf", "Exp", "Expm1", "Floor", "Fmod", "Less", "LessEqual", "Log", "Log1p",
    "Maximum", "Minimum", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Round", "ShiftLeft", "ShiftRight",
    "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Sub", "Tan", "Tanh", "Where", "Xor",
]  # fmt: skip

FLOATS = tuple(dtype for dtype in DType if dtype.is_float)
INTEGERS = tuple(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, DType.BOOL)


@dataclass(frozen=True)
class Elementwise(Component):
    acl_class = AclClass.SIMPLE
    accepts: ClassVar[tuple[DType, ...]] = NUMBERS
    function: ClassVar[Callable[..., Any]]
    cost: ClassVar[int] = 1
    """Roughly how many arithmetic instructions one element takes."""

    def evaluate(self, *operands: Array) -> Any:
        return type(self).function(*operands)

    def _common_type(self, *operands: TensorType) -> TensorType:
        dtype = operands[0].dtype
        require(all(operand.dtype == dtype for operand in operands), "the element types differ; cast one operand")
        require(dtype in self.accepts, f"takes {', '.join(self.accepts)}, not {dtype}")
        return TensorType(dtype, broadcast_shapes(*(operand.shape for operand in operands)))


class Unary(Elementwise):
    def infer(self, x: TensorType) -> TensorType:
        return self._common_type(x)


class Binary(Elementwise):
    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        return self._common_type(left, right)


class Comparison(Elementwise):
    accepts = tuple(DType)

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        return TensorType(DType.BOOL, self._common_type(left, right).shape)


class Rounding(Unary):
    accepts = FLOATS


class Transcendental(Unary):
    accepts = FLOATS
    cost = 16


class Copy(Unary):
    """The same values in a tensor of their own."""

    accepts = tuple(DType)
    function = np.asarray
    cost = 0


class Abs(Unary):
    function = np.abs


class Neg(Unary):
    function = np.negative


class Sign(Unary):
    function = np.sign


class Not(Unary):
    """Logical on bool, bitwise on integers; so are And, Or and Xor."""

    accepts = BITS
    function = np.invert


class Floor(Rounding):
    function = np.floor


class Ceil(Rounding):
    function = np.ceil


class Round(Rounding):
    """Halves go to the even neighbour."""

    function = np.rint


class Sqrt(Transcendental):
    cost = 6
    function = np.sqrt


class Exp(Transcendental):
    function = np.exp


class Expm1(Transcendental):
    function = np.expm1


class Log(Transcendental):
    function = np.log


class Log1p(Transcendental):
    function = np.log1p


class Sin(Transcendental):
    function = np.sin


class Cos(Transcendental):
    function = np.cos


class Tan(Transcendental):
    function = np.tan


class Sinh(Transcendental):
    function = np.sinh


class Cosh(Transcendental):
    function = np.cosh


class Tanh(Transcendental):
    function = np.tanh


class Asin(Transcendental):
    function = np.arcsin


class Acos(Transcendental):
    function = np.arccos


class Atan(Transcendental):
    function = np.arctan


class Asinh(Transcendental):
    function = np.arcsinh


class Acosh(Transcendental):
    function = np.arccosh


class Atanh(Transcendental):
    function = np.arctanh


class Erf(Transcendental):
    function = np.vectorize(math.erf, otypes=[np.float64])


class Add(Binary):
    function = np.add


class Sub(Binary):
    function = np.subtract


class Mul(Binary):
    function = np.multiply


class Maximum(Binary):
    """NaN if either operand is NaN; so is Minimum."""

    function = np.maximum


class Minimum(Binary):
    function = np.minimum


class Mod(Binary):
    """The remainder with the divisor's sign. An integer divisor of 0 gives 0."""

    cost = 16
    function = np.mod


class Fmod(Binary):
    """The remainder with the dividend's sign. An integer divisor of 0 gives 0."""

    cost = 16
    function = np.fmod


class And(Binary):
    accepts = BITS
    function = np.bitwise_and


class Or(Binary):
    accepts = BITS
    function = np.bitwise_or


class Xor(Binary):
    accepts = BITS
    function = np.bitwise_xor


class ShiftLeft(Binary):
    """A negative count, or one of the width or more, shifts every bit out; so it does in ShiftRight."""

    accepts = INTEGERS
    function = np.left_shift


class ShiftRight(Binary):
    accepts = INTEGERS
    function = np.right_shift


class Equal(Comparison):
    function = np.equal


class Less(Comparison):
    function = np.less


class LessEqual(Comparison):
    function = np.less_equal


class Sigmoid(Transcendental):
    def evaluate(self, *operands: Array) -> Any:
        return np.exp(-np.logaddexp(0, -operands[0].astype(np.float64)))


class Div(Binary):
    """Integers truncate towards zero, and an integer divisor of 0 gives 0."""

    cost = 5

    def evaluate(self, *operands: Array) -> Any:
        left, right = operands
        return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


class Pow(Binary):
    """A negative integer exponent gives the true result, truncated; 0 for a base of 0."""

    cost = 40

    def evaluate(self, *operands: Array) -> Any:
        base, exponent = operands
        if base.dtype.kind == "f":
            return np.power(base, exponent)
        power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
        return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


class Where(Elementwise):
    accepts = tuple(DType)
    function = staticmethod(np.where)

    def infer(self, condition: TensorType, chosen: TensorType, otherwise: TensorType) -> TensorType:
        require(condition.dtype == DType.BOOL, f"the condition must be bool, not {condition.dtype}")
        result = self._common_type(chosen, otherwise)
        return result.with_shape(broadcast_shapes(condition.shape, result.shape))


@dataclass(frozen=True)
class Cast(Elementwise):
    """As in C: integers wrap, and floats truncate. A float outside the integer type gives any value."""

    to: DType

    def __post_init__(self) -> None:
        require(self.to in tuple(DType), f"{self.to!r} is not an element type; use one of {', '.join(DType)}")
        object.__setattr__(self, "to", DType(self.to))

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.to, x.shape)

    def evaluate(self, *operands: Array) -> Any:
        (x,) = operands
        if self.to != DType.BF16 or x.dtype == np.float32:
            return x
        # Some releases of ml_dtypes round twice, through float32. Rounding to odd first makes that harmless.
        exact, near = x.astype(np.longdouble), x.astype(np.float32)
        truncated = np.where(np.abs(near) > np.abs(exact), np.nextafter(near, np.float32(0)), near)
        return (truncated.view(np.uint32) | (truncated != exact)).view(np.float32)
