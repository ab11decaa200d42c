"""Writes the weights file, one weight at a time. runtime/c/weights.c reads it; docs/packages.md defines it."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from sketchfuse.ir.errors import CompilerBug
from sketchfuse.ir.types import Array
from sketchfuse.runtime.manifest import FORMAT

from ..program import ALIGNMENT, Weight

_BLOCK_BYTES = 1024
_HUGE_PAGE_BYTES = 2 << 20


class Span(NamedTuple):
    offset: int
    bytes: int


@dataclass(frozen=True)
class WeightsFile:
    size: int
    checksum: int
    spans: tuple[Span, ...]
    """Where each distinct weight lies."""
    numbers: tuple[tuple[int, ...], ...]
    """For each variant, which of those each of its weights is."""


def write_weights(variants: Sequence[Sequence[Weight]], path: Path) -> WeightsFile:
    """`variants` holds the weights of each."""
    spans: list[Span] = []
    by_content: dict[bytes, int] = {}
    with path.open("wb") as file:
        stream = _Stream(file)
        stream.write(np.zeros(_BLOCK_BYTES, np.uint8))

        def store(weight: Weight) -> int:
            array = weight.compute()
            if array.nbytes != weight.type.largest_bytes:
                raise CompilerBug(f"a weight of type {weight.type} came out as {array.dtype}{list(array.shape)}")
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            number = by_content.setdefault(hashlib.sha256(content.data).digest(), len(spans))
            if number == len(spans):
                spans.append(Span(stream.size, array.nbytes))
                stream.write(content)
                stream.pad(ALIGNMENT)
            return number

        numbers = tuple(tuple(map(store, weights)) for weights in variants)
        stream.pad(_BLOCK_BYTES)
        stream.flush()
        file.seek(0)
        file.write(struct.pack("<8s3Q", b"SFWEIGHT", FORMAT, stream.size, stream.checksum))
    return WeightsFile(stream.size, stream.checksum, tuple(spans), numbers)


class _Stream:
    """Sums what it writes, and writes whole huge pages: only then does Linux cache, and later map, them as such."""

    def __init__(self, file: BinaryIO) -> None:
        self.size = self.checksum = 0
        self._file = file
        self._page = np.empty(_HUGE_PAGE_BYTES, np.uint8)
        self._used = 0

    def write(self, content: Array) -> None:
        while len(content):
            count = min(len(content), _HUGE_PAGE_BYTES - self._used)
            self._page[self._used : self._used + count], content = content[:count], content[count:]
            self._used += count
            self.size += count
            if self._used == _HUGE_PAGE_BYTES:
                self.flush()

    def pad(self, multiple: int) -> None:
        self.write(np.zeros(-self.size % multiple, np.uint8))

    def flush(self) -> None:
        content = self._page[: self._used]
        self.checksum = (self.checksum + _checksum(content, (self.size - self._used) // _BLOCK_BYTES)) % 2**64
        self._file.write(content.data)
        self._used = 0


def _mix(values: Array) -> Array:
    values = (values + 1) * 0x9E3779B97F4A7C15
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return np.asarray(values ^ values >> 31)


def _checksum(content: Array, first_block: int) -> int:
    """One multiplication for every eight bytes, in blocks that threads can share: loading runs at memory speed."""
    keys = _mix(np.arange(_BLOCK_BYTES // 8, dtype=np.uint64))
    halves = (content.view(np.uint64).reshape(-1, len(keys)) + keys).view(np.uint32)
    sums = np.einsum("bw,bw->b", halves[:, 0::2], halves[:, 1::2], dtype=np.uint64)
    blocks = np.arange(first_block, first_block + len(sums), dtype=np.uint64)
    # Block 0 is the header.
    return int(_mix(sums + _mix(blocks))[blocks > 0].sum())
