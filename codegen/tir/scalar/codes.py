"""Between real numbers and the codes that stand for them."""

from collections.abc import Callable, Sequence
from functools import reduce

from sketchfuse.ir.ops.components.quantised import BYTES
from sketchfuse.ir.types import DType

from . import packs
from .vector import ROUNDER, Vector

_ROUNDER_BITS = 0x4B400000

SMALLEST_RANGE = 2.0**-111
"""The largest code over this is still finite."""


def quantise(dtype: DType, x: Vector, scale: Vector, zero: Vector, has_one_zero: bool) -> Vector:
    """`has_one_zero` says that all lanes share their zero point."""
    steps = x if scale.literal == 1 else x / scale
    low, high = (
        x.like(limit - zero.literal) if zero.literal is not None else limit - zero.to("float32")
        for limit in dtype.limits
    )
    held = (steps > low).select(steps, low).at_most(high)
    rounded = held + ROUNDER
    element = str(dtype.arithmetic.numpy)
    if dtype in BYTES and has_one_zero and packs.can_pack(x):
        result = packs.packed(steps, zero, element)
    else:
        whole = rounded.view("int32")
        result = (whole if zero.literal == 0 else whole + zero.to("int32")).to(element)
    # An OpenCL compiler may be told that it can take (x + c) - c as x.
    if zero.literal is not None and x.on_cpu:
        x.code.record(_key(result, zero), rounded)
    return result


def dequantise(x: Vector, scale: Vector, zero: Vector, shift: Vector | None = None) -> Vector:
    if shift is not None:
        x = (x.to("int32") >> (shift.to("int32") & 7)) & 15
    # Codes that this kernel has only just made need not go through an integer.
    rounded = x.code.remember(_key(x, zero), lambda: None)
    if rounded is not None:
        steps = rounded - ROUNDER
    elif zero.literal == 0:
        steps = x.to("int32").to("float32")
    else:
        steps = (x.to("int32") - zero.to("int32")).to("float32")
    # Several kernels may dequantise the same codes, so the product is rounded in all of them.
    result: Vector = steps if scale.literal == 1 else steps.rounded_product(scale)
    return result


def rounded_block(block: Sequence[Vector], limit: int) -> tuple[list[Vector], Vector, Vector]:
    """A block as whole numbers of at most `limit` in size, with their scale and their sum. NaN passes to the scale."""

    def fold(vectors: Sequence[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
        total = reduce(combine, vectors)
        while total.lanes > 1:
            total = combine(total.pick(range(total.lanes // 2)), total.pick(range(total.lanes // 2, total.lanes)))
        return total

    # The bits of floats that are not negative are in the order of the floats, with NaN last.
    largest = fold([vector.view("int32") & 0x7FFFFFFF for vector in block], Vector.at_least).view("float32")
    largest = largest.at_least(SMALLEST_RANGE)
    factor = (limit / largest).pick([0] * block[0].lanes)
    wholes = [vector.multiply_add(factor, ROUNDER).view("int32") - _ROUNDER_BITS for vector in block]
    return wholes, largest * (1 / limit), fold(wholes, Vector.__add__)


def nibble(x: Vector) -> Vector:
    """The low four bits of a byte, with their sign if it has one."""
    return x & 15 if x.is_unsigned else ((x & 15) ^ 8) - 8


def _key(codes: Vector, zero: Vector) -> object:
    """Under which `quantise` leaves its rounded floats, for `dequantise` to find."""
    return "steps", getattr(codes.expr, "name", None), zero.literal
