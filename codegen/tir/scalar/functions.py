"""The elementwise components in TIR, with the meaning that the interpreter gives them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from sketchfuse.ir.ops.components import elementwise as ops
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.quantised import Dequantize, Quantize
from sketchfuse.ir.types import DType

from ..code import Code, Expr, lanes_of
from . import codes, floats, halves, integers
from .storage import register_type
from .vector import Mask, Vector, opencl_type

Table = Mapping[type[Elementwise], Callable[..., Vector]]


def apply(code: Code, operator: Elementwise, operands: Sequence[Expr], dtype: DType) -> Expr:
    """The operator on scalars or vectors. `dtype` is the element type of its last operand.

    Constants give the best code when they come as `storage.constant` made them, not widened.
    """
    vectors = Vector.alike(code, operands)
    # TVM aborts where it compares two unsigned constants.
    vectors = [vector.opaque() if isinstance(vector.literal, int) else vector for vector in vectors]
    if isinstance(operator, ops.Cast):
        return _cast(vectors[0], operator.to).expr
    if isinstance(operator, Quantize):
        return codes.quantise(operator.to, vectors[0], vectors[1], vectors[2], lanes_of(operands[2]) == 1).expr
    if isinstance(operator, Dequantize):
        return codes.dequantise(*vectors).expr
    if isinstance(operator, ops.Not) and dtype == DType.BOOL:
        return (vectors[0] ^ 1).expr
    return (ON_FLOATS if dtype.is_float else ON_INTEGERS)[type(operator)](*vectors).expr


def _cast(x: Vector, dtype: DType) -> Vector:
    if dtype == DType.BOOL:
        return _truth(~x.equals(0), x)
    if dtype.is_nibble:
        # ONNX's node cases expect a negative float to wrap in u4. On the way through an unsigned byte it would be 0.
        return codes.nibble(_cast(x, DType.I8).to(register_type(dtype)))
    if dtype.arithmetic != dtype:
        return halves.rounded(x, dtype)
    if x.is_float and dtype.is_integer:
        return _truncate(x, dtype)
    return x.to(register_type(dtype))


def _truncate(x: Vector, dtype: DType) -> Vector:
    """A float outside the type may give any value, but in LLVM it gives poison, which defeats a later bounds check."""
    element = register_type(dtype)
    if not x.on_cpu:
        return x.call(f"convert_{opencl_type(element, x.lanes)}_sat", element=element)
    limits = np.iinfo(element)
    below_end = float(np.nextafter(np.dtype(x.element).type(limits.max + 1), 0, dtype=x.element))
    return (x > limits.min).select(x, limits.min).at_most(below_end).to(element)


def _truth(mask: Mask, model: Vector) -> Vector:
    return mask.select(model.like(1, register_type(DType.BOOL)), 0)


def _sign(x: Vector) -> Vector:
    # Adding 0 turns -0 into 0, and keeps NaN.
    return (x > 0).select(1, (x < 0).select(-1, x + 0) if not x.is_unsigned else x)


def _modulo(left: Vector, right: Vector) -> Vector:
    """The remainder with the divisor's sign."""
    remainder = floats.function("fmod", left, right) if left.is_float else integers.remainder(left, right)
    if left.is_unsigned:
        return remainder
    opposed = ((remainder < 0) & (right > 0)) | ((remainder > 0) & (right < 0))
    result = opposed.select(remainder + right, remainder)
    return result.with_sign_of(right) if left.is_float else result


ON_ANY: Table = {
    ops.Abs: abs,
    ops.Add: Vector.__add__,
    ops.Copy: lambda x: x,
    ops.Equal: lambda left, right: _truth(left.equals(right), left),
    ops.Less: lambda left, right: _truth(left < right, left),
    ops.LessEqual: lambda left, right: _truth(left <= right, left),
    ops.Mod: _modulo,
    ops.Mul: Vector.__mul__,
    ops.Neg: Vector.__neg__,
    ops.Sign: _sign,
    ops.Sub: Vector.__sub__,
    ops.Where: lambda condition, chosen, otherwise: condition.equals(0).select(otherwise, chosen),
}

ON_INTEGERS: Table = {
    **ON_ANY,
    ops.And: Vector.__and__,
    ops.Div: integers.divide,
    ops.Fmod: integers.remainder,
    ops.Maximum: Vector.at_least,
    ops.Minimum: Vector.at_most,
    ops.Not: Vector.__invert__,
    ops.Or: Vector.__or__,
    ops.Pow: integers.power,
    ops.ShiftLeft: integers.shift_left,
    ops.ShiftRight: integers.shift_right,
    ops.Xor: Vector.__xor__,
}

NAMED_AS_IN_C = (
    ops.Acos, ops.Acosh, ops.Asin, ops.Asinh, ops.Atan, ops.Atanh, ops.Cos, ops.Cosh, ops.Erf, ops.Exp, ops.Expm1,
    ops.Fmod, ops.Log, ops.Log1p, ops.Sin, ops.Sinh, ops.Tan, ops.Tanh,
)  # fmt: skip

ON_FLOATS: Table = {
    **ON_ANY,
    **{operator: partial(floats.function, operator.__name__.lower()) for operator in NAMED_AS_IN_C},
    ops.Ceil: lambda x: x.instruction("ceil"),
    ops.Div: floats.divide,
    ops.Floor: lambda x: x.instruction("floor"),
    ops.Maximum: floats.maximum,
    ops.Minimum: floats.minimum,
    ops.Pow: floats.power,
    ops.Round: lambda x: x.instruction("rint"),
    ops.Sigmoid: floats.sigmoid,
    ops.Sqrt: Vector.sqrt,
}
