"""Element types and tensor types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import index
from .errors import ValidationError, require
from .index import Dimension

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[Dimension, ...]


class DType(StrEnum):
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    BOOL = "bool"
    I4 = "i4"
    U4 = "u4"
    """These two are codes for quantised numbers, with no arithmetic of their own. Each lies in a byte's low bits."""

    @staticmethod
    def of(numpy_type: DTypeLike) -> DType:
        wanted = np.dtype(numpy_type)
        for dtype in DType:
            if dtype.numpy == wanted:
                return dtype
        raise ValidationError(f"elements of type {wanted} are not supported; use one of {', '.join(DType)}")

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY_TYPES[self]

    @property
    def size(self) -> int:
        """Bytes per element."""
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self in (DType.F16, DType.BF16, DType.F32, DType.F64)

    @property
    def is_integer(self) -> bool:
        return self.numpy.kind in "iu"

    @property
    def is_signed(self) -> bool:
        return self.is_float or self.startswith("i")

    @property
    def is_number(self) -> bool:
        """Whether it has arithmetic."""
        return self.is_float or self.is_integer

    @property
    def is_nibble(self) -> bool:
        return self in (DType.I4, DType.U4)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of a type that is not a float."""
        bits = 1 if self == DType.BOOL else int(self[1:])
        return (-(1 << bits - 1), (1 << bits - 1) - 1) if self.is_signed else (0, (1 << bits) - 1)

    @property
    def arithmetic(self) -> DType:
        """The type in which sums and products are formed: 16-bit floats and 4-bit codes are only ways to store."""
        return _ARITHMETIC.get(self, self)


_NUMPY_TYPES: dict[DType, np.dtype[Any]] = {
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.BOOL: np.dtype(np.bool_),
    DType.I4: np.dtype(ml_dtypes.int4),
    DType.U4: np.dtype(ml_dtypes.uint4),
    **{
        dtype: np.dtype(f"{dtype[0]}{int(dtype[1:]) // 8}")
        for dtype in DType
        if dtype[0] in "fiu" and not dtype.is_nibble
    },
}
_ARITHMETIC = {DType.F16: DType.F32, DType.BF16: DType.F32, DType.I4: DType.I8, DType.U4: DType.U8}


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(DType.of(array.dtype), array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def elements(self) -> Dimension:
        return index.product(self.shape)

    @cached_property
    def largest_bytes(self) -> int:
        """The size when every symbol is at its bound."""
        return index.largest(self.elements) * self.dtype.size

    def with_shape(self, shape: Sequence[Dimension]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def __str__(self) -> str:
        return f"{self.dtype}{shape_text(self.shape)}"


def shape_text(shape: Sequence[Dimension]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def static(shape: Sequence[Dimension], what: str = "this shape") -> tuple[int, ...]:
    """The extents as ints, where a range of sizes cannot be taken."""
    extents = tuple(extent for extent in shape if isinstance(extent, int))
    require(
        len(extents) == len(shape),
        f"{what} must be fixed, but is {shape_text(shape)}; give its dimension a list of sizes, not a range",
    )
    return extents


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. A symbolic extent matches only itself and 1."""
    result: list[Dimension] = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        extents = {shape[axis] for shape in shapes if -axis <= len(shape)} - {1}
        if len(extents) > 1:
            raise ValidationError(f"shapes {' and '.join(map(shape_text, shapes))} do not broadcast")
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def broadcast_subscripts(subscripts: Sequence[index.Index], shape: Shape) -> tuple[index.Index, ...]:
    """Where an operand of this shape is read for the given element of a broadcast result."""
    trailing = subscripts[len(subscripts) - len(shape) :]
    return tuple(0 if extent == 1 else at for at, extent in zip(trailing, shape, strict=True))


def normalise_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank
