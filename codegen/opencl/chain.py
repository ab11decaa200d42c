"""Depth first: a convolution whose result goes to a pooling or a depthwise convolution through local memory.

Those treat each channel alone, so a work-group needs only a few channels of a patch of the image, with its halo.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import product as combinations
from math import prod
from typing import TYPE_CHECKING, NamedTuple, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.compound import Chain, parts
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.fusion.work import count_work
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.reductions import Sliding
from sketchfuse.ir.types import static

from ..kernels.panels import pack_panels
from ..kernels.stencil import Stencil, is_stencil
from ..schedule import Job, within
from ..target.device import DeviceProfile
from ..tir.vectors import lanes
from . import teams, timing
from .limits import DeviceSchedule, power_of_two, profile, with_overhead
from .multiplier import Block, Tile
from .products import Problem
from .stencil import slide
from .tiled import MOST_FETCHED, QUAD, local_elements, multiply

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.memory import StridedArray
    from ..tir.opencl.function import OpenClFunction

CONFIGS_KEPT = 4
SPACE = (2, 3)
MOST_ROWS_PER_ITEM = 8


class Geometry(NamedTuple):
    """Of the second stage."""

    images: int
    sliding: Sliding
    source: tuple[int, ...]
    result: tuple[int, ...]

    @staticmethod
    def of(job: Job) -> Geometry:
        stencil = Stencil.of(job.sketch.roots[1])
        images, _, *result = stencil.root.output.shape
        return Geometry(index.largest(images), stencil.sliding, static(stencil.operand.shape[2:]), static(result))

    def region(self, patch: Sequence[int]) -> list[int]:
        """The extents of the first stage's result that a patch of the second's needs."""
        spans = (
            (size - 1) * self.sliding.stride[axis] + self.sliding.span[axis]
            for axis, size in zip(SPACE, patch, strict=True)
        )
        return list(map(min, spans, self.source))

    def patches(self, patch: Sequence[int]) -> list[int]:
        return [-(-extent // size) for extent, size in zip(self.result, patch, strict=True)]

    def halo(self, patch: Sequence[int]) -> float:
        """How many times the first stage's result is computed, on average."""
        return prod(self.region(patch)) * prod(self.patches(patch)) / prod(self.source)

    def usual_patches(self) -> list[tuple[int, int]]:
        """Nearly square, and nearly dividing the image."""
        heights, widths = ({-(-extent // -(-extent // most)) for most in (3, 4, 7, 8, 14)} for extent in self.result)
        return sorted(each for each in combinations(heights, widths) if each[0] <= each[1] <= 2 * each[0] + 1)


def starts_with_patches(job: Job) -> bool:
    """Whether a chain's first two stages are a convolution and a stencil over its image."""
    first, second = job.sketch.roots[:2]
    stencil = Stencil.of(second) if is_stencil(second) else None
    return (
        profile(job).fast_local_memory
        and isinstance(first.operator, ops.Convolve)
        and first.operator.groups == 1
        and first.output.rank == 4
        and first.output.shape[1] % QUAD == 0
        and all(isinstance(extent, int) for extent in first.output.shape[2:])
        and stencil is not None
        and stencil.multiplier == 1
        and set(stencil.moving) <= set(SPACE)
        and stencil.operand.dtype == first.output.dtype == first.output.dtype.arithmetic
        and job.leaves_tile_open
    )


@dataclass(frozen=True)
class DepthFirst(DeviceSchedule):
    name = "chain"
    patch: tuple[int, int]
    """Of the final result, for one work-group."""
    k0: int
    row_items: int
    column_items: int
    slices: int
    """As in `Tiled`. A work-item takes four channels, and as many rows as covering the patch needs."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return isinstance(job.compound, Chain) and len(job.sketch.roots) == 2 and starts_with_patches(job)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls(**vars(each)) for each in _best(profile(job), first_problem(job), Geometry.of(job))]

    def tile(self, geometry: Geometry) -> Tile:
        m0 = -(-prod(geometry.region(self.patch)) // self.row_items)
        return Tile(m0, QUAD, self.row_items, self.column_items, self.slices, QUAD)

    def check(self, job: Job) -> Verdict:
        return self.check_for(Geometry.of(job))

    def check_for(self, geometry: Geometry) -> Verdict:
        if len(self.patch) != len(SPACE) or self.k0 % QUAD or self.slices != power_of_two(self.slices):
            return Verdict(self.name, f"patch needs two sizes, k0 a multiple of {QUAD}, and slices a power of two")
        items = {name: (getattr(self, name), 1024) for name in ("row_items", "column_items", "slices")}
        sizes = within(self.name, height=(self.patch[0], 256), width=(self.patch[1], 256), k0=(self.k0, 64), **items)
        return sizes and within(self.name, rows_per_item=(self.tile(geometry).m0, 2 * MOST_ROWS_PER_ITEM))

    def work_items(self) -> int:
        return self.row_items * self.column_items * self.slices

    def local_elements(self, tile: Tile) -> int:
        """The region follows the slices' partial sums. The operands' blocks are done with by then."""
        return max(local_elements(tile, self.k0, 1), tile.partial_elements + tile.rows * tile.columns)

    def local_bytes(self, job: Job) -> int:
        return self.local_elements(self.tile(Geometry.of(job))) * first_problem(job).element_bytes

    def root_seconds(self, device: DeviceProfile, problem: Problem, geometry: Geometry) -> float:
        tile = self.tile(geometry)
        rows = geometry.images * prod(geometry.patches(self.patch)) * tile.rows
        reads = prod(self.patch) * self.column_items * prod(geometry.sliding.size)
        local_bytes = self.local_elements(tile) * problem.element_bytes
        return timing.tiled_seconds(device, problem._replace(rows=rows), tile, self.k0, local_bytes, 1, reads)

    def estimate(self, job: Job) -> float:
        problem, geometry = first_problem(job), Geometry.of(job)
        roots = self.root_seconds(profile(job), problem, geometry)
        return chain_seconds(job, roots, geometry.halo(self.patch), QUAD * self.column_items)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        return pack_panels(builder, job.sketch.roots[:1], QUAD * self.column_items), *Stencil.of(
            job.sketch.roots[1]
        ).pack(builder)

    def emit(self, job: Job, new_function: Callable[[], OpenClFunction]) -> None:
        function, geometry = new_function(), Geometry.of(job)
        tile, (images, channels) = self.tile(geometry), job.sketch.roots[0].output.shape[:2]
        counts = (images, *geometry.patches(self.patch), index.ceiling_divide(channels, tile.columns))
        (image, *place, panel), item = function.grid(counts, tile.items)
        Patch(function, self, image, place, item).compute(panel, {})


class Patch:
    """One work-group's part of the image."""

    def __init__(
        self, function: OpenClFunction, config: DepthFirst, image: Index, place: Sequence[Index], item: Index
    ) -> None:
        self.function, self.config, self.image, self.item = function, config, image, item
        self.geometry, self.stencil = Geometry.of(function.step.job), Stencil.of(function.step.sketch.roots[1])
        self.tile, self.region = config.tile(self.geometry), self.geometry.region(config.patch)
        self.corner = [at * size for at, size in zip(place, config.patch, strict=True)]
        self.memory = function.local("blocks", self.stencil.operand.dtype, config.local_elements(self.tile))
        # A region that would cross the border is moved inside.
        self.origin = [
            function.code.in_range(index.clamp(self.stencil.position(axis, at, 0), 0, extent - size), extent - size + 1)
            for axis, at, extent, size in zip(SPACE, self.corner, self.geometry.source, self.region, strict=True)
        ]

    def compute(self, panel: Index, held: Mapping[Value, StridedArray]) -> None:
        """Run both stages for one panel of channels. The second's results go to memory, unless they are `held`."""
        function, code, tile, stencil = self.function, self.function.code, self.tile, self.stencil
        block = _Region(function, tile, panel, self.image, self.origin, self.region)
        region = self.memory.carve(tile.partial_elements, 0, 1, self.region[1] * tile.columns, tile.columns)
        links = {stencil.operand: region.moved((0, panel * tile.columns, *self.origin)), **held}
        first, second = (function.elements.within(stage, links) for stage in parts(function.step.sketch)[:2])

        def channels_of(vector: Index) -> tuple[Index, Expr | bool]:
            start = panel * tile.columns + vector * QUAD
            return start + lanes(QUAD), code.at_most((start + QUAD, stencil.operand.shape[1]))

        def keep(row: Index, vector: Index, total: Expr) -> None:
            channel, is_real = channels_of(vector)
            with code.when(is_real), teams.guarded(code, row, prod(self.region)) as inside:
                first.finish((self.image, channel, *block.pixel(inside)), total)

        sums = multiply(block, self.item, self.memory, self.config.k0, 1)
        if tile.slices == 1:
            code.barrier()
        sums.deliver(self.item, self.memory, keep)
        code.barrier()
        counts = (prod(self.config.patch), tile.column_items)
        with teams.shared_loop(code, prod(counts), self.item, tile.items) as number:
            position, vector = function.places(number, counts)
            channel, is_real = channels_of(vector)
            with code.when(is_real), self.pixel(position) as pixel:
                point = (self.image, channel, *pixel)
                weights = function.packed(1) if stencil.has_weights else None
                second.finish(point, *slide(function, second, weights, [point], None))

    @contextmanager
    def pixel(self, position: Index) -> Iterator[list[Index]]:
        """Where a position in the patch lies in the result. The block is skipped if that is outside."""
        code, offsets = self.function.code, self.function.places(position, self.config.patch)
        pixel = [at + offset for at, offset in zip(self.corner, offsets, strict=True)]
        with code.when(code.at_most(*((at + 1, end) for at, end in zip(pixel, self.geometry.result, strict=True)))):
            yield list(map(code.in_range, pixel, self.geometry.result))


class _Region(Block):
    """A block whose rows are a rectangle of one image."""

    def __init__(
        self, function: OpenClFunction, tile: Tile, panel: Index, image: Index, origin: list[Index], extents: list[int]
    ) -> None:
        super().__init__(function, tile, 0, 0, panel)
        self.image, self.origin, self.extents = image, origin, extents

    def pixel(self, row: Index) -> list[Index]:
        return [start + at for start, at in zip(self.origin, self.function.places(row, self.extents), strict=True)]

    def row(self, row: Index) -> Index:
        count, (images, _, *space) = prod(self.extents), self.product.shape
        pixel = self.pixel(self.code.in_range(index.minimum(row, count - 1), count, "row"))
        return index.ravel((self.image, *map(self.code.in_range, pixel, space)), (images, *space))


def first_problem(job: Job) -> Problem:
    return Problem.of_products([Product.of(job.sketch.roots[0])])


def chain_seconds(job: Job, root_seconds: float, halo: float, panel_columns: int) -> float:
    """The halo repeats the work between the roots. Each panel and each tap repeats the first root's prologue."""
    problem, prologue = first_problem(job), count_work(parts(job.sketch)[0]).prologue
    refetching = prologue * halo * -(-problem.columns[0] // panel_columns) * problem.taps
    return with_overhead(job, root_seconds, halo) + refetching / job.target.rates.operations


def configs(
    device: DeviceProfile, problem: Problem, geometry: Geometry, patches: Iterable[tuple[int, int]]
) -> Iterator[DepthFirst]:
    for patch, row_items, column_items in combinations(patches, (8, 16, 32, 64), (2, 4, 8, 16)):
        for items, k0 in combinations((128, 256), (4, 8, 16, 32)):
            config = DepthFirst(patch, k0, row_items, column_items, items // (row_items * column_items))
            tile, depth = config.tile(geometry), k0 * config.slices
            if (
                items <= device.max_group_size
                and 2 <= tile.m0 <= min(MOST_ROWS_PER_ITEM, device.accumulators // QUAD)
                and 8 <= depth < 2 * problem.depth
                and (tile.rows + tile.columns) * depth <= MOST_FETCHED * items
                and config.local_elements(tile) * problem.element_bytes <= device.local_memory_bytes
            ):
                yield config


@lru_cache(maxsize=1024)
def _best(device: DeviceProfile, problem: Problem, geometry: Geometry) -> list[DepthFirst]:
    found = configs(device, problem, geometry, geometry.usual_patches())
    return sorted(found, key=lambda config: config.root_seconds(device, problem, geometry))[:CONFIGS_KEPT]
