"""Tensors on an OpenCL device: in buffers, in local memory or in images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from sketchfuse.ir import index
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ..code import Code, Expr, widen
from ..memory import StridedArray
from ..scalar import storage
from ..vectors import lanes


@dataclass(frozen=True, eq=False)
class AlignedArray(StridedArray):
    """Moves four elements through a pointer to vectors where it can: NVIDIA splits every `vload4` into scalars."""

    quads: Any = None
    """The buffer as vectors of four. None for the types that need decoding."""

    def load_address(self, address: Index) -> Expr:
        quad = self._quad(address)
        if quad is not None and self.quads is not None:
            return self.code.bind(tirx.BufferLoad(self.quads, [quad]))
        if quad is not None and self.dtype == DType.F16:
            return self.code.bind(tirx.call_extern("float32x4", "vloada_half4", quad, self._halves()))
        return super().load_address(address)

    def store(self, at: Sequence[Index], value: Expr) -> None:
        quad = self._quad(self.address(at))
        if quad is None or (self.quads is None and self.dtype != DType.F16):
            super().store(at, value)
            return
        value = storage.saturate(self.code, value, self.dtype) if self.saturates else storage.exact(self.code, value)
        if self.quads is not None:
            self.code.append(tirx.BufferStore(self.quads, widen(value, 4), [quad]))
        else:
            call = tirx.call_extern("void", "vstorea_half4", widen(value, 4), quad, self._halves())
            self.code.append(tirx.Evaluate(call))

    def carve(self, offset: Index, *strides: Index) -> AlignedArray:
        """Another array in the same memory."""
        return replace(self, offset=offset, strides=strides)

    def _quad(self, address: Index) -> Expr | None:
        if self.code.width(address) != 4 or self.code.lane_stride(address) != 1:
            return None
        start = address - lanes(4)
        return None if any(factor % 4 for _, factor in index.terms(start)) else self.code.index(start // 4)

    def _halves(self) -> Expr:
        start = tirx.address_of(tirx.BufferLoad(self.buffer, [self.code.index(0)]))
        return tirx.call_pure_extern("int32", "(__global half*)", start)


@dataclass(frozen=True, eq=False)
class ImageReader:
    code: Code
    parameter: Expr

    def pixel(self, x: Index, y: Index) -> Expr:
        """Four floats, whether the image holds floats or halves."""
        place = tirx.call_pure_extern("int32x4", "(int4)", self.code.index(x), self.code.index(y), 0, 0)
        return self.code.bind(tirx.call_pure_extern("float32x4", "read_imagef", self.parameter, place))
