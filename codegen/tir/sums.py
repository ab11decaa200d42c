"""Keeps long sums accurate. docs/numbers.md has the bound.

One float32 accumulator drifts: by the time it is a million times its terms, it takes only their top four bits.
So it is emptied after each block of terms, and the blocks' sums are added pairwise. They wait on a stack whose
level k holds the sum of 2**k blocks, and is in use while bit k of the count of blocks is set.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from sketchfuse.ir import index
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.types import DType

from .code import Code
from .memory import Registers
from .scalar import storage


@dataclass(frozen=True)
class Blocking:
    longest_plain: int
    """A sum of up to this many terms keeps to one accumulator."""
    block: int


SUMS = Blocking(256, 128)
PRODUCTS = Blocking(2048, 256)
"""Emptying a register tile costs more, and the usual layers should not pay for it."""


class PairwiseSum:
    """Watches over accumulators that each take at most `terms` terms. A short or an integer sum gets no code."""

    def __init__(self, code: Code, totals: Registers, terms: Dimension, blocking: Blocking) -> None:
        self._code, self._totals, self._block = code, totals, blocking.block
        self.is_long = totals.dtype.is_float and index.largest(terms) > blocking.longest_plain
        if self.is_long:
            self._levels = (index.largest(terms) // blocking.block).bit_length()
            self._stack = totals.like("blocks", self._levels * totals.count)
            self._terms, self._blocks = self._counter("terms"), self._counter("blocks")

    def advance(self, terms: int = 1, after_block: Callable[[], None] | None = None) -> None:
        """Call this when each accumulator has taken this many more terms."""
        if not self.is_long:
            return
        code = self._code
        self._terms[0] += code.index(terms)
        with code.when(self._terms[0] >= code.index(self._block)):
            self._terms[0] = code.index(0)
            self._push()
            if after_block:
                after_block()

    def finish(self) -> None:
        """Leave the whole sums in the accumulators."""
        self.add_blocks_to(self._totals)

    def add_blocks_to(self, totals: Registers) -> None:
        if self.is_long:
            with self._levels_in_use() as level:
                self._add_level(level, totals)

    def _push(self) -> None:
        """Add one to the count of blocks. Each carry of that addition joins two sums of equal length."""
        code, totals = self._code, self._totals
        carries = self._counter("carries")
        with self._levels_in_use() as level, code.when(carries[0] >= code.index(level)):
            self._add_level(level, totals)
            carries[0] += code.index(1)
        top = code.name(carries[0], self._levels)
        with self._numbers() as number:
            self._stack[top * totals.count + number] = totals[number]
            totals[number] = storage.constant(0, totals.dtype)
        self._blocks[0] += code.index(1)

    def _add_level(self, level: Index, totals: Registers) -> None:
        with self._numbers() as number:
            totals[number] += self._stack[level * totals.count + number]

    @contextmanager
    def _levels_in_use(self) -> Iterator[Index]:
        code = self._code
        with code.loop("level", self._levels) as level:
            bit = (self._blocks[0] >> code.index(level)) & code.index(1)
            with code.when(bit > code.index(0)):
                yield level

    def _numbers(self) -> AbstractContextManager[Index]:
        return self._code.loop("total", self._totals.count, unroll=True)

    def _counter(self, name: str) -> Registers:
        counter = Registers(self._code, name, DType.I64 if self._code.index_type == "int64" else DType.I32)
        counter[0] = self._code.index(0)
        return counter
