"""Arithmetic, logic, casts and activations."""

import functools
import math
from collections.abc import Callable

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.composites.terms import Term, real
from sketchfuse.ir.types import DType

from ..call import Call, Translation
from ..refusals import Unsupported
from ..tensors import element_type

_SAME_NAME = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Equal Exp Expm1 Floor HardSwish Less Log
    Log1p Mish Mul Neg Not Or PRelu Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh Where Xor"""


def direct(make: Callable[..., Operator], *attributes: str) -> Translation:
    """One operator of ours, made from these attributes, on the same operands."""
    return lambda call: call.x.apply(make(*(call[name] for name in attributes)), *call.operands[1:])


def _combine(operator: Operator, terms: list[Term]) -> Term:
    return functools.reduce(lambda left, right: left.apply(operator, right), terms)


def _wide_sum(terms: list[Term]) -> Term:
    return _combine(ops.Add(), [term.widened() for term in terms])


def _sum(call: Call) -> Term:
    terms = call.operands
    return _combine(ops.Add(), terms) if len(terms) <= 2 else _wide_sum(terms).cast(call.x.dtype)


def _mean(call: Call) -> Term:
    return (_wide_sum(call.operands) / len(call.operands)).cast(call.x.dtype)


def _power(call: Call) -> Term:
    base, exponent = call.operands
    if base.dtype == exponent.dtype:
        return base.apply(ops.Pow(), exponent)
    if not base.dtype.is_float:
        return _power_in(DType.F64 if exponent.dtype.is_float else DType.I64, base, exponent).cast(base.dtype)
    if _keeps_parity(exponent, base.dtype.arithmetic):
        return _power_in(base.dtype.arithmetic, base, exponent).cast(base.dtype)
    if exponent.dtype.is_float:
        return _power_in(exponent.dtype, base, exponent).cast(base.dtype)
    # A large odd exponent rounds to an even float, so the sign comes from the integer. The reciprocal shows -0.
    wide = base.widened()
    size = _power_in(wide.dtype, wide.apply(ops.Abs()), exponent)
    is_negative = ((wide < 0) | (1 / wide < 0)) & exponent.apply(ops.And(), 1).equals(1)
    return is_negative.select(-size, size).cast(base.dtype)


def _power_in(dtype: DType, base: Term, exponent: Term) -> Term:
    return base.cast(dtype).apply(ops.Pow(), exponent.cast(dtype))


def _keeps_parity(exponent: Term, dtype: DType) -> bool:
    """Whether each exponent is sure to stay odd, even or fractional in a float type. A power's sign follows that."""
    data = exponent.value.data
    if data is None:
        return exponent.dtype.size < dtype.size or exponent.dtype == dtype
    with np.errstate(all="ignore"):
        before, after = data % 2, data.astype(dtype.numpy) % 2
    return np.array_equal(before == 0, after == 0) and np.array_equal(before == 1, after == 1)


def _shrink(call: Call) -> Term:
    x, margin, bias = call.x, call["lambd"], call["bias"]
    if not x.dtype.is_integer:
        wide = real(call.builder, x.value)
        shrunk: Term = (wide < -margin).select(wide + bias, (wide > margin).select(wide - bias, 0))
        return shrunk.cast(x.dtype)
    # The attributes are floats, which the integer type may not hold, and no float type holds every integer.
    require(math.isfinite(margin) and math.isfinite(bias), "lambd and bias must be finite for integers")
    upper = _is_below(x, math.floor(margin) + 1).select(0, _truncated_sum(x, -bias))
    return _is_below(x, -margin).select(_truncated_sum(x, bias), upper)


def _is_below(integers: Term, bound: float) -> Term:
    limits = np.iinfo(integers.dtype.numpy)
    if limits.min < bound <= limits.max:
        return integers.apply(ops.Less(), math.ceil(bound))
    return Term.of(integers.builder, bound > limits.max, DType.BOOL)


def _truncated_sum(integers: Term, addend: float) -> Term:
    """Rounded towards zero, and then wrapped into the type."""
    floored = integers + np.array(math.floor(addend) % 2**64, np.uint64)
    return floored if addend.is_integer() else floored + _is_below(integers, -addend).cast(integers.dtype)


