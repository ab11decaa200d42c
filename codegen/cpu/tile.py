"""The register tile at the heart of every product: rows of broadcast scalars times vectors of columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from sketchfuse.ir import index
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.types import DType

from ..target.cpu import CpuTarget
from ..tir.vectors import lanes
from .loops import span

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.cpu.function import CpuFunction
    from ..tir.memory import StridedArray

LINE_BYTES = 64

MOST_ROWS = 12
"""Each row may need a register for its address."""


def tile_shapes(target: CpuTarget, width: int) -> list[tuple[int, int]]:
    """The (rows, columns) that fit the registers, beside the columns' vectors and one broadcast value."""
    shapes = []
    for count in (2, 3, 4, 1):
        # NEON has no broadcasting load worth the name: LLVM keeps each row's value in a register of its own.
        per_row = count + (target.architecture == "aarch64")
        most = min((target.registers - count - 1) // per_row, MOST_ROWS)
        shapes += [(rows, count * width) for rows in range(most, max(most - 3, 0), -1)]
    return shapes


class Tile:
    """Accumulators, which start at zero and take at most `depth` steps."""

    def __init__(
        self, function: CpuFunction, dtype: DType, rows: int, columns: int, width: int, depth: Dimension
    ) -> None:
        self.function, self.dtype, self.rows = function, dtype, rows
        self.width = min(width, columns)
        self.count = -(-columns // self.width)
        self.totals = function.registers("tile", dtype, rows * self.count, self.width)
        for number in range(rows * self.count):
            self.totals[number] = function.elements.constant(0, dtype)
        self._sum = function.pairwise_sum(self.totals, depth, of_products=True)

    def add(self, left: Callable[[int], Expr], right: Callable[[Index], Expr]) -> None:
        """One step of the depth, given each row's scalar and the vector at some columns."""
        vectors = [right(self._columns(number)) for number in range(self.count)]
        for row in range(self.rows):
            scalar = left(row)
            for number, vector in enumerate(vectors):
                slot = row * self.count + number
                self.totals[slot] = self.function.elements.multiply_add(self.dtype, scalar, vector, self.totals[slot])

    def add_pairs(self, left: Callable[[int], Expr], right: Callable[[int, int], Expr]) -> None:
        """Two steps in bfloat16, given each row's pair, and the pairs of some columns from a first one."""
        function = self.function
        if not function.target.multiplies_bf16 or self.width != 16:
            for half in (0, 1):
                self._add_half(left, right, half)
            return
        vectors = [right(number * self.width, self.width) for number in range(self.count)]
        for row in range(self.rows):
            pair = left(row)
            for number, vector in enumerate(vectors):
                slot = row * self.count + number
                self.totals[slot] = function.dot_pairs(pair, vector, self.totals[slot])

    def _add_half(self, left: Callable[[int], Expr], right: Callable[[int, int], Expr], half: int) -> None:
        def vector(columns: Index) -> Expr:
            return self.function.half_of_pairs(right(index.bounds(columns)[0], self.width), half)

        self.add(lambda row: self.function.half_of_pairs(left(row), half), vector)

    def accumulate(
        self,
        depth: Dimension,
        unroll: int,
        step: Callable[[Index], None],
        before: Callable[[Index], None] | None = None,
    ) -> None:
        """Call `step` along the depth, `unroll` steps to an iteration, and `before` at the start of each."""
        code = self.function.code
        if isinstance(depth, int) and depth <= 2 * unroll:
            unroll = depth
        if depth // unroll != 0:
            with code.loop("depth", depth // unroll) as outer:
                if before:
                    before(outer * unroll)
                with code.loop("step", unroll, unroll=True) as inner:
                    step(outer * unroll + inner)
                self._sum.advance(unroll)
        if depth % unroll != 0:
            with span(code, "step", depth // unroll * unroll, depth % unroll, depth) as position:
                step(position)
                self._sum.advance()

    def each(self) -> Iterator[tuple[int, Index, Expr]]:
        """The row, the columns and the value of each accumulator, once all steps are taken."""
        self._sum.finish()
        for row in range(self.rows):
            for number in range(self.count):
                yield row, self._columns(number), self.totals[row * self.count + number]

    def spill(self) -> StridedArray:
        """The results as an array, which an epilogue can walk in a loop."""
        results = self.function.tile("results", self.dtype.arithmetic, (self.rows, self.count * self.width))
        for row, columns, total in self.each():
            results.store((row, columns), total)
        return results

    def _columns(self, number: int) -> Index:
        return number * self.width + lanes(self.width)


def row_tiles(
    function: CpuFunction,
    start: Index,
    count: Index,
    height: int,
    rests: Sequence[Index],
    body: Callable[[Index, Index, int, Index], None],
) -> None:
    """Cover `count` rows from `start` with tiles. `rests` holds all that whole tiles can leave over.

    `body` is given the tile's number, its first row, its height, and how many of its rows are real.
    """
    code = function.code
    full = count // height
    if index.largest(full) > 0:
        with code.loop("tile", full) as number:
            body(number, start + number * height, height, height)
    rest = count % height
    if not all(isinstance(each, int) for each in rests):
        with code.when(code.differ(rest, 0)):
            body(full, start + full * height, height, rest)
        return
    for known in sorted(map(index.largest, set(rests) - {0})):
        with code.when(code.at_most((rest, known), (known, rest))):
            body(full, start + full * height, known, known)


def prefetch_ahead(
    function: CpuFunction, panel: StridedArray, tile: Index, tiles: int, steps: int, step_size: int, unroll: int
) -> Callable[[Index], None]:
    """While the row tiles work on one panel of weights, each fetches its part of the one after it in memory."""
    pace, line = -(-step_size // max(tiles, 1)), LINE_BYTES // panel.dtype.size

    def fetch(position: Index) -> None:
        start = panel.offset + steps * step_size + (tile * steps + position) * pace
        for offset in range(0, unroll * pace, line):
            function.prefetch(panel, start + offset)

    return fetch


def real_rows(first: Index, height: int, real: Index) -> list[Index]:
    """A tile's rows. Those past the last real one repeat it."""
    return [first + (each if real == height else index.minimum(each, real - 1)) for each in range(height)]
