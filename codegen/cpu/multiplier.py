"""Writes the loops over one block of a direct product."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sketchfuse.ir import index
from sketchfuse.ir.fusion.compound import parts
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.index import Index

from ..kernels.panels import panel_counts
from ..schedule import Job
from .loops import by_width, native_lanes, span, vectors
from .staging import LeftOperand, Locate, is_paired
from .tile import Tile, prefetch_ahead, real_rows, row_tiles

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.cpu.function import CpuFunction
    from ..tir.elements import Elements
    from ..tir.memory import StridedArray
    from .direct import Direct

LIGHT_EPILOGUE = 12
"""Up to this many operations per element, the epilogue is unrolled and runs straight from the registers."""

LONGEST_UNROLLED_RUN = 24


class Multiplier:
    def __init__(
        self, function: CpuFunction, elements: Elements, job: Job, config: Direct, weights: StridedArray | None
    ) -> None:
        self.function, self.code, self.elements = function, function.code, elements
        self.config, self.weights = config, weights
        sketch = elements.sketch
        self.product = Product.of(sketch.roots[0])
        self.width = native_lanes(job, self.product.dtype)
        self.is_paired = is_paired(job)
        self.left = LeftOperand(function, elements, self.width, self.is_paired)
        self._channels_per_step = 2 if self.is_paired else 1
        self._steps_per_tap = self.left.channels // self._channels_per_step
        self.branches = parts(sketch)
        self.panel_counts = panel_counts(sketch.roots, config.columns)
        self.panels = sum(self.panel_counts)
        results = sum(index.largest(root.output.type.elements) for root in sketch.roots)
        self.is_light = job.work.other <= LIGHT_EPILOGUE * results

    def block(
        self,
        group: Index,
        image: Index,
        rows: tuple[Index, Index, int, Index],
        panels: tuple[Index, Index],
        is_stale: object = True,
    ) -> None:
        """`rows` holds the first, their count, a bound on that, and what a count can leave over after whole tiles."""
        start, count, most, rest = rows
        config = self.config
        locate = self.left.prepare(group, image, start, count, most, is_stale)
        offset = image * (self.product.rows // self.left.images)

        def each_tile(body: Callable[[Index, Index, int, Index], None]) -> None:
            row_tiles(self.function, start, count, config.rows, [rest], body)

        def tile(
            panel: Index, breadth: int, right: StridedArray, number: Index, row: Index, height: int, real: Index
        ) -> None:
            fetch = None
            if config.order != "rows" and self.weights and most > config.rows:
                steps, size = (
                    index.largest(self.product.taps * self._steps_per_tap),
                    config.columns * self._channels_per_step,
                )
                fetch = prefetch_ahead(self.function, right, number, most // config.rows, steps, size, config.unroll)
            results = self._multiply(real_rows(row, height, real), breadth, locate, right, fetch)
            self._finish(results, group, panel, breadth, offset + row, real)

        def by_panels(panel: Index, breadth: int) -> None:
            right = self._panel(group, panel)
            each_tile(lambda *place: tile(panel, breadth, right, *place))

        def by_rows(number: Index, row: Index, height: int, real: Index) -> None:
            self._each_panel(
                panels,
                lambda panel, breadth: tile(panel, breadth, self._panel(group, panel), number, row, height, real),
            )

        if config.order == "rows":
            each_tile(by_rows)
        else:
            self._each_panel(panels, by_panels)

    def _each_panel(self, panels: tuple[Index, Index], body: Callable[[Index, int], None]) -> None:
        """`body` is given a panel and how many of its columns to compute. The last may need fewer vectors."""
        code, (first, count), columns = self.code, panels, self.config.columns
        rest = Product.of(self.elements.sketch.roots[-1]).columns % columns
        narrow = -(-rest // self.width) * self.width if isinstance(rest, int) and rest else columns
        whole = self.panels - (narrow < columns)
        if whole != 0:
            with span(code, "panel", first, index.minimum(count, whole - first), whole) as panel:
                body(panel, columns)
        if narrow < columns:
            with code.when(code.at_most((first, whole), (whole + 1, first + count))):
                body(whole, narrow)

    def _panel(self, group: Index, panel: Index) -> StridedArray:
        """A panel as `[depth, columns]`. One that is not packed is computed now, into scratch."""
        if self.weights:
            return self.weights.slice(group, panel)
        code, product, columns = self.code, self.product, self.config.columns
        staged = self.function.scratch("panel", product.dtype.arithmetic, (product.depth, columns))
        right, zero = self.elements.sketch.roots[0].inputs[1], self.elements.constant(0, product.dtype)

        def stage(first: Index, count: Index) -> None:
            with code.loop("depth", product.depth) as depth:
                *tap, channel = index.unravel(depth, (*product.window, product.channels))

                def copy(column: Index) -> None:
                    at = product.right(group, tuple(tap), channel, first + column)
                    staged.store((depth, column), self.elements.read(right, at))

                if count != columns:
                    vectors(code, columns, self.width, lambda column: staged.store((depth, column), zero))
                vectors(code, count, self.width, copy)

        by_width(code, product.columns, columns, panel, stage)
        return staged

    def _multiply(
        self,
        rows: list[Index],
        breadth: int,
        locate: Locate,
        right: StridedArray,
        fetch: Callable[[Index], None] | None,
    ) -> StridedArray:
        product = self.product
        shape = (*product.window, self._steps_per_tap)
        tile = Tile(self.function, product.dtype, len(rows), breadth, self.width, index.product(shape))

        def address(row: Index, depth: Index) -> tuple[StridedArray, Index]:
            *tap, channel = index.unravel(depth, shape)
            return locate(row, tuple(tap), channel * self._channels_per_step)

        # The inner loop takes in the window's last axis too, if its taps are contiguous or it is short.
        run = index.product(shape[-2:])
        probe = index.variable("probe", run)
        is_short = index.largest(run) <= LONGEST_UNROLLED_RUN and isinstance(run, int) and product.taps > 1
        if not is_short and index.stride(address(rows[0], probe)[1], probe) is None:
            run = self._steps_per_tap
        with self.code.loop("tap", index.product(shape) // run) as outer:

            def step(position: Index) -> None:
                depth = outer * run + position

                def left(row: int) -> Expr:
                    tensor, place = address(rows[row], depth)
                    return self.function.load_pairs(tensor, place) if self.is_paired else tensor.load_address(place)

                def pairs(column: int, count: int) -> Expr:
                    return self.function.load_pairs(right, right.address((depth, 2 * column)), count)

                if self.is_paired:
                    tile.add_pairs(left, pairs)
                else:
                    tile.add(left, lambda columns: right.load(depth, columns))

            unroll = index.largest(run) if is_short else self.config.unroll
            tile.accumulate(run, unroll, step, fetch and (lambda position: fetch(outer * run + position)))
        return tile.spill()

    def _finish(
        self, results: StridedArray, group: Index, panel: Index, breadth: int, first_row: Index, rows: Index
    ) -> None:
        code = self.code
        for number, branch in enumerate(self.branches):
            product, elements = Product.of(branch.roots[0]), self.elements.within(branch, {})

            def finish(first: Index, count: Index, product: Product = product, elements: Elements = elements) -> None:
                with code.loop("row", rows, unroll=self.is_light, below=self.config.rows) as row:

                    def store(column: Index) -> None:
                        at = product.result(group, first_row + row, first + column)
                        elements.finish(at, results.load(row, column))

                    vectors(code, count, min(self.width, breadth), store, unroll=True)

            by_width(code, product.columns, self.config.columns, panel - sum(self.panel_counts[:number]), finish)
