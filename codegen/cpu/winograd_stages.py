"""Writes the three stages of a Winograd task."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from sketchfuse.ir import index
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ..kernels.winograd import Transforms, tile_grid
from ..schedule import Job
from ..tir.vectors import lanes
from .loops import native_lanes, span, vectors
from .tile import LINE_BYTES, Tile, prefetch_ahead, real_rows, row_tiles

if TYPE_CHECKING:
    from ..tir.cpu.function import CpuFunction
    from ..tir.elements import Elements
    from ..tir.memory import StridedArray
    from .winograd import Winograd

UNROLL = 4
LINE = LINE_BYTES // DType.F32.size


class WinogradStages:
    """The three stages for one block of tiles, given by its start, its count and a bound on the count."""

    def __init__(
        self,
        function: CpuFunction,
        elements: Elements,
        job: Job,
        config: Winograd,
        weights: StridedArray,
        group: Index,
        tiles: tuple[Index, Index, int],
    ) -> None:
        self.function, self.code, self.elements, self.config = function, function.code, elements, config
        self.weights, self.group, (self.start, self.count, self.most) = weights, group, tiles
        self.root = elements.sketch.roots[0]
        self.product, self.width = Product.of(self.root), native_lanes(job)
        self.transforms = Transforms(config.outputs, self.product.window[0])
        self.inputs = self._scratch("inputs", index.largest(self.product.channels))
        self.products = self._scratch("products", config.panels * config.columns)

    def _scratch(self, name: str, length: int) -> StridedArray:
        """`[points, tiles, length]`, with points an odd number of lines apart so that they share no cache set."""
        lines = -(-self.most * length // LINE) | 1
        memory = self.function.scratch(name, DType.F32, (self.transforms.size**2, lines * LINE))
        return replace(memory, strides=(lines * LINE, length, 1))

    def _corner(self, tile: Index) -> tuple[Index, Index, Index]:
        """The image, and the first output row and column."""
        grid = tile_grid(self.product, self.config.outputs)
        places = index.unravel(self.code.in_range(self.start + tile, index.product(grid), "tile"), grid)
        image, down, across = (self.code.in_range(place, extent) for place, extent in zip(places, grid, strict=True))
        return image, down * self.config.outputs, across * self.config.outputs

    def transform_input(self) -> None:
        code, elements, size = self.code, self.elements, self.transforms.size
        source, sliding = self.root.inputs[0], self.product.sliding
        assert sliding is not None
        zero = elements.constant(0, DType.F32)
        with code.loop("tile", self.count, below=self.most) as tile:
            image, top, left = self._corner(tile)
            top, left = top - sliding.before[0], left - sliding.before[1]

            def transform(channel: Index, read: Callable[[tuple[Index, ...]], object], top: Index, left: Index) -> None:
                half = self.function.registers("half", DType.F32, size * size, code.width(channel))
                at = (image, self.group * self.product.channels + channel)
                with code.loop("column", size) as column:
                    line = [read((*at, top + row, left + column)) for row in range(size)]
                    for row, value in enumerate(self.transforms.transform_input(elements, line)):
                        half[row * size + column] = value
                with code.loop("row", size) as row_now:
                    line = [code.bind(half[row_now * size + each]) for each in range(size)]
                    for each, value in enumerate(self.transforms.transform_input(elements, line)):
                        self.inputs.store((row_now * size + each, tile, channel), value)

            def interior() -> None:
                corner = [
                    code.in_range(each, extent - size + 1)
                    for each, extent in zip((top, left), source.shape[2:], strict=True)
                ]
                vectors(
                    code,
                    self.product.channels,
                    self.width,
                    lambda channel: transform(channel, lambda at: elements.read(source, at), *corner),
                )

            def border() -> None:
                vectors(
                    code,
                    self.product.channels,
                    self.width,
                    lambda channel: transform(channel, lambda at: elements.read_padded(source, at, zero), top, left),
                )

            is_inside = code.at_most((0, top), (top + size, source.shape[2]), (0, left), (left + size, source.shape[3]))
            code.branch(is_inside, interior, border)

    def multiply(self, block: Index, rests: tuple[Index, ...]) -> None:
        code, config, channels = self.code, self.config, index.largest(self.product.channels)
        with code.loop("point", self.transforms.size**2) as point, code.loop("panel", config.panels) as panel:
            right = self.weights.slice(self.group, block, point, panel)

            def multiply_tile(number: Index, first: Index, height: int, real: Index) -> None:
                rows = real_rows(first, height, real)
                tile = Tile(self.function, DType.F32, height, config.columns, self.width, channels)
                fetch = prefetch_ahead(
                    self.function, right, number, self.most // config.rows, channels, config.columns, UNROLL
                )

                def step(depth: Index) -> None:
                    tile.add(
                        lambda row: self.inputs.load(point, rows[row], depth),
                        lambda columns: right.load(depth, columns),
                    )

                tile.accumulate(channels, UNROLL, step, fetch)
                for row, columns, total in tile.each():
                    self.products.store((point, rows[row], panel * config.columns + columns), total)

            row_tiles(self.function, 0, self.count, config.rows, rests, multiply_tile)

    def transform_output(self, block: Index) -> None:
        code, elements, product = self.code, self.elements, self.product
        size, outputs, breadth = self.transforms.size, self.config.outputs, self.config.panels * self.config.columns
        with code.loop("tile", self.count, below=self.most) as tile:
            image, top, left = self._corner(tile)

            def transform(column: Index) -> None:
                half = self.function.registers("half", DType.F32, outputs * size, code.width(column))
                with code.loop("column", size) as across:
                    line = [
                        self.products.load(row * size + across, tile, column - block * breadth) for row in range(size)
                    ]
                    for row, value in enumerate(self.transforms.transform_output(elements, line)):
                        half[row * size + across] = value
                with code.loop("row", index.minimum(outputs, product.shape[2] - top), below=outputs) as down:
                    line = [code.bind(half[down * size + each]) for each in range(size)]
                    for each, value in enumerate(self.transforms.transform_output(elements, line)):
                        with code.when(code.at_most((left + each + 1, product.shape[3]))):
                            y, x = code.in_range(top + down, product.shape[2]), left + each
                            elements.finish((image, self.group * product.columns + column, y, x), value)

            full, rest = divmod(index.largest(product.columns), self.width)
            first = block * (breadth // self.width)
            with span(code, "vector", first, index.minimum(breadth // self.width, full - first), full) as number:
                transform(number * self.width + lanes(self.width))
            if rest:
                with code.when(code.at_most((first, full), (full + 1, first + breadth // self.width))):
                    transform(full * self.width + lanes(rest))
