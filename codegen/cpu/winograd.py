"""Configs and prices for Winograd convolution, whose transformed tensors never leave a thread's scratch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import lru_cache, partial
from typing import Self

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import ceiling_divide
from sketchfuse.ir.types import DType

from .. import cost
from ..kernels.winograd import Blocks, in_one_grid, pack_points
from ..schedule import Job, Tensors, TileSchedule, within
from ..target.cpu import CpuTarget
from ..tile.microkernel import MicroKernel
from ..tile.operations import Dot, Operation, TileProgram, configured
from ..tile.transforms import LARGEST_TILE, Transforms, tile_count
from .configs import RegisterTiling
from .loops import cpu, native_lanes
from .pricing import imbalance, seconds_of, with_streaming
from .register_tiles import UNROLL, TileShape, best_of_each_width, product_cycles, spilling, tile_shapes

FEWEST_CHANNELS = 8
MOST_TILES = 64


@dataclass(frozen=True)
class _Problem:
    """The sizes on which a config's price depends, in a likely run."""

    size: int
    """The side of a transformed tile."""
    tiles: int
    groups: int
    channels: int
    columns: int

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(product: Product, outputs: int) -> _Problem:
        sizes = (tile_count(product, outputs), product.groups, product.channels, product.columns)
        return _Problem(Transforms(outputs, product.window[0]).size, *map(index.likely, sizes))


@dataclass(frozen=True)
class Winograd(TileSchedule):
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
        return job.form is Form.PRODUCT and job.leaves_tile_open and job.may_pack and _fits(_product(job))

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        # Run-time weights would be transformed at every call, which costs more than it saves.
        weights = job.sketch.part(job.sketch.roots[0].inputs[1:])
        if not all(value.is_constant for value in weights.inputs):
            return []
        return [cls(*astuple(config)) for config in _best_configs(cpu(job), _product(job))]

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
        problem = _Problem.of(_product(job), self.outputs)
        rereads = (problem.size / self.outputs) ** 2 * self._transformings(cpu(job), problem)
        return cost.overhead_seconds(job, rereads) + self.root_seconds(cpu(job), problem)

    def _blocks(self, problem: _Problem) -> tuple[int, int]:
        """Of tiles, and of columns."""
        return ceiling_divide(problem.tiles, self.tiles), ceiling_divide(problem.columns, self.columns * self.panels)

    def _transformings(self, target: CpuTarget, problem: _Problem) -> float:
        """How often each input tile is transformed: once by each thread whose run of tasks meets its block."""
        blocks, columns = self._blocks(problem)
        blocks, cores = blocks * problem.groups, target.priced_cores
        return min(1 + (cores - 1 if blocks % cores else 0) / blocks, columns)

    def root_seconds(self, target: CpuTarget, problem: _Problem) -> float:
        """The products, the weights that stream past them, and both transforms."""
        rates, width, (blocks, column_blocks) = target.rates, target.lanes(DType.F32), self._blocks(problem)
        size, tiles, channels = problem.size, problem.tiles, problem.channels
        points, columns = problem.groups * size**2, column_blocks * self.panels * self.columns
        tile = TileShape(self.rows, self.columns)
        multiplying = points * sum(
            count * product_cycles(height, problem.columns, channels, tile, width)
            for count, height in ((tiles // self.tiles, self.tiles), (1, tiles % self.tiles))
        )
        multiplying *= spilling(target, width, MicroKernel.plain(DType.F32), tile)
        inputs = ceiling_divide(channels, width) * self._transformings(target, problem)
        transforms = seconds_of(target, points * tiles * (inputs + 0.8 * columns / width) * (2.5 + size / 3))
        # What a task keeps beyond the second-level cache comes back from the third, at each pass over it.
        scratch = 4 * size**2 * min(self.tiles, tiles) * (channels + self.panels * self.columns)
        overflow = min(max(2 * scratch / target.level2_bytes - 1, 0), 1)
        spilled_bytes = overflow * 4 * points * tiles * (0.25 * channels * (column_blocks + 2) + columns)
        spilled = spilled_bytes / rates.caches[1].bandwidth
        is_shared = blocks > 1 and problem.groups == 1
        streamed = with_streaming(
            target, seconds_of(target, multiplying), 4 * points * channels * columns, blocks, is_shared
        )
        longest = min(self.tiles, tiles) * blocks / tiles * columns / problem.columns
        return (streamed + transforms + spilled) * imbalance(target, problem.groups * blocks * column_blocks, longest)

    @property
    def _sizes(self) -> Blocks:
        return Blocks(self.outputs, self.tiles, self.columns, self.panels)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        return (pack_points(builder, job.sketch.roots[0], self._sizes),)

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        config = RegisterTiling(self.rows, self.columns, UNROLL, MicroKernel.plain(DType.F32), prefetch=True)

        def configure(operation: Operation) -> Operation:
            return replace(operation, config=config) if isinstance(operation, Dot) else operation

        return (configured(in_one_grid(job.sketch, self._sizes, *tensors.packed), configure),)


def _product(job: Job) -> Product:
    return Product.of(job.sketch.roots[0])


def _fits(product: Product) -> bool:
    sliding = product.sliding
    return (
        sliding is not None
        and product.dtype == DType.F32
        and sliding.size in ((3, 3), (5, 5))
        and sliding.stride == sliding.dilation == (1, 1)
        and min(index.largest(product.channels), index.largest(product.columns)) >= FEWEST_CHANNELS
    )


@lru_cache(maxsize=4096)
def _best_configs(target: CpuTarget, product: Product) -> list[Winograd]:
    """The best blocking for each size of output tile."""
    best = []
    for outputs in range(2, LARGEST_TILE + 2 - product.window[0]):
        problem = _Problem.of(product, outputs)
        seconds = partial(Winograd.root_seconds, target=target, problem=problem)
        best.append(min(_blockings(target, problem, outputs), key=seconds))
    return best


def _blockings(target: CpuTarget, problem: _Problem, outputs: int) -> Iterator[Winograd]:
    width, tiles = target.lanes(DType.F32), problem.tiles
    even = (ceiling_divide(tiles, blocks) for blocks in (1, 2, 4, 6, 8, 16, target.most_cores, 2 * target.most_cores))
    for count in sorted({count for count in (*even, 12, 24, 36) if count <= min(tiles, MOST_TILES)}):
        shapes = [tile.with_at_most(count) for tile in tile_shapes(target, width)]
        shapes.sort(key=lambda tile: product_cycles(count, problem.columns, problem.channels, tile, width))
        for rows, columns in best_of_each_width(shapes):
            for panels in (1, 2, 3, 4):
                if ceiling_divide(problem.columns, columns) % panels == 0:
                    yield Winograd(outputs, rows, columns, panels, count)
