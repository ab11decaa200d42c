"""Tensors on an OpenCL device: in buffers, in local memory or in images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import tirx

from sketchfuse.ir import index
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ..code import Code, Expr, widen
from ..memory import StridedArray
from ..scalar import storage
from ..scalar.vector import Vector
from ..vectors import lanes
from . import nvidia


@dataclass(frozen=True, eq=False)
class AlignedArray(StridedArray):
    """Moves elements through a pointer to vectors where it can: NVIDIA splits every `vload4` into scalars."""

    vectors: Mapping[int, Any] = field(default_factory=dict)
    """The buffer as vectors of so many elements. Those of halves are words, which only NVIDIA's profiles decode."""

    def load_address(self, address: Index) -> Expr:
        code, count = self.code, self.code.width(address)
        if self._goes_in_two(address):
            return nvidia.joined(code, *(self.load_address(_half(address, part)) for part in range(2)))
        number = self.vector_number(address)
        if number is not None and count in self.vectors:
            vector = code.bind(tirx.BufferLoad(self.vectors[count], [code.index(number)]))
            return nvidia.from_halves(code, vector) if self.dtype == DType.F16 else vector
        if number is not None and (count, self.dtype) == (4, DType.F16):
            return code.bind(tirx.call_extern("float32x4", "vloada_half4", code.index(number), self._halves()))
        return super().load_address(address)

    def store(self, at: Sequence[Index], value: Expr) -> None:
        code, address = self.code, self.address(at)
        count, number = code.width(address), self.vector_number(address)
        if self._goes_in_two(address):
            whole = Vector.of(code, value, 8)
            for part in range(2):
                self.carve(_half(address, part)).store((), whole.pick(range(4 * part, 4 * part + 4)).expr)
        elif number is not None and count in self.vectors:
            value = widen(storage.exact(code, value), count)
            value = nvidia.to_halves(code, value, self.saturates) if self.dtype == DType.F16 else value
            code.append(tirx.BufferStore(self.vectors[count], value, [code.index(number)]))
        elif number is not None and (count, self.dtype) == (4, DType.F16):
            value = storage.saturate(code, value, self.dtype) if self.saturates else storage.exact(code, value)
            call = tirx.call_extern("void", "vstorea_half4", widen(value, 4), code.index(number), self._halves())
            code.append(tirx.Evaluate(call))
        else:
            super().store(at, value)

    def carve(self, offset: Index, *strides: Index) -> AlignedArray:
        """Another array in the same memory."""
        return replace(self, offset=offset, strides=strides)

    def vector_number(self, address: Index) -> Index | None:
        """Which of the buffer's aligned vectors an address with lanes is, if it is one."""
        count = self.code.width(address)
        if count == 1 or self.code.lane_stride(address) != 1:
            return None
        start = address - lanes(count)
        return None if any(factor % count for _, factor in index.terms(start)) else start // count

    def _goes_in_two(self, address: Index) -> bool:
        """Whether it is eight neighbours that can move as two aligned vectors, but not as one."""
        is_for_nvidia = 2 in self.vectors  # No other profile has vectors of two.
        if not is_for_nvidia or self.code.width(address) != 8 or self.code.lane_stride(address) != 1:
            return False
        is_one = 8 in self.vectors and self.vector_number(address) is not None
        return not is_one and self.vector_number(_half(address, 0)) is not None

    def _halves(self) -> Expr:
        start = tirx.address_of(tirx.BufferLoad(self.buffer, [self.code.index(0)]))
        return tirx.call_pure_extern("int32", "(__global half*)", start)


def _half(address: Index, part: int) -> Index:
    return address - lanes(8) + 4 * part + lanes(4)


@dataclass(frozen=True, eq=False)
class ImageReader:
    code: Code
    parameter: Expr

    def pixel(self, x: Index, y: Index) -> Expr:
        """Four floats, whether the image holds floats or halves."""
        place = tirx.call_pure_extern("int32x4", "(int4)", self.code.index(x), self.code.index(y), 0, 0)
        return self.code.bind(tirx.call_pure_extern("float32x4", "read_imagef", self.parameter, place))
