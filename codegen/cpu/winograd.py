"""Winograd convolution as one kernel: a task transforms some tiles, multiplies them and transforms them back.

The transformed tensors never leave the thread's scratch. A NaN or an infinity in the input reaches its whole
tile of outputs, not only those whose window holds it; `--disable winograd` avoids that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.types import DType

from .. import cost
from ..kernels.panels import as_matrices, pad_axis
from ..kernels.winograd import LARGEST_TILE, Transforms, tile_grid
from ..schedule import Job, Schedule, within
from ..target.cpu import ASSUMED_CORES, ASSUMED_HERTZ, CpuTarget
from .loops import cpu, native_lanes
from .pricing import imbalance, product_seconds, with_streaming
from .tile import tile_shapes
from .winograd_stages import WinogradStages

if TYPE_CHECKING:
    from ..tir.cpu.function import CpuFunction

FEWEST_CHANNELS = 8
MOST_TILES = 64


@dataclass(frozen=True)
class Winograd(Schedule):
    name = "winograd"
    outputs: int
    """The side of an output tile."""
    rows: int
    columns: int
    """The register tile, whose rows are output tiles."""
    panels: int
    """How many panels of columns a task takes."""
    tiles: int
    """How many output tiles a task takes."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is placement.Form.PRODUCT and job.leaves_tile_open and job.may_pack and fits(_product(job))

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        # Run-time weights would be transformed at every call, which costs more than it saves.
        weights = job.sketch.part(job.sketch.roots[0].inputs[1:])
        if not all(value.is_constant for value in weights.inputs):
            return []
        return [cls(*config) for config in _best_configs(cpu(job), _product(job))]

    def supports(self, job: Job) -> Verdict:
        if self.columns % native_lanes(job) or self.outputs < 2:
            return Verdict(self.name, f"columns must be a multiple of {native_lanes(job)}, and outputs at least 2")
        return within(
            self.name,
            outputs=(self.outputs, LARGEST_TILE + 1 - _product(job).window[0]),
            rows=(self.rows, 32),
            columns=(self.columns, 256),
            panels=(self.panels, 64),
            tiles=(self.tiles, 4096),
        )

    def estimate(self, job: Job) -> float:
        product = _product(job)
        overlap = (Transforms(self.outputs, product.window[0]).size / self.outputs) ** 2
        return cost.overhead_seconds(job, overlap * self._transformings(product)) + self.root_seconds(cpu(job), product)

    def tile_blocks(self, product: Product) -> Dimension:
        return index.ceiling_divide(tile_count(product, self.outputs), self.tiles)

    def column_blocks(self, product: Product) -> int:
        return index.largest(index.ceiling_divide(product.columns, self.columns * self.panels))

    def _transformings(self, product: Product) -> float:
        """How often each input tile is transformed: a thread keeps one block, and only its own."""
        blocks, columns = index.largest(product.groups * self.tile_blocks(product)), self.column_blocks(product)
        return 1 + (blocks % ASSUMED_CORES != 0 and columns > 1) / blocks

    def root_seconds(self, target: CpuTarget, product: Product) -> float:
        rates, width = target.rates, target.vector_bytes // 4
        size = Transforms(self.outputs, product.window[0]).size
        tiles, groups, channels = map(
            index.largest, (tile_count(product, self.outputs), product.groups, product.channels)
        )
        blocks, column_blocks = index.largest(self.tile_blocks(product)), self.column_blocks(product)
        points, columns = groups * size**2, column_blocks * self.panels * self.columns
        products = points * sum(
            count * product_seconds(height, columns, channels, (self.rows, self.columns), width)
            for count, height in ((tiles // self.tiles, self.tiles), (1, tiles % self.tiles))
        )
        vectors_moved = points * tiles * (-(-channels // width) * self._transformings(product) + 0.8 * columns / width)
        transforms = vectors_moved * (2.5 + size / 3) / (ASSUMED_CORES * ASSUMED_HERTZ)
        # What a task keeps beyond the second-level cache comes back from the third, at each pass over it.
        scratch = 4 * size**2 * min(self.tiles, tiles) * (channels + self.panels * self.columns)
        overflow = min(max(2 * scratch / target.level2_bytes - 1, 0), 1)
        spilled = overflow * 4 * points * tiles * (0.25 * channels * (column_blocks + 2) + columns) / rates.caches[1][1]
        is_shared = blocks > 1 and groups == 1
        streamed = with_streaming(target, products, 4 * points * channels * columns, blocks, is_shared)
        return (streamed + transforms + spilled) * imbalance(groups * blocks * column_blocks)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        """`[groups, column blocks, points, panels, channels, columns]`."""
        product = _product(job)
        transforms, blocks = Transforms(self.outputs, product.window[0]), self.column_blocks(product)
        padded = pad_axis(builder, as_matrices(builder, job.sketch.roots[0]), 1, 0, blocks * self.panels * self.columns)
        split = ops.Reshape((product.groups, blocks, self.panels, self.columns, product.taps, product.channels))
        ordered = builder.add(ops.Transpose((0, 1, 4, 2, 5, 3)), builder.add(split, padded))
        flat = builder.add(ops.Reshape((product.groups, blocks, product.taps, -1)), ordered)
        shape = (product.groups, blocks, transforms.size**2, self.panels, product.channels, self.columns)
        return (builder.add(ops.Reshape(shape), transforms.transform_weights(builder, flat)),)

    def emit(self, job: Job, new_function: Callable[[], CpuFunction]) -> None:
        function, product = new_function(), _product(job)
        tiles, blocks = tile_count(product, self.outputs), self.column_blocks(product)
        tile_blocks, most = self.tile_blocks(product), min(self.tiles, index.largest(tiles))
        group, tile_block, block = function.task(product.groups, tile_blocks, blocks)
        start = tile_block * self.tiles
        taken = function.code.in_range(index.minimum(most, tiles - start), most + 1, "count")
        stages = WinogradStages(function, function.elements, job, self, function.packed(), group, (start, taken, most))
        with function.code.when(function.starts_run(blocks)):
            stages.transform_input()
        stages.multiply(block, (most % self.rows, tiles % self.tiles % self.rows))
        stages.transform_output(block)


def _product(job: Job) -> Product:
    return Product.of(job.sketch.roots[0])


def fits(product: Product) -> bool:
    sliding = product.sliding
    return (
        sliding is not None
        and product.dtype == DType.F32
        and sliding.size in ((3, 3), (5, 5))
        and sliding.stride == sliding.dilation == (1, 1)
        and min(index.largest(product.channels), index.largest(product.columns)) >= FEWEST_CHANNELS
    )


def tile_count(product: Product, outputs: int) -> Dimension:
    return index.product(tile_grid(product, outputs))


@lru_cache(maxsize=4096)
def _best_configs(target: CpuTarget, product: Product) -> list[tuple[Any, ...]]:
    """The best blocking for each size of output tile."""
    sizes = range(2, LARGEST_TILE + 2 - product.window[0])
    best = (
        min(_blockings(target, product, each), key=lambda config: config.root_seconds(target, product))
        for each in sizes
    )
    return list(map(astuple, best))


def _blockings(target: CpuTarget, product: Product, outputs: int) -> Iterator[Winograd]:
    width, tiles = target.vector_bytes // 4, index.largest(tile_count(product, outputs))
    channels, all_columns = index.largest(product.channels), index.largest(product.columns)

    def seconds(count: int, tile: tuple[int, int]) -> float:
        return product_seconds(count, -(-all_columns // tile[1]) * tile[1], channels, tile, width)

    even = (-(-tiles // blocks) for blocks in (1, 2, 4, 6, 8))
    for count in sorted({count for count in (*even, 12, 24, 36) if count <= min(tiles, MOST_TILES)}):
        shapes = ((min(rows, count), columns) for rows, columns in tile_shapes(target, width))
        rows, columns = min(shapes, key=partial(seconds, count))
        for panels in (1, 2, 3, 4):
            if -(-all_columns // columns) % panels == 0:
                yield Winograd(outputs, rows, columns, panels, count)
