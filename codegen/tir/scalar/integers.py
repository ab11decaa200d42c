"""Integer functions that are defined for every operand, where C's would trap or be undefined."""

from .vector import Vector


def divide(left: Vector, right: Vector) -> Vector:
    quotient = left / _safe_divisor(right)
    if not left.is_unsigned:
        quotient = right.equals(-1).select(-left, quotient)
    return right.equals(0).select(0, quotient)


def remainder(left: Vector, right: Vector) -> Vector:
    """With the dividend's sign."""
    return left % _safe_divisor(right)


def _safe_divisor(divisor: Vector) -> Vector:
    """1 in place of 0 and -1, which trap."""
    traps = divisor.equals(0) if divisor.is_unsigned else divisor.equals(0) | divisor.equals(-1)
    return traps.select(1, divisor)


def shift_left(x: Vector, count: Vector) -> Vector:
    return (count.unsigned() < x.bits).select(x << (count & x.bits - 1), 0)


def shift_right(x: Vector, count: Vector) -> Vector:
    if x.is_unsigned:
        return (count < x.bits).select(x >> (count & x.bits - 1), 0)
    return x >> count.unsigned().at_most(x.bits - 1).view(x.element)


def whole_power(base: Vector, exponent: int) -> Vector:
    """By squaring; for floats too."""
    if exponent < 2:
        return base if exponent else base.like(1)
    root = whole_power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def power(base: Vector, exponent: Vector) -> Vector:
    if exponent.literal is not None and exponent.literal >= 0:
        return whole_power(base, int(exponent.literal))
    result, square, rest = base.like(1).cell(), base.cell(), exponent.cell()
    with base.code.loop("bit", base.bits):
        product, factor, bits = result.get(), square.get(), rest.get()
        result.set((bits & 1).equals(0).select(product, product * factor))
        square.set(factor * factor)
        rest.set(bits >> 1)
    if base.is_unsigned:
        return result.get()
    # Only 1 and -1 have a reciprocal that does not truncate to 0, and for them the lowest bit alone counts.
    return ((exponent < 0) & ~abs(base).equals(1)).select(0, result.get())
