"""The register tile at the heart of every product: rows of broadcast scalars times vectors of columns."""

from collections.abc import Callable

from sketchfuse.ir.index import Dimension, Index

from ...tile.microkernel import MicroKernel
from ...tir.code import Expr
from ...tir.cpu.function import CpuFunction
from ...tir.memory import StridedArray
from ...tir.vectors import lanes
from ..loops import span

Location = tuple[StridedArray, Index]
"""An array, and an address in it."""


class Accumulators:
    """They start at zero, and take at most `steps` steps of the micro-kernel."""

    def __init__(self, function: CpuFunction, kernel: MicroKernel, rows: int, columns: int, steps: Dimension) -> None:
        self.function, self.kernel, self.rows, self.dtype = function, kernel, rows, kernel.accumulator
        self.width = min(function.target.lanes(self.dtype), columns)
        self.count = len(range(0, columns, self.width))
        self.totals = function.registers("tile", self.dtype, rows * self.count, self.width)
        for number in range(rows * self.count):
            self.totals[number] = function.elements.constant(0, self.dtype)
        self._sum = function.pairwise_sum(self.totals, steps, of_products=True)

    def step(self, left: Callable[[int], Location], right: Location) -> None:
        """Given where each row's operand is, and where the first column's is."""
        function, kernel, (panel, start) = self.function, self.kernel, right
        starts = [start + number * self.width * kernel.depth for number in range(self.count)]
        if kernel.depth == 1:
            self._add([panel.load_address(first + lanes(self.width)) for first in starts], lambda row: _load(left(row)))
            return
        words = [function.load_words(panel, first, kernel, self.width) for first in starts]

        def word(row: int) -> Expr:
            return function.load_words(*left(row), kernel, 1)

        if kernel.instruction and kernel.instruction.lanes == self.width:
            self._add(words, word, lambda *operands: function.multiply_words(kernel, *operands))
            return
        for part in range(kernel.depth):
            widened = [function.part_of_words(vector, kernel, part) for vector in words]
            self._add(widened, lambda row, part=part: function.part_of_words(word(row), kernel, part))  # type: ignore[misc]

    def accumulate(
        self,
        steps: Dimension,
        unroll: int,
        step: Callable[[Index], None],
        before: Callable[[Index], None] | None = None,
    ) -> None:
        """Call `step` for each position, `unroll` to an iteration, and `before` at the start of each iteration."""
        code = self.function.code
        if isinstance(steps, int) and steps <= 2 * unroll:
            unroll = steps
        if steps // unroll != 0:
            with code.loop("depth", steps // unroll) as outer:
                if before:
                    before(outer * unroll)
                with code.loop("step", unroll, unroll=True) as inner:
                    step(outer * unroll + inner)
                self._sum.advance(unroll)
        if steps % unroll != 0:
            with span(code, "step", steps // unroll * unroll, steps % unroll, steps) as position:
                step(position)
                self._sum.advance()

    def spill(self) -> StridedArray:
        """The results as an array, which an epilogue can walk in a loop."""
        self._sum.finish()
        results = self.function.tile("results", self.dtype, (self.rows, self.count * self.width))
        for row in range(self.rows):
            for number in range(self.count):
                results.store((row, number * self.width + lanes(self.width)), self.totals[row * self.count + number])
        return results

    def _add(
        self, vectors: list[Expr], scalar: Callable[[int], Expr], multiply_add: Callable[..., Expr] | None = None
    ) -> None:
        for row in range(self.rows):
            left = scalar(row)
            for number, right in enumerate(vectors):
                slot = row * self.count + number
                if multiply_add:
                    self.totals[slot] = multiply_add(left, right, self.totals[slot])
                else:
                    self.totals[slot] = self.function.elements.multiply_add(self.dtype, left, right, self.totals[slot])


def _load(location: Location) -> Expr:
    return location[0].load_address(location[1])
