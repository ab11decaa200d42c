"""What each elementwise ufunc computes, given operands of the types that NumPy resolved for it."""

import math
import operator
from collections.abc import Callable, Mapping

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType

Formula = Callable[..., Term]


def _plain(component: Operator, on_bools: Operator | None = None) -> Formula:
    return lambda x, *others: x.apply(on_bools if on_bools and x.dtype == DType.BOOL else component, *others)


def _rounding(component: Operator) -> Formula:
    return lambda x: x.apply(component) if x.dtype.is_float else x


def _logical(component: Operator) -> Formula:
    return lambda x, *others: x.cast(DType.BOOL).apply(component, *(other.cast(DType.BOOL) for other in others))


def _widened(formula: Formula) -> Formula:
    """So that a formula of several steps rounds to 16 bits only once."""
    return lambda x, *others: formula(x.widened(), *(other.widened() for other in others)).cast(x.dtype)


def _everywhere(x: Term, truth: bool) -> Term:
    return Term.of(x.builder, truth, DType.BOOL).broadcast(x.shape)


def _absolute(x: Term) -> Term:
    return x.apply(ops.Abs()) if x.dtype.is_signed else x


def _is_nan(x: Term) -> Term:
    return ~x.equals(x)


def _is_infinite(x: Term) -> Term:
    return _absolute(x).equals(math.inf) if x.dtype.is_float else _everywhere(x, False)


def _is_finite(x: Term) -> Term:
    return _absolute(x) < math.inf if x.dtype.is_float else _everywhere(x, True)


def _has_sign_bit(x: Term) -> Term:
    return (x < 0) | (1 / x < 0)


def _with_sign_of(x: Term, y: Term) -> Term:
    return _has_sign_bit(y).select(-_absolute(x), _absolute(x))


def _truncated(x: Term) -> Term:
    return (x < 0).select(x.apply(ops.Ceil()), x.apply(ops.Floor())) if x.dtype.is_float else x


def _floor_divide(x: Term, y: Term) -> Term:
    """From the exact remainder, since a rounded quotient may land on the next whole number."""
    rest = x.apply(ops.Fmod(), y)
    overshoots = ~rest.equals(0) & (rest < 0).apply(ops.Xor(), y < 0)
    if not x.dtype.is_float:
        return x / y - overshoots.cast(x.dtype)
    return y.equals(0).select(x / y, ((x - rest) / y).apply(ops.Round()) - overshoots.cast(x.dtype))


def _power(x: Term, y: Term) -> Term:
    exponents = y.value.data
    require(x.dtype.is_float or exponents is None or np.all(exponents >= 0), "integers take no negative powers")
    # NumPy's own short cut, which differs from pow at -0 and -inf.
    is_root = exponents is not None and exponents.ndim == 0 and exponents == 0.5
    return x.apply(ops.Sqrt()) if is_root else x.apply(ops.Pow(), y)


def _cube_root(x: Term) -> Term:
    # A third is not exact, and the error grows with the logarithm. One step of Newton's method removes it.
    root = _with_sign_of(_absolute(x).apply(ops.Pow(), 1 / 3), x)
    return (x.equals(0) | _is_infinite(x)).select(x, root - (root - x / (root * root)) / 3)


def _logarithm(base: int) -> Formula:
    def formula(x: Term) -> Term:
        # Powers of the base must give whole numbers, since floor and ceil often follow.
        result = x.apply(ops.Log()) * (1 / math.log(base))
        whole = result.apply(ops.Round())
        return x.like(base).apply(ops.Pow(), whole).equals(x).select(whole, result)

    return formula


def _log_add_exp(scale: float) -> Formula:
    def formula(x: Term, y: Term) -> Term:
        rest = (_absolute(x - y) * -scale).apply(ops.Exp()).apply(ops.Log1p()) / scale
        return x.equals(y).select(x + math.log(2) / scale, x.apply(ops.Maximum(), y) + rest)

    return formula


def _hypot(x: Term, y: Term) -> Term:
    """Scaled by the longer side, so that no square overflows."""
    longer, shorter = (_absolute(x).apply(pick, _absolute(y)) for pick in (ops.Maximum(), ops.Minimum()))
    ratio = shorter / longer
    length = longer.equals(0).select(longer, longer * (ratio * ratio + 1).apply(ops.Sqrt()))
    return (_is_infinite(x) | _is_infinite(y)).select(math.inf, length)


