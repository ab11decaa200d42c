"""Arrays as a kernel under construction sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from sketchfuse.ir import index
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from .code import Code, Expr, vector_type, widen
from .scalar import storage


@dataclass(frozen=True, eq=False)
class StridedArray:
    """Elements in a buffer, found by strides. Subscripts with lanes move vectors."""

    code: Code
    buffer: Any
    dtype: DType
    strides: tuple[Index, ...]
    offset: Index = 0
    saturates: bool = False
    """Whether it stores float32 in fewer bits, so that large values must be kept from becoming infinite."""

    def address(self, at: Sequence[Index]) -> Index:
        return self.offset + index.dot(at, self.strides)

    def load(self, *at: Index) -> Expr:
        return self.load_address(self.address(at))

    def load_address(self, address: Index) -> Expr:
        return self.code.bind(storage.load(self.code, self.buffer, self.code.index(address), self.dtype))

    def store(self, at: Sequence[Index], value: Expr) -> None:
        if self.saturates:
            value = storage.saturate(self.code, value, self.dtype)
        storage.store(self.code, self.buffer, self.code.index(self.address(at)), value, self.dtype)

    def slice(self, *leading: Index) -> StridedArray:
        """What lies at these leading subscripts."""
        count = len(leading)
        return replace(
            self, strides=self.strides[count:], offset=self.offset + index.dot(leading, self.strides[:count])
        )

    def flat(self) -> StridedArray:
        return replace(self, strides=(1,))

    def moved(self, origin: Sequence[Index]) -> StridedArray:
        """The same memory, with its first element now at `origin`."""
        return replace(self, offset=self.offset - index.dot(origin, self.strides))


class Registers:
    """Mutable vectors, such as accumulators. They stay in registers if every subscript is a constant in the end."""

    def __init__(self, code: Code, name: str, dtype: DType, count: int = 1, lanes: int = 1) -> None:
        self._code, self._lanes = code, lanes
        self.dtype, self.count = dtype, count
        self._buffer = code.allocate(name, vector_type(storage.register_type(dtype), lanes), count)

    def like(self, name: str, count: int) -> Registers:
        """More vectors of the same kind."""
        return type(self)(self._code, name, self.dtype, count, self._lanes)

    def lane(self, lane: int) -> Registers:
        """One lane of each vector."""
        return _Lane(self, lane)

    def __getitem__(self, number: Index) -> Expr:
        return tirx.BufferLoad(self._buffer, [self._code.index(number)])

    def __setitem__(self, number: Index, value: Expr) -> None:
        self._code.append(tirx.BufferStore(self._buffer, widen(value, self._lanes), [self._code.index(number)]))


class _Lane(Registers):
    def __init__(self, whole: Registers, lane: int) -> None:
        self._whole, self._lane = whole, lane

    def __getitem__(self, number: Index) -> Expr:
        code = self._whole._code
        return code.shuffle([code.bind(self._whole[number])], [self._lane])

    def __setitem__(self, number: Index, value: Expr) -> None:
        code, count = self._whole._code, self._whole._lanes
        picks = [count if lane == self._lane else lane for lane in range(count)]
        self._whole[number] = code.shuffle([code.bind(self._whole[number]), code.bind(value)], picks)
