"""Components between real numbers and the small integers that stand for them, and products of such integers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import require
from ...types import Array, DType, TensorType, broadcast_shapes
from .contractions import Convolve, MatMul
from .elementwise import FLOATS, Elementwise

__all__ = ["ByteConvolve", "ByteMatMul", "Dequantize", "DequantizeNibbles", "Quantize"]

BYTES = (DType.I8, DType.U8)
CODES = (DType.I4, DType.U4, *BYTES, DType.I16, DType.U16)
"""The types that real numbers are quantised to."""

LARGEST_SMALL_PAIR = 128
"""If two weights add up to no more than this in size, their products with any unsigned bytes add up within 16 bits."""


@dataclass(frozen=True)
class Quantize(Elementwise):
    """`round(x / scale) + zero`, held within the result's type. Halves go to even, and NaN to the lowest code."""

    to: DType = DType.U8
    cost = 5

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        require(x.dtype == scale.dtype == DType.F32, "the source and the scale must be f32")
        require(self.to in CODES, f"quantises to {', '.join(CODES)}, not {self.to}")
        require(zero.dtype == self.to, f"the zero point must be {self.to} like the result, not {zero.dtype}")
        return TensorType(zero.dtype, broadcast_shapes(x.shape, scale.shape, zero.shape))

    def evaluate(self, *operands: Array) -> Any:
        x, scale, zero = operands
        low, high = self.to.limits
        return np.fmin(np.fmax(np.rint(x / scale) + zero.astype(x.dtype), low), high).astype(np.int32)


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """`(x - zero) * scale`. Like an index map it is never stored: each kernel that needs it reads the codes."""

    to: DType = DType.F32
    cost = 3

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        require(x.dtype in (*CODES, DType.I32), f"takes {', '.join(CODES)} or i32, not {x.dtype}")
        require(zero.dtype == x.dtype, f"the zero point must be {x.dtype} like the source, not {zero.dtype}")
        return self._result(x, scale, zero)

    def evaluate(self, *operands: Array) -> Any:
        x, scale, zero = operands
        return (x.astype(np.int32) - zero.astype(np.int32)).astype(scale.dtype) * scale

    def _result(self, x: TensorType, scale: TensorType, *others: TensorType) -> TensorType:
        for what, dtype in (("scale", scale.dtype), ("result", self.to)):
            require(dtype in FLOATS and dtype != DType.F64, f"the {what} must be f32, f16 or bf16, not {dtype}")
        return TensorType(self.to, broadcast_shapes(*(operand.shape for operand in (x, scale, *others))))


class DequantizeNibbles(Dequantize):
    """The same for unsigned 4-bit codes that lie two to a byte: `((x >> shift & 15) - zero) * scale`."""

    cost = 5

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType, shift: TensorType) -> TensorType:  # type: ignore[override]
        require(x.dtype == zero.dtype == shift.dtype == DType.U8, "the codes, zero point and shift must be u8")
        return self._result(x, scale, zero, shift)

    def evaluate(self, *operands: Array) -> Any:
        x, scale, zero, shift = operands
        return super().evaluate(x >> (shift & 7) & 15, scale, zero)


@dataclass(frozen=True)
class ByteMatMul(MatMul):
    """u8 times i8, summed exactly in i32."""

    small_weights: bool = False
    """Says that few neighbouring weights add up to over 128 in size. It steers the kernel, not the meaning."""
    name = "byte_matmul"

    def evaluate(self, left: Array, right: Array) -> Array:
        return _wrapped(left.astype(np.float64) @ right.astype(np.float64))

    def result_dtype(self, left: TensorType, right: TensorType) -> DType:
        return _sums_of_bytes(left, right)


@dataclass(frozen=True)
class ByteConvolve(Convolve):
    """A u8 source and i8 weights, summed exactly in i32."""

    fill: int = 0
    """What the padding holds: the source's zero point."""
    small_weights: bool = False
    """As for `ByteMatMul`."""

    def evaluate(self, x: Array, weights: Array) -> Array:
        plain, wide = Convolve(self.stride, self.dilation, self.before, self.after, self.groups), weights.astype(float)
        filled = self.fill * wide.sum(tuple(range(1, x.ndim)), keepdims=True).swapaxes(0, 1)
        return _wrapped(plain.evaluate(x.astype(float) - self.fill, wide) + filled)

    def result_dtype(self, left: TensorType, right: TensorType) -> DType:
        require(0 <= self.fill <= 255, f"the fill must be from 0 to 255, not {self.fill}")
        return _sums_of_bytes(left, right)


BYTE_PRODUCTS = (ByteMatMul, ByteConvolve)


def _sums_of_bytes(left: TensorType, right: TensorType) -> DType:
    require((left.dtype, right.dtype) == (DType.U8, DType.I8), "takes u8 on the left and i8 on the right")
    return DType.I32


def _wrapped(sums: Array) -> Array:
    """NumPy multiplies integers slowly, and float64 holds any sum of products of bytes exactly."""
    return sums.astype(np.int64).astype(np.int32)
