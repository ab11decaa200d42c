"""A product whose panels hold codes in blocks, as `kernels/block_panels.py` packs them.

In floats, each word of codes is decoded to the weights that it stands for. In integers, the left operand is rounded to
codes in the same blocks, and each block's exact sums are multiplied by the two scales.
"""

from collections.abc import Callable, Sequence

from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ...tile.microkernel import WORD_BITS, WORD_BYTES, MicroKernel
from ...tir.code import Expr
from ...tir.cpu import words
from ...tir.memory import StridedArray
from ...tir.scalar import codes, halves
from ...tir.scalar.vector import Vector
from ...tir.vectors import lanes
from ..loops import LINE_BYTES, span
from .accumulators import Accumulators
from .staging import LeftOperand, Locate, is_stale

TWO_TO_THE_23 = 0x4B000000
"""The bits of that float32, in whose mantissa a code counts in ones."""

AHEAD_BYTES = 2048
"""How far ahead of its reads a single pass over a panel prefetches."""

FLOATS = MicroKernel.plain(DType.F32)


class BlockProduct:
    def __init__(self, left: LeftOperand, locate: Locate) -> None:
        kernel = left.config.micro_kernel
        assert kernel.blocks is not None and kernel.inner is not None
        self.left, self.locate, self.format, self.inner = left, locate, kernel.blocks, kernel.inner
        self.function, self.code, self.columns = left.task.function, left.code, left.config.columns
        self.width = min(self.function.target.lanes(), self.columns)
        self.per_word = WORD_BITS // self.format.bits

    def round_rows(self, start: Index, count: Index, most: int) -> None:
        """Stage the left operand as signed codes, with each block's scale and the sum of its codes."""
        left, code, size = self.left, self.code, self.format.size
        width = min(self.function.target.lanes(), size)

        def staged(dtype: DType, length: Index) -> StridedArray:
            return self.function.scratch("rounded", dtype, (most, length)).moved((start, 0))

        self.codes = staged(self.inner.operand, left.room)
        self.scales, self.sums = staged(DType.F32, left.room // size), staged(DType.I32, left.room // size)
        with (
            code.when(is_stale(left.task, left.dot, left.dot.left, left.point)),
            span(code, "row", start, count, left.dot.rows[0].variable.extent) as row,
            code.loop("block", left.steps) as block,
        ):
            places = [block * size + offset + lanes(width) for offset in range(0, size, width)]
            reals = [Vector.of(code, self._left(row, place), width) for place in places]
            rounded, scale, total = codes.rounded_block(reals, self.inner.operand.limits[1])
            for place, vector in zip(places, rounded, strict=True):
                self.codes.store((row, place), vector.expr)
            self.scales.store((row, block), scale.expr)
            # Where each column has a zero point of its own, the sum is multiplied by that later.
            zero = 1 if self.format.zero is None else self.format.zero
            self.sums.store((row, block), (total * -zero).expr)

    def decoded(self, panel: StridedArray, breadth: int) -> StridedArray:
        """The panel as floats in scratch, for several row tiles to share."""
        floats = self.function.scratch("panel", DType.F32, (self.left.room, self.columns))

        def store(step: Index, vectors: Sequence[Expr]) -> None:
            for number, vector in enumerate(vectors):
                floats.store((step, number * self.width + lanes(self.width)), vector)

        with self.code.loop("block", self.left.steps) as block:
            self._decode(panel, block, breadth, store)
        return floats

    def sums_of(self, rows: Sequence[Index], panel: StridedArray, breadth: int) -> Accumulators:
        """One register tile, straight from the codes."""
        terms = 1 if self.inner.instruction else self.format.size
        totals = Accumulators(self.function, FLOATS, len(rows), breadth, self.left.steps * terms)

        def add(step: Index, vectors: Sequence[Expr]) -> None:
            totals.add(vectors, lambda row: self._left(rows[row], step))

        with self.code.loop("block", self.left.steps) as block:
            if self.inner.instruction:
                self._add_integers(totals, rows, panel, block)
            else:
                self._decode(panel, block, breadth, add)
            totals.pairwise.advance(terms)
        return totals

    def _decode(
        self, panel: StridedArray, block: Index, breadth: int, use: Callable[[Index, Sequence[Expr]], None]
    ) -> None:
        """Calls `use` with each step of a block's depth, and its vectors of weights."""
        starts = range(0, breadth, self.width)
        scales = [self._scales(panel, block, start) for start in starts]
        offsets = [(self._zeros(panel, block, start) | TWO_TO_THE_23).view("float32") for start in starts]

        def decode(step: Index, fields: Sequence[Vector]) -> None:
            counts = ((field | TWO_TO_THE_23).view("float32") for field in fields)
            parts = zip(counts, offsets, scales, strict=True)
            use(step, [((count - offset) * scale).expr for count, offset, scale in parts])

        self._each_step(panel, block, breadth, decode)

    def _add_integers(self, totals: Accumulators, rows: Sequence[Index], panel: StridedArray, block: Index) -> None:
        code, inner, starts = self.code, self.inner, range(0, totals.columns, self.width)
        exact = Accumulators(self.function, inner, len(rows), totals.columns, self.format.size)
        zeros = [self._zeros(panel, block, start) for start in starts] if self.format.zero is None else None

        def less_zeros(row: int, number: int) -> Expr:
            total = Vector.of(code, self.sums.load(rows[row], block), self.width)
            return (total * zeros[number] if zeros else total).expr

        def add(step: Index, fields: Sequence[Vector]) -> None:
            exact.add(
                [field.unsigned().expr for field in fields],
                lambda row: words.load_words(self.codes, self.codes.address((rows[row], step)), inner, 1),
            )

        exact.start_from(less_zeros)
        self._each_step(panel, block, totals.columns, add)
        scales = [self._scales(panel, block, start) for start in starts]
        for row, place in enumerate(rows):
            own = Vector.of(code, self.scales.load(place, block), self.width)
            for number, scale in enumerate(scales):
                slot = row * totals.count + number
                scaled = Vector.of(code, exact.totals[slot]).to("float32") * scale
                totals.totals[slot] = scaled.multiply_add(own, Vector.of(code, totals.totals[slot])).expr

    def _each_step(
        self, panel: StridedArray, block: Index, breadth: int, use: Callable[[Index, Sequence[Vector]], None]
    ) -> None:
        """Calls `use` with the first depth of each step of the inner kernel, and the vectors of its codes."""
        bits, depth, count = self.format.bits, self.inner.depth, self.format.size // self.per_word
        mask = sum(((1 << bits) - 1) << slot * WORD_BITS // depth for slot in range(depth))
        with self.code.loop("word", count) as word:
            if self.left.dot.rows[0].range.most <= self.left.config.rows:
                # One pass over the weights does so much to each line that the processor's own prefetcher falls behind.
                for offset in range(0, WORD_BYTES * self.columns, LINE_BYTES):
                    address = panel.address((block, WORD_BYTES * word * self.columns + offset))
                    self.function.prefetch(panel, address + AHEAD_BYTES)
            starts = (WORD_BYTES * (word * self.columns + column) for column in range(0, breadth, self.width))
            loaded = [words.load_as(panel, panel.address((block, start)), "uint32", 4, self.width) for start in starts]
            for part in range(self.per_word // depth):
                fields = [((vector >> part * bits) & mask).view("int32") for vector in loaded]
                use(block * self.format.size + word * self.per_word + part * depth, fields)

    def _scales(self, panel: StridedArray, block: Index, column: int) -> Vector:
        dtype = self.format.scale
        address = panel.address((block, self.format.code_bytes * self.columns + column * dtype.size))
        if dtype == DType.F32:
            return words.load_as(panel, address, "float32", 4, self.width)
        return halves.decode(words.load_as(panel, address, "uint16", 2, self.width), dtype)

    def _zeros(self, panel: StridedArray, block: Index, column: int) -> Vector:
        if self.format.zero is not None:
            return Vector.of(self.code, self.function.elements.constant(self.format.zero, DType.I32), self.width)
        first = (self.format.code_bytes + self.format.scale.size) * self.columns + column
        return Vector.of(self.code, panel.load(block, first + lanes(self.width))).to("int32")

    def _left(self, row: Index, depth: Index) -> Expr:
        array, address = self.locate(row, (), depth)
        return array.load_address(address)
