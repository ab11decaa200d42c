"""A `dot` as register tiles over panels of its right operand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from sketchfuse.ir import index
from sketchfuse.ir.fusion.work import operations_in
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.quantised import BYTES

from ...tile.microkernel import MicroKernel
from ...tile.operations import Axis, Dot, Map, Panels
from ...tir.cpu import words
from ...tir.lowering import Point
from ...tir.memory import StridedArray
from ...tir.scalar import packs
from ...tir.scalar.vector import Vector
from ..configs import RegisterTiling
from ..loops import LINE_BYTES, by_width, span, vectors
from .accumulators import Accumulators, Location
from .blocks import BlockProduct
from .computed_panels import computed_panel
from .staging import LeftOperand
from .task import Task

EVEN_BYTES = 0x00FF00FF
"""Of a word. With the others masked away, no pair of weights saturates an instruction."""
LIGHT_EPILOGUE = 12
"""Up to this many operations per element, the epilogue is unrolled and runs straight from the registers."""

LONGEST_UNROLLED_RUN = 24
"""In steps of the micro-kernel."""


@dataclass(frozen=True)
class RowTile:
    number: Index
    first: Index
    height: int
    real: Index
    """How many of its rows exist. The others repeat the last of those."""

    @property
    def rows(self) -> list[Index]:
        last = self.height - 1 if self.real == self.height else self.real - 1
        return [self.first + index.minimum(row, last) for row in range(self.height)]


class Multiplier:
    def __init__(self, task: Task, dot: Dot, point: Point) -> None:
        assert isinstance(dot.config, RegisterTiling)
        self.task, self.code, self.dot, self.point, self.config = task, task.code, dot, point, dot.config
        self.width = task.function.target.lanes(dot.result.dtype)
        (self.rows,) = dot.rows
        start, count = task.bounds(self.rows, point)
        extent, most = self.rows.variable.extent, self.rows.range.most
        is_simple = index.size(start) <= 1
        self.first_row = start if is_simple else self.code.in_range(start, extent + 1, "start")
        self.row_count = self.code.in_range(count, most + 1, "count")

    def multiply(self) -> None:
        with self.code.when(self.code.differ(self.row_count, 0)):
            self.left = LeftOperand(self.task, self.dot, self.point, self.config)
            self.locate = self.left.prepare(self.first_row, self.row_count, self.rows.range.most)
            self.blocks = BlockProduct(self.left, self.locate) if self.config.micro_kernel.blocks else None
            if self.blocks and self.config.micro_kernel.rounds_left:
                self.blocks.round_rows(self.first_row, self.row_count, self.rows.range.most)

            def by_panels(panel: Index, breadth: int) -> None:
                self._each_row_tile(self._tiles_of(panel, breadth))

            def by_rows(rows: RowTile) -> None:
                self._each_panel(lambda panel, breadth: self._tiles_of(panel, breadth)(rows))

            if self.config.rows_outermost:
                self._each_row_tile(by_rows)
            else:
                self._each_panel(by_panels)

    def _each_row_tile(self, body: Callable[[RowTile], None]) -> None:
        code, start, height = self.code, self.first_row, self.config.rows
        full, rest = self.row_count // height, self.row_count % height
        if index.largest(full) > 0:
            with code.loop("tile", full) as number:
                body(RowTile(number, start + number * height, height, height))
        known = _leftovers(self.point.axis(self.rows), height)
        if known is None:
            # The rows that a tile repeats are wasted, which shows in a run of few rows. So there is a lower tile too.
            for fewest, most in pairwise(sorted({0, height // 2, height})):
                with code.when(code.at_most((fewest + 1, rest), (rest, most))):
                    body(RowTile(full, start + full * height, most, code.in_range(rest, most + 1, "rest")))
        for count in known or ():
            with code.when(code.at_most((rest, count), (count, rest))):
                body(RowTile(full, start + full * height, count, count))

    def _each_panel(self, body: Callable[[Index, int], None]) -> None:
        """`body` is given a panel and how many of its columns to compute. The last may need fewer vectors."""
        code, size, columns = self.code, self.config.columns, self.point.axis(self.dot.columns)
        extent = columns.variable.extent
        rest = extent % size
        narrow = index.round_up(rest, self.width) if isinstance(rest, int) and rest else size
        assert isinstance(narrow, int)
        whole = index.ceiling_divide(extent, size) - (narrow < size)
        first, last = (0, whole + 1) if columns.is_whole else (columns.range.start // size, columns.range.stop // size)
        if whole != 0:
            with span(code, "panel", first, index.minimum(last, whole) - first, whole) as panel:
                body(panel, size)
        if narrow < size:
            with code.when(code.at_most((first, whole), (whole + 1, last))):
                body(whole, narrow)

    def _tiles_of(self, panel: Index, breadth: int) -> Callable[[RowTile], None]:
        """Makes a panel ready, and gives what takes a row tile through it."""
        right, blocks, kernel = self._panel(panel), self.blocks, self.config.micro_kernel
        if blocks and not kernel.rounds_left and self.rows.range.most > self.config.rows:
            right, kernel, blocks = blocks.decoded(right, breadth), blocks.inner, None

        def tile(rows: RowTile) -> None:
            totals = blocks.sums_of(rows.rows, right, breadth) if blocks else self._sums(kernel, rows, right, breadth)
            results = totals.spill()
            for epilogue in self.dot.epilogues:
                self._finish(epilogue, results, rows, panel, breadth)

        return tile

    def _panel(self, panel: Index) -> StridedArray:
        """As `[steps, columns]`, from the first step of the operation's depth."""
        dot, kernel = self.dot, self.config.micro_kernel
        if not isinstance(dot.right, Panels):
            return computed_panel(self.left, dot.right, panel)
        packed = self.task.function.tensor(dot.right.tensor).slice(*self.point.subscripts(dot.right.leading))
        first_step = self.left.first_channel // kernel.depth + self._header_steps()
        return packed.slice(panel - self.point.index(dot.right.first)).moved((-first_step, 0))

    def _header_steps(self) -> int:
        kernel = self.config.micro_kernel
        steps = index.product(self.left.window) * index.ceiling_divide(self.dot.channels, kernel.depth)
        return kernel.header_steps(index.largest(steps), self.config.columns)

    def _sums(self, kernel: MicroKernel, rows: RowTile, right: StridedArray, breadth: int) -> Accumulators:
        code, locate, places = self.code, self.locate, rows.rows
        shape = (*self.left.window, index.ceiling_divide(self.left.channels, kernel.depth))
        totals = Accumulators(self.task.function, kernel, rows.height, breadth, index.product(shape))
        if kernel.left_shift:
            with code.when(code.at_most((self.left.first_channel, 0))):
                starts = [right.address((-1, 4 * column)) for column in range(0, breadth, totals.width)]
                lost = [words.load_as(right, start, "int32", 4, totals.width) for start in starts]
                totals.start_from(lambda _, number: lost[number].expr)

        def left(row: int, step: Index) -> Location:
            *tap, channel = index.unravel(step, shape)
            return locate(places[row], tuple(tap), channel * kernel.depth)

        # The inner loop takes in the window's last axis too, if its taps are contiguous or it is short.
        run = index.product(shape[-2:])
        probe = index.variable("probe", run)
        # A step that may saturate is written three times: whole, and in two halves.
        longest = LONGEST_UNROLLED_RUN // (3 if kernel.saturates else 1)
        is_short = isinstance(run, int) and run <= longest and index.product(shape[:-1]) != 1
        if not is_short and index.stride(left(0, probe)[1], probe) is None:
            run = shape[-1]
        with code.loop("tap", index.product(shape[:-1] if run == shape[-1] else shape[:-2])) as outer:

            def step(position: Index) -> None:
                number = outer * run + position
                self._step(totals, lambda row: left(row, number), right, number)

            def fetch(position: Index) -> None:
                self._prefetch(right, rows.number, index.largest(index.product(shape)), outer * run + position)

            unroll = index.largest(run) if is_short else self.config.unroll
            totals.accumulate(run, unroll, step, fetch if self.config.prefetch else None)
        return totals

    def _step(self, totals: Accumulators, left: Callable[[int], Location], right: StridedArray, number: Index) -> None:
        """One step of the micro-kernel, which is taken in halves if the panel's header says that it would saturate."""
        take = partial(totals.step, left, (right, right.address((number, 0))))
        if not totals.kernel.saturates:
            take()
            return

        def in_halves() -> None:
            take(EVEN_BYTES)
            take(EVEN_BYTES << 8)

        first = self.left.first_channel // totals.kernel.depth
        is_large = right.load(-first - self._header_steps(), first + number)
        self.code.branch(Vector.of(self.code, is_large).equals(0).expr, take, in_halves)

    def _prefetch(self, panel: StridedArray, row_tile: Index, steps: int, position: Index) -> None:
        """While the row tiles work on one panel, each fetches its part of the one after it in memory."""
        config = self.config
        step_size = config.columns * config.micro_kernel.depth
        tiles: Index = max(self.rows.range.most // config.rows, 1)
        if not isinstance(self.rows.variable.extent, int):
            # A short run has fewer tiles, each with more to fetch. It is such a run that waits for its weights.
            tiles = index.maximum(self.row_count // config.rows, index.minimum(tiles, 2))
        share = index.ceiling_divide(step_size, tiles)
        largest = index.ceiling_divide(step_size, index.bounds(tiles)[0])
        share = self.code.in_range(share, largest + 1, "share")
        start = panel.offset + steps * step_size + (row_tile * steps + position) * share
        for offset in range(0, config.unroll * largest, LINE_BYTES // panel.dtype.size):
            self.task.function.prefetch(panel, start + offset)

    def _finish(self, epilogue: Map, results: StridedArray, rows: RowTile, panel: Index, breadth: int) -> None:
        code, size, columns = self.code, self.config.columns, epilogue.axes[-1].variable
        is_light = operations_in(epilogue.formula.sketch) <= LIGHT_EPILOGUE
        # Several registers of results are narrowed to bytes together.
        narrows = all(store.value.dtype in BYTES for store in epilogue.stores)
        plain = min(self.width, breadth)
        width = (narrows and packs.best_lanes(self.task.function.target, breadth)) or plain

        def finish(first: Index, count: Index) -> None:
            with code.loop("row", rows.real, unroll=is_light, below=self.config.rows) as row:
                here = self.point.at(self.rows.variable, rows.first + row)

                def store(column: Index) -> None:
                    result = results.load(row, column)
                    self.task.compute(epilogue, here.at(columns, first + column).with_result(self.dot.result, result))

                done = count // width * width if isinstance(count, int) else 0
                vectors(code, done, width, store, unroll=True)
                vectors(code, count - done, plain, lambda column: store(done + column), unroll=True)

        if self.config.overruns:
            finish(panel * size, breadth)
        else:
            by_width(code, columns.extent, size, panel - self.dot.first_column(epilogue) // size, finish)


def _leftovers(rows: Axis, height: int) -> list[int] | None:
    """What whole tiles can leave of a range, other than 0; None if only a run knows."""
    extent, start, length = rows.variable.extent, rows.range.start, rows.range.stop - rows.range.start
    if rows.is_aligned(height):
        counts = [extent % height]
    elif isinstance(length, int) and start % length == 0 and index.at_most(0, start):
        counts = [length % height, extent % length % height]
    else:
        return None
    known = [count for count in counts if isinstance(count, int)]
    return sorted(set(known) - {0}) if len(known) == len(counts) else None
