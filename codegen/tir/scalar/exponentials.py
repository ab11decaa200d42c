"""Exponentials, logarithms and their kin for float32 on CPUs, in vector instructions and without branches."""

import math
from collections.abc import Sequence

from tvm import tirx

from ...target.cpu import CpuTarget
from ..code import vector_type
from . import coefficients
from .vector import CURRENT_ROUNDING, DOUBLE_ROUNDER, ROUNDER, Vector

LOG_2 = math.log(2)
LOG_2_HEAD = 0.693359375
"""So short that its product with any exponent is exact, even without a fused multiply-add."""
LOG_2_TAIL = LOG_2 - LOG_2_HEAD
BIAS, DOUBLE_BIAS = 127, 1023
SQRT_HALF_BITS = 0x3F3504F3
UNDERFLOW, OVERFLOW = -110, 90
"""Beyond these, exp(x) is 0 and exp(x) / 2 is infinite."""


def exp(x: Vector) -> Vector:
    return exp_within(x.clamp(UNDERFLOW, OVERFLOW))


def exp_within(x: Vector, doublings: int = 0) -> Vector:
    """exp(x) * 2^doublings, for an x between UNDERFLOW and OVERFLOW."""
    fast = x.code.fast_math
    biased, whole, rest = _multiples_of_log_2(x, 2 * BIAS + doublings)
    near_one = rest.polynomial((1, *(coefficients.EXP_FAST if fast else coefficients.EXP)))
    if x.has_feature("avx512vl"):
        return _scale_avx512(near_one, whole + doublings if doublings else whole)
    # The power of two may be no normal float, but each half of it is.
    half = biased >> 1
    return near_one * _power_of_two(half) * _power_of_two(biased - half)


def expm1(x: Vector) -> Vector:
    biased, _, rest = _multiples_of_log_2(x.clamp(-20, 89), BIAS - 1)
    small = (rest * rest).multiply_add(rest.polynomial(coefficients.EXPM1), rest)
    # Work at half the size, since 2^128 is no float.
    half = _power_of_two(biased)
    return (abs(x) < 2.0**-25).select(x, half.multiply_add(small, half - 0.5) * 2)


def _multiples_of_log_2(x: Vector, bias: int) -> tuple[Vector, Vector, Vector]:
    """With x = n ln(2) + rest: an integer whose low bits are n + bias, then n as a float, then the rest."""
    shifted = x.multiply_add(1 / LOG_2, ROUNDER + bias)
    whole = shifted - (ROUNDER + bias)
    if x.code.fast_math:
        return shifted.unsigned(), whole, whole.multiply_add(-LOG_2, x)
    return shifted.unsigned(), whole, whole.multiply_add(-LOG_2_TAIL, whole.multiply_add(-LOG_2_HEAD, x))


def _power_of_two(biased: Vector) -> Vector:
    return (biased << 23).view("float32")


def _scale_avx512(x: Vector, exponent: Vector) -> Vector:
    """x * 2^exponent by vscalefps, which LLVM offers only on whole registers."""
    target = x.code.target
    assert isinstance(target, CpuTarget)
    parts, most = [], target.vector_bytes // 4
    for start in range(0, x.lanes, most):
        count = min(most, x.lanes - start)
        width = next(lanes for lanes in (4, 8, 16) if lanes >= count)
        picks = [start + min(lane, count - 1) for lane in range(width)]
        value, power = x.pick(picks).expr, exponent.pick(picks).expr
        every_lane = tirx.IntImm("int16" if width == 16 else "int8", -1)
        current_rounding = [tirx.IntImm("int32", CURRENT_ROUNDING)] if width == 16 else []
        name = f"llvm.x86.avx512.mask.scalef.ps.{32 * width}"
        scaled = tirx.call_llvm_pure_intrin(
            vector_type("float32", width), name, value, power, value, every_lane, *current_rounding
        )
        parts.append(x.bound(scaled).pick(range(count)))
    return Vector.join(parts)


def log(x: Vector) -> Vector:
    exponent, mantissa = _split(x)
    return _log_of_parts(exponent, mantissa - 1)


def log1p(x: Vector) -> Vector:
    exponent = _exponent(x + 1)
    # (1 + x) / 2^n - 1, without rounding 1 + x.
    scaled = (x.view("int32") - (exponent << 23)).view("float32")
    excess = scaled + (_power_of_two(BIAS - exponent.at_most(64)) - 1)
    ordinary = (x > -1) & (x < math.inf) & ~x.equals(0)
    special = (x < -1).select(math.nan, x.equals(-1).select(-math.inf, x))
    return ordinary.select(_log_of_parts(exponent.to("float32"), excess), special)


