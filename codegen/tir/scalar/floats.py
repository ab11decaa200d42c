"""Float functions on any target: our own polynomials for float32 on CPUs, and the target's library otherwise."""

import math
from collections.abc import Callable, Mapping

from . import circular, exponentials
from .integers import whole_power
from .vector import Vector

POLYNOMIALS: Mapping[str, Callable[..., Vector]] = {
    "acos": circular.acos,
    "acosh": exponentials.acosh,
    "asin": circular.asin,
    "asinh": exponentials.asinh,
    "atan": circular.atan,
    "atanh": exponentials.atanh,
    "cos": circular.cos,
    "cosh": exponentials.cosh,
    "erf": exponentials.erf,
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "fmod": circular.fmod,
    "log": exponentials.log,
    "log1p": exponentials.log1p,
    "pow": exponentials.power,
    "sin": circular.sin,
    "sinh": exponentials.sinh,
    "tan": circular.tan,
    "tanh": exponentials.tanh,
}
NATIVE = ("exp", "log")
"""OpenCL's native_ forms of these are good over the whole range, which those of sin and cos are not."""
WHOLE_EXPONENTS = range(-2, 5)
"""For these, repeated multiplication stays within a few ulp."""
ROOT_EXPONENTS = (-0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1.5)


def function(name: str, x: Vector, *others: Vector) -> Vector:
    """The function that math.h calls by this name."""
    if _uses_polynomials(x):
        return POLYNOMIALS[name](x, *others)
    return x.library(f"native_{name}" if name in NATIVE and _uses_native(x) else name, *others)


def _uses_polynomials(x: Vector) -> bool:
    return x.on_cpu and x.bits == 32


def _uses_native(x: Vector) -> bool:
    return x.code.fast_math and not x.on_cpu and x.bits == 32


def maximum(left: Vector, right: Vector) -> Vector:
    return _extreme(left, right, Vector.at_least, "max")


def minimum(left: Vector, right: Vector) -> Vector:
    return _extreme(left, right, Vector.at_most, "min")


def _extreme(left: Vector, right: Vector, limit: Callable[[Vector, Vector], Vector], name: str) -> Vector:
    if left.code.fast_math and not left.on_cpu:
        return left.call(f"f{name}", right)
    if left.literal is not None:
        left, right = right, left
    # This keeps a NaN on the left, and on Arm one on the right too.
    limited = limit(left, right)
    if left.on_arm or left.code.fast_math or (right.literal is not None and not math.isnan(right.literal)):
        return limited
    # A lane of ones is a NaN. Selecting `right` would be slower: LLVM would then not use x86's maximum.
    ones = right.is_nan().select(right.like(-1, f"int{right.bits}"), 0)
    return (limited.view(ones.element) | ones).view(limited.element)


def divide(left: Vector, right: Vector) -> Vector:
    if _uses_native(left):
        return left.call("native_divide", right)
    # The reciprocal of a constant is folded, and that of a row's sum leaves the loop over the row.
    return left * (1 / right) if left.code.fast_math else left / right


def sigmoid(x: Vector) -> Vector:
    if x.code.fast_math:
        return divide(x.like(1), function("exp", -x) + 1)
    # exp(-x) would overflow while the result is still a denormal.
    negative = -abs(x)
    if _uses_polynomials(x):
        small = exponentials.exp_within(negative.at_least(exponentials.UNDERFLOW))
    else:
        small = function("exp", negative)
    return (x < 0).select(small, 1) / (small + 1)


def power(base: Vector, exponent: Vector) -> Vector:
    known = exponent.literal
    if known is None or known not in (*WHOLE_EXPONENTS, *ROOT_EXPONENTS):
        return function("pow", base, exponent)
    if known in WHOLE_EXPONENTS:
        return whole_power(1 / base if known < 0 else base, int(abs(known)))
    if not base.code.fast_math:
        # Unlike sqrt, pow takes -0 and -inf as positive.
        base = base.equals(-math.inf).select(math.inf, base + 0)
    root = base.sqrt()
    if known == 1.5:
        return base * root
    if abs(known) == 0.5:
        product = root
    elif abs(known) == 0.25:
        product = root.sqrt()
    else:
        product = root * root.sqrt()
    return 1 / product if known < 0 else product
