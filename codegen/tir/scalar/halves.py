"""Converts between float32 and the bits of the 16-bit floats. Halfway cases go to the even neighbour."""

from sketchfuse.ir.types import DType

from .vector import Vector

BIAS_GAP = (127 - 15) << 23
"""What turns the exponent of an f16 into that of an f32, in the latter's place."""
LARGEST = {DType.F16: 65504.0, DType.BF16: float.fromhex("0x1.fep127")}
F16_INFINITY = 0x7C00
F16_NAN = 0x7E00
F16_SMALLEST_NORMAL = 0x0400


def decode(bits: Vector, dtype: DType) -> Vector:
    if dtype == DType.BF16:
        return (bits.to("uint32") << 16).view("float32")
    if _converts_f16(bits):
        return bits.view("float16").to("float32")
    wide = bits.to("uint32")
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + (magnitude < F16_INFINITY).select(wide.like(BIAS_GAP), 2 * BIAS_GAP)
    denormal = (magnitude.view("int32").to("float32") * 2.0**-24).unsigned()
    return ((magnitude < F16_SMALLEST_NORMAL).select(denormal, normal) | ((wide & 0x8000) << 16)).view("float32")


def encode(x: Vector, dtype: DType) -> Vector:
    if dtype == DType.BF16:
        bits = x.unsigned()
        # Rounding a NaN could carry it into infinity or zero.
        return x.is_nan().select((bits >> 16) | 0x40, _shift_rounding(bits, 16)).to("uint16")
    if _converts_f16(x):
        return x.to("float16").view("uint16")
    magnitude = abs(x)
    normal = _shift_rounding(magnitude.unsigned() - BIAS_GAP, 13).at_most(F16_INFINITY)
    # Above one half, the last place of an f32 is worth as much as that of a denormal f16.
    denormal = (magnitude + 0.5).unsigned() & 0x7FF
    unsigned = x.is_nan().select(F16_NAN, (magnitude < 2.0**-14).select(denormal, normal))
    return (unsigned | ((x.unsigned() >> 16) & 0x8000)).to("uint16")


def rounded(x: Vector, dtype: DType) -> Vector:
    """The nearest value of the 16-bit type, as a float32."""
    single = _narrow_to_odd(x) if x.element == "float64" else x.to("float32")
    return decode(encode(single, dtype), dtype)


def _converts_f16(x: Vector) -> bool:
    """Without an instruction, LLVM would call a helper for each lane."""
    return x.on_arm or x.has_feature("f16c")


def _shift_rounding(bits: Vector, count: int) -> Vector:
    return (bits + ((bits >> count) & 1) + ((1 << count - 1) - 1)) >> count


def _narrow_to_odd(x: Vector) -> Vector:
    """A float32 whose last bit says whether anything was cut off, so that rounding it again makes no new error."""
    bits, lost = x.unsigned(), (1 << 29) - 1
    sticky = ((bits & lost) + lost) | bits
    return ((sticky >> 29) << 29).view("float64").to("float32")