def _exponent(x: Vector) -> Vector:
    """The n for which a normal x / 2^n lies between sqrt(1/2) and sqrt(2)."""
    return (x.view("int32") - SQRT_HALF_BITS) >> 23


def _split(x: Vector) -> tuple[Vector, Vector]:
    """x as 2^n times a number near 1. Where log(x) is infinite or NaN, so is n."""
    denormal = x < 2.0**-126
    normal = denormal.select(x * 2.0**23, x)
    exponent = _exponent(normal)
    mantissa = (normal.view("int32") - (exponent << 23)).view("float32")
    whole = exponent.to("float32")
    special = (x < 0).select(math.nan, x.equals(0).select(-math.inf, x))
    return ((x > 0) & (x < math.inf)).select(denormal.select(whole - 23, whole), special), mantissa


def _log_of_parts(exponent: Vector, excess: Vector) -> Vector:
    """log(2^exponent * (1 + excess))"""
    series = excess.polynomial(coefficients.LOG_FAST if excess.code.fast_math else coefficients.LOG)
    return exponent.multiply_add(LOG_2, (excess * excess).multiply_add(series, excess))


def power(base: Vector, exponent: Vector) -> Vector:
    size = abs(base)
    magnitude = exp(log(size) * exponent) if base.code.fast_math else _positive_power(size, exponent)
    whole = exponent.instruction("trunc").equals(exponent)
    odd = whole & ~((exponent * 0.5).instruction("trunc") * 2).equals(exponent)
    complex_result = (base < 0) & (base > -math.inf) & ~whole
    one = exponent.equals(0) | base.equals(1) | (size.equals(1) & abs(exponent).equals(math.inf))
    return one.select(1, complex_result.select(math.nan, odd.select(magnitude.with_sign_of(base), magnitude)))


def _positive_power(base: Vector, exponent: Vector) -> Vector:
    """In float64, since the exponent magnifies the logarithm's error; results that float32 holds come out exact."""
    whole, mantissa = (part.to("float64") for part in _split(base))
    ratio = (mantissa - 1) / (mantissa + 1)
    series = (ratio * ratio).polynomial([factor * 2 / LOG_2 for factor in coefficients.ATANH])
    product = (ratio.multiply_add(series, whole) * exponent.to("float64")).clamp(-200, 200)
    shifted = product + (DOUBLE_ROUNDER + DOUBLE_BIAS)
    rest = product - (shifted - (DOUBLE_ROUNDER + DOUBLE_BIAS))
    return (rest.polynomial((1, *coefficients.EXP2)) * (shifted.unsigned() << 52).view("float64")).to("float32")


def erf(x: Vector) -> Vector:
    return _saturating(x, *(coefficients.ERF_FAST if x.code.fast_math else coefficients.ERF))


def tanh(x: Vector) -> Vector:
    return _saturating(x, *(coefficients.TANH_FAST if x.code.fast_math else coefficients.TANH))


def _saturating(x: Vector, end: float, numerator: Sequence[float], denominator: Sequence[float]) -> Vector:
    """An odd function that tends to 1. Past `end` the quotient grows in proportion to x, and is cut to exactly 1."""
    square = (x * x).at_most(end * end)
    return (x * square.polynomial(numerator) / square.polynomial(denominator)).clamp(-1, 1)


def sinh(x: Vector) -> Vector:
    half, square = _half_exp(x), x * x
    small = (x * square).multiply_add(square.polynomial(coefficients.SINH), x)
    return (square < 1).select(small, (half - 0.25 / half).with_sign_of(x))


def cosh(x: Vector) -> Vector:
    half = _half_exp(x)
    return half + 0.25 / half


def _half_exp(x: Vector) -> Vector:
    return exp_within(abs(x).at_most(OVERFLOW), doublings=-1)


def asinh(x: Vector) -> Vector:
    size, square = abs(x), x * x
    return _area(size, size + square / ((square + 1).sqrt() + 1)).with_sign_of(x)


def acosh(x: Vector) -> Vector:
    excess = x - 1
    return (x < 1).select(math.nan, _area(x, excess + (excess * (x + 1)).sqrt()))


def _area(x: Vector, argument: Vector) -> Vector:
    """log1p(argument), which tends to log(2 x); the argument overflows long before that does."""
    large = x > 2.0**24
    logarithm = log1p(large.select(x, argument))
    return large.select(logarithm + LOG_2, logarithm)


def atanh(x: Vector) -> Vector:
    size = abs(x)
    return (log1p((size + size) / (1 - size)) * 0.5).with_sign_of(x)