def _erf(call: Call) -> Term:
    return (call.x if call.x.dtype.is_float else call.x.cast(DType.F32)).apply(ops.Erf()).cast(call.x.dtype)


def _shift(call: Call) -> Term:
    require(call["direction"] in ("LEFT", "RIGHT"), "direction must be LEFT or RIGHT")
    return _combine(ops.ShiftLeft() if call["direction"] == "LEFT" else ops.ShiftRight(), call.operands)


def _clip(call: Call) -> Term:
    x = call.x
    bounds = [call.operand(name) if call[name] is None else x.like(call[name]) for name in ("min", "max")]
    bounds = [None if bound is None else bound.reshape(()) for bound in bounds]
    given = [bound for bound in bounds if bound is not None]
    if given and x.dtype.is_float and all(bound.value.is_constant for bound in given):
        low, high = (None if bound is None else float(call.evaluator.array(bound.value)) for bound in bounds)
        if (-math.inf if low is None else low) <= (math.inf if high is None else high):
            return x.apply(ops.Clamp(low, high))
    for operator, bound in zip((ops.Maximum(), ops.Minimum()), bounds, strict=True):
        x = x if bound is None else x.apply(operator, bound)
    return x


def _is_infinite(call: Call) -> Term:
    require(call.x.dtype.is_float, f"takes a floating-point type, not {call.x.dtype}")
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if call[name]]
    if not signs:
        return call.term(False, DType.BOOL).broadcast(call.x.shape)
    return call.x.equals(signs[0] * math.inf) if len(signs) == 1 else call.x.apply(ops.Abs()).equals(math.inf)


def _gelu(call: Call) -> Term:
    require(call["approximate"] in ("none", "tanh"), "approximate must be none or tanh")
    return call.x.apply(ops.Gelu(call["approximate"] == "tanh"))


def _dropout(call: Call) -> list[Term | None]:
    if any(call.numbers("training_mode", decides_shape=False)) and call.numbers("ratio", decides_shape=False) != (0,):
        raise Unsupported("training is not supported; export the model in evaluation mode")
    mask_type = DType.BOOL if call.version >= 10 else call.x.dtype
    return [call.x, call.term(1, mask_type).broadcast(call.x.shape) if call.wants(1) else None]


TRANSLATIONS: dict[str, Translation] = {
    **{name: direct(getattr(ops, name)) for name in _SAME_NAME.split()},
    "BitShift": _shift,
    "BitwiseAnd": direct(ops.And),
    "BitwiseNot": direct(ops.Not),
    "BitwiseOr": direct(ops.Or),
    "BitwiseXor": direct(ops.Xor),
    "Cast": lambda call: call.x.cast(element_type(call["to"])),
    "CastLike": lambda call: call.x.cast(call.operands[1].dtype),
    "Celu": direct(ops.Celu, "alpha"),
    "Clip": _clip,
    "Dropout": _dropout,
    "Elu": direct(ops.Elu, "alpha"),
    "Erf": _erf,
    "Gelu": _gelu,
    "Greater": lambda call: call.x > call.operands[1],
    "GreaterOrEqual": lambda call: call.x >= call.operands[1],
    "HardSigmoid": direct(ops.HardSigmoid, "alpha", "beta"),
    "Identity": lambda call: call.x,
    "IsInf": _is_infinite,
    "IsNaN": lambda call: ~call.x.equals(call.x),
    "LeakyRelu": direct(ops.LeakyRelu, "alpha"),
    "LessOrEqual": direct(ops.LessEqual),
    "Max": lambda call: _combine(ops.Maximum(), call.operands),
    "Mean": _mean,
    "Min": lambda call: _combine(ops.Minimum(), call.operands),
    "Mod": lambda call: _combine(ops.Fmod() if call["fmod"] else ops.Mod(), call.operands),
    "Pow": _power,
    "Reciprocal": lambda call: 1 / call.x,
    "Selu": direct(ops.Selu, "alpha", "gamma"),
    "Shrink": _shrink,
    "Sum": _sum,
    "Swish": direct(ops.Swish, "alpha"),
    "ThresholdedRelu": direct(ops.ThresholdedRelu, "alpha"),
}
