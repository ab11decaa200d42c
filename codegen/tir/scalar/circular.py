"""Trigonometric functions and float remainders for float32 on CPUs, in vector instructions."""

import math
from collections.abc import Callable

from tvm import tirx

from . import coefficients
from .vector import DOUBLE_ROUNDER, Mask, Vector

HALF_PI = math.pi / 2
HALF_PI_HEAD = float.fromhex("0x1.921fb544p0")
"""The first 33 bits, so that its product with a count of quarter turns is exact in float64."""
HALF_PI_TAIL = 6.077100506506192e-11
LARGEST_ANGLE = 2.0**20
LARGEST_QUOTIENT = 2.0**28
"""Below it, float64 holds the product with a float32 exactly, and cannot round a quotient up to an integer."""


def sin(x: Vector) -> Vector:
    quarters, sine, cosine = _quarter_turns(x)
    return _unless_huge("sin", x, _times_sign(_turned(quarters, sine, cosine), x))


def cos(x: Vector) -> Vector:
    quarters, sine, cosine = _quarter_turns(x)
    return _unless_huge("cos", x, _turned(quarters + 1, sine, cosine))


def tan(x: Vector) -> Vector:
    quarters, sine, cosine = _quarter_turns(x)
    even = (quarters & 1).equals(0)
    return _unless_huge("tan", x, _times_sign(even.select(sine, -cosine) / even.select(cosine, sine), x))


def _quarter_turns(x: Vector) -> tuple[Vector, Vector, Vector]:
    """With |x| = n pi/2 + rest: the low bits of n, then the sine and the cosine of the rest."""
    size = abs(x).to("float64")
    shifted = size.multiply_add(1 / HALF_PI, DOUBLE_ROUNDER)
    whole = shifted - DOUBLE_ROUNDER
    rest = whole.multiply_add(-HALF_PI_TAIL, whole.multiply_add(-HALF_PI_HEAD, size)).to("float32")
    square = rest * rest
    sine = (rest * square).multiply_add(square.polynomial(coefficients.SIN), rest)
    return shifted.unsigned().to("uint32"), sine, square.polynomial((1, *coefficients.COS))


def _turned(quarters: Vector, sine: Vector, cosine: Vector) -> Vector:
    return _times_sign((quarters & 1).equals(0).select(sine, cosine), quarters << 30)


def _times_sign(x: Vector, sign: Vector) -> Vector:
    return (x.unsigned() ^ (sign.unsigned() & 1 << 31)).view("float32")


def _unless_huge(name: str, x: Vector, usual: Vector) -> Vector:
    return _patched(usual, abs(x) > LARGEST_ANGLE, lambda: x.library(name))


def _patched(usual: Vector, rare: Mask, slow: Callable[[], Vector]) -> Vector:
    """`usual`, but `slow()` in the rare lanes. That is computed only if there is one."""
    code, result = usual.code, usual.cell()
    flags = rare.select(usual.like(-1, "int32"), 0)
    with code.when(tirx.LT(code.fold_lanes(flags.expr, tirx.BitwiseOr), tirx.IntImm("int32", 0))):
        result.set(rare.select(slow(), usual))
    return result.get()


def fmod(left: Vector, right: Vector) -> Vector:
    dividend, divisor = left.to("float64"), right.to("float64")
    quotient = (dividend / divisor).instruction("trunc")
    usual = (dividend - quotient * divisor).to("float32").with_sign_of(left)
    rare = (abs(quotient) >= LARGEST_QUOTIENT) | abs(right).equals(math.inf)
    return _patched(usual, rare, lambda: left.library("fmod", right))


def asin(x: Vector) -> Vector:
    steep, angle = _small_arcsine(x)
    return steep.select(angle.multiply_add(-2, HALF_PI), angle).with_sign_of(x)


def acos(x: Vector) -> Vector:
    steep, angle = _small_arcsine(x)
    twice = angle + angle
    return steep.select((x < 0).select(math.pi - twice, twice), HALF_PI - angle.with_sign_of(x))


def _small_arcsine(x: Vector) -> tuple[Mask, Vector]:
    """asin(|x|); or acos(|x|) / 2 in the masked lanes, where the former is too steep for a polynomial."""
    size = abs(x)
    steep = size > 0.5
    square = steep.select(size.multiply_add(-0.5, 0.5), x * x)
    sine = steep.select(square.sqrt(), size)
    return steep, (sine * square).multiply_add(square.polynomial(coefficients.ASIN), sine)


def atan(x: Vector) -> Vector:
    size = abs(x)
    steep = size > 1
    slope = steep.select(1 / size, size)
    square = slope * slope
    angle = (slope * square).multiply_add(square.polynomial(coefficients.ATAN), slope)
    return steep.select(HALF_PI - angle, angle).with_sign_of(x)