def _arc_tangent(y: Term, x: Term) -> Term:
    is_diagonal = _absolute(x).equals(_absolute(y))
    slope = is_diagonal.select((~y.equals(0)).cast(x.dtype), _absolute(y / x))
    angle = slope.apply(ops.Atan())
    return _with_sign_of(_has_sign_bit(x).select(angle.like(math.pi) - angle, angle), y)


def _skipping_nan(pick: Formula) -> Formula:
    return lambda x, y: _is_nan(x).select(y, _is_nan(y).select(x, pick(x, y)))


def _heaviside(x: Term, at_zero: Term) -> Term:
    return x.equals(0).select(at_zero, _is_nan(x).select(x, (x > 0).cast(x.dtype)))


_maximum, _minimum = _plain(ops.Maximum(), ops.Or()), _plain(ops.Minimum(), ops.And())
_radians, _degrees = _widened(lambda x: x * (math.pi / 180)), _widened(lambda x: x * (180 / math.pi))

FORMULAS: Mapping[str, Formula] = {
    "absolute": _absolute,
    "add": _plain(ops.Add(), ops.Or()),
    "arccos": _plain(ops.Acos()),
    "arccosh": _plain(ops.Acosh()),
    "arcsin": _plain(ops.Asin()),
    "arcsinh": _plain(ops.Asinh()),
    "arctan": _plain(ops.Atan()),
    "arctan2": _widened(_arc_tangent),
    "arctanh": _plain(ops.Atanh()),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": _plain(ops.Xor()),
    "cbrt": _widened(_cube_root),
    "ceil": _rounding(ops.Ceil()),
    "conjugate": lambda x: x,
    "copysign": _with_sign_of,
    "cos": _plain(ops.Cos()),
    "cosh": _plain(ops.Cosh()),
    "deg2rad": _radians,
    "degrees": _degrees,
    "divide": operator.truediv,
    "equal": Term.equals,
    "erf": _plain(ops.Erf()),
    "exp": _plain(ops.Exp()),
    "exp2": lambda x: x.like(2).apply(ops.Pow(), x),
    "expit": _plain(ops.Sigmoid()),
    "expm1": _plain(ops.Expm1()),
    "fabs": _absolute,
    "float_power": _plain(ops.Pow()),
    "floor": _rounding(ops.Floor()),
    "floor_divide": _widened(_floor_divide),
    "fmax": _skipping_nan(_maximum),
    "fmin": _skipping_nan(_minimum),
    "fmod": _plain(ops.Fmod()),
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "heaviside": _heaviside,
    "hypot": _widened(_hypot),
    "invert": operator.invert,
    "isfinite": _is_finite,
    "isinf": _is_infinite,
    "isnan": _is_nan,
    "left_shift": _plain(ops.ShiftLeft()),
    "less": operator.lt,
    "less_equal": operator.le,
    "log": _plain(ops.Log()),
    "log10": _widened(_logarithm(10)),
    "log1p": _plain(ops.Log1p()),
    "log2": _widened(_logarithm(2)),
    "logaddexp": _widened(_log_add_exp(1)),
    "logaddexp2": _widened(_log_add_exp(math.log(2))),
    "logical_and": _logical(ops.And()),
    "logical_not": _logical(ops.Not()),
    "logical_or": _logical(ops.Or()),
    "logical_xor": _logical(ops.Xor()),
    "maximum": _maximum,
    "minimum": _minimum,
    "multiply": _plain(ops.Mul(), ops.And()),
    "negative": operator.neg,
    "not_equal": lambda x, y: ~x.equals(y),
    "positive": lambda x: x,
    "power": _power,
    "rad2deg": _degrees,
    "radians": _radians,
    "reciprocal": lambda x: 1 / x,
    "remainder": _plain(ops.Mod()),
    "right_shift": _plain(ops.ShiftRight()),
    "rint": _rounding(ops.Round()),
    "sign": _plain(ops.Sign()),
    "signbit": _has_sign_bit,
    "sin": _plain(ops.Sin()),
    "sinh": _plain(ops.Sinh()),
    "sqrt": _plain(ops.Sqrt()),
    "square": lambda x: x * x,
    "subtract": operator.sub,
    "tan": _plain(ops.Tan()),
    "tanh": _plain(ops.Tanh()),
    "trunc": _truncated,
}
"""By the ufunc's name. `erf` and `expit` are SciPy's."""
