"""The register tile at the heart of every product: rows of broadcast scalars times vectors of columns."""

from collections.abc import Callable, Sequence
from functools import partial

from sketchfuse.ir.index import Dimension, Index, ceiling_divide

from ...tile.microkernel import MicroKernel
from ...tir.code import Expr, convert, lanes_of
from ...tir.cpu import words
from ...tir.cpu.function import CpuFunction
from ...tir.memory import StridedArray
from ...tir.scalar.storage import register_type
from ...tir.scalar.vector import Vector
from ...tir.vectors import lanes
from ..loops import span

Location = tuple[StridedArray, Index]
"""An array, and an address in it."""


class Accumulators:
    """They start at zero, and take at most `steps` steps of the micro-kernel."""

    def __init__(self, function: CpuFunction, kernel: MicroKernel, rows: int, columns: int, steps: Dimension) -> None:
        self.function, self.code, self.kernel, self.dtype = function, function.code, kernel, kernel.accumulator
        self.rows, self.columns = rows, columns
        native = function.target.lanes(self.dtype)
        self.width = min(native, columns) if kernel.rows == 1 else native // kernel.rows
        """The columns in one vector."""
        self.count, self.height = ceiling_divide(columns, self.width), ceiling_divide(rows, kernel.rows)
        """The vectors across the tile, and down it."""
        self.totals = function.registers("tile", self.dtype, self.height * self.count, self.width * kernel.rows)
        zero = function.elements.constant(0, self.dtype)
        self.start_from(lambda row, number: zero)
        self.pairwise = function.pairwise_sum(self.totals, steps, of_products=True)

    def start_from(self, initial: Callable[[int, int], Expr]) -> None:
        """`initial` is given a row, and the number of a vector in it."""
        for row in range(self.height):
            for number in range(self.count):
                self.totals[row * self.count + number] = initial(row, number)

    def step(self, left: Callable[[int], Location], right: Location, mask: int | None = None) -> None:
        """Given where each row's operand is, and where the first column's is. A mask picks parts of its words."""
        code, kernel, (panel, start) = self.code, self.kernel, right
        starts = {column: start + column * kernel.depth for column in range(0, self.columns, self.width)}
        if kernel.depth == 1:
            vectors = [self._widened(panel.load_address(first + lanes(self.width))) for first in starts.values()]
            self.add(vectors, lambda row: self._widened(_load(left(row))))
            return
        vectors = [
            words.load_words(panel, first, kernel, min(self.width, self.columns - column))
            for column, first in starts.items()
        ]
        if mask is not None:
            vectors = [(Vector.of(code, vector).opaque() & mask).expr for vector in vectors]

        def word(row: int) -> Expr:
            rows = (min(row * kernel.rows + part, self.rows - 1) for part in range(kernel.rows))
            parts = [words.load_words(*left(number), kernel, 1) for number in rows]
            return code.bind(code.shuffle(parts, range(sum(map(lanes_of, parts)))))

        if kernel.instruction:
            self.add(vectors, word)
            return

        def scalar(part: int, row: int) -> Expr:
            return words.part_of_words(code, word(row), kernel, part)

        for part in range(kernel.depth):
            self.add([words.part_of_words(code, vector, kernel, part) for vector in vectors], partial(scalar, part))

    def add(self, vectors: Sequence[Expr], scalar: Callable[[int], Expr]) -> None:
        """The products of each row's scalar with each vector, by the kernel's instruction if it has one."""
        function = self.function
        for row in range(self.height):
            left = scalar(row)
            for number, right in enumerate(vectors):
                slot = row * self.count + number
                if self.kernel.instruction:
                    self.totals[slot] = function.multiply_words(self.kernel, left, right, self.totals[slot])
                else:
                    self.totals[slot] = function.elements.multiply_add(self.dtype, left, right, self.totals[slot])

    def accumulate(
        self,
        steps: Dimension,
        unroll: int,
        step: Callable[[Index], None],
        before: Callable[[Index], None] | None = None,
    ) -> None:
        """Call `step` for each position, `unroll` to an iteration, and `before` at the start of each iteration."""
        code = self.code
        if isinstance(steps, int) and steps <= 2 * unroll:
            unroll = steps
        if steps // unroll != 0:
            with code.loop("depth", steps // unroll) as outer:
                if before:
                    before(outer * unroll)
                with code.loop("step", unroll, unroll=True) as inner:
                    step(outer * unroll + inner)
                self.pairwise.advance(unroll)
        if steps % unroll != 0:
            with span(code, "step", steps // unroll * unroll, steps % unroll, steps) as position:
                step(position)
                self.pairwise.advance()

    def spill(self) -> StridedArray:
        """The results as an array, which an epilogue can walk in a loop."""
        self.pairwise.finish()
        code, together = self.code, self.kernel.rows
        results = self.function.tile("results", self.dtype, (self.rows, self.count * self.width))
        for row in range(self.rows):
            own = range(row % together * self.width, (row % together + 1) * self.width)
            # Several vectors together hold a whole one of each of their rows.
            for first in range(0, self.count, together):
                numbers = range(first, min(first + together, self.count))
                vectors = [code.bind(self.totals[row // together * self.count + number]) for number in numbers]
                picks = [vector * together * self.width + lane for vector in range(len(vectors)) for lane in own]
                results.store((row, first * self.width + lanes(len(picks))), code.shuffle(vectors, picks))
        return results

    def _widened(self, operand: Expr) -> Expr:
        return convert(operand, register_type(self.dtype))


def _load(location: Location) -> Expr:
    return location[0].load_address(location[1])
