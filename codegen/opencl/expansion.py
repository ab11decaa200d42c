"""Depth first through a wide hidden tensor: two products, with perhaps a depthwise convolution or pooling between.

A work-group owns some rows of the result. It makes the hidden tensor's channels a panel at a time in local memory,
and adds each panel's share of the last product to sums that stay in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product as combinations
from math import prod
from typing import TYPE_CHECKING, NamedTuple, Self

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.compound import Chain, parts
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.reductions import Sliding

from ..kernels.panels import pack_panels
from ..kernels.stencil import Stencil
from ..schedule import Job, within
from ..target.device import DeviceProfile
from ..tir.vectors import lanes
from . import chain, teams, timing
from .chain import DepthFirst, Geometry, Patch
from .limits import DeviceSchedule, power_of_two, profile
from .multiplier import Block, Sums, Tile
from .products import Problem
from .tiled import QUAD, local_elements, multiply, paired_places, pitch_of

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.opencl.function import OpenClFunction
    from ..tir.opencl.memory import AlignedArray

CONFIGS_KEPT = 4
MOST_SUMS = 128


class Shapes(NamedTuple):
    first: Problem
    geometry: Geometry
    """Without a stencil, that of one that changes nothing, over an image of one line."""
    has_stencil: bool
    columns: int

    @staticmethod
    def of(job: Job) -> Shapes:
        first, has_stencil = chain.first_problem(job), len(job.sketch.roots) == 3
        ones, zeros, line = (1,) * 4, (0,) * 4, (1, first.rows)
        geometry = Geometry.of(job) if has_stencil else Geometry(1, Sliding(ones, ones, ones, zeros, zeros), line, line)
        return Shapes(first, geometry, has_stencil, index.largest(Product.of(job.sketch.roots[-1]).columns))


@dataclass(frozen=True)
class Expansion(DeviceSchedule):
    name = "expansion"
    patch: tuple[int, int]
    """Without a stencil, 1 and a number of rows."""
    k0: int
    row_items: int
    column_items: int
    slices: int
    """These are as in `DepthFirst`."""
    last_column_items: int
    """How many of the work-items lie along the last product's columns."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        roots = job.sketch.roots
        if not isinstance(job.compound, Chain) or not (profile(job).fast_local_memory and job.leaves_tile_open):
            return False
        if not all(
            isinstance(root.operator, Contraction) and root.inputs[1].is_constant for root in roots[:: len(roots) - 1]
        ):
            return False
        first, last = Product.of(roots[0]), Product.of(roots[-1])
        return (
            (len(roots) == 2 or (len(roots) == 3 and chain.starts_with_patches(job)))
            and (first.groups, last.groups, last.taps) == (1, 1, 1)
            and type(first.operator) is type(last.operator)
            and not (last.sliding and any(map(last.sliding.moves, range(len(last.window)))))
            and first.dtype == last.dtype == first.dtype.arithmetic
        )

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls(**vars(each)) for each in _best(profile(job), Shapes.of(job))]

    @property
    def start(self) -> DepthFirst:
        return DepthFirst(self.patch, self.k0, self.row_items, self.column_items, self.slices)

    def last_tile(self, shapes: Shapes) -> Tile:
        row_items = self.work_items() // self.last_column_items
        m0, vectors = -(-prod(self.patch) // row_items), -(-shapes.columns // (QUAD * self.last_column_items))
        return Tile(m0, QUAD * vectors, row_items, self.last_column_items, 1, QUAD)

    def check(self, job: Job) -> Verdict:
        shapes = Shapes.of(job)
        verdict = self.start.check_for(shapes.geometry) and within(
            self.name, last_column_items=(self.last_column_items, self.work_items())
        )
        if not verdict:
            return verdict
        if shapes.first.columns[0] % (QUAD * self.column_items) or self.work_items() % self.last_column_items:
            return Verdict(self.name, "panels must divide the hidden channels, and last_column_items the work-group")
        if not shapes.has_stencil and self.patch[0] != 1:
            return Verdict(self.name, "with no stencil, the patch is 1 by a number of rows")
        last = self.last_tile(shapes)
        return within(self.name, sums_per_item=(last.m0 * last.n0, MOST_SUMS))

    def work_items(self) -> int:
        return self.row_items * self.column_items * self.slices

    def layout(self, shapes: Shapes) -> tuple[int, int]:
        """The elements of local memory for making a panel, and for holding it."""
        tile = self.start.tile(shapes.geometry)
        making = self.start.local_elements(tile) if shapes.has_stencil else local_elements(tile, self.k0, 1)
        return making, self.last_tile(shapes).rows * pitch_of(tile.columns)

    def local_bytes(self, job: Job) -> int:
        shapes = Shapes.of(job)
        return sum(self.layout(shapes)) * shapes.first.element_bytes

    def root_seconds(self, device: DeviceProfile, shapes: Shapes) -> float:
        geometry, tile = shapes.geometry, self.start.tile(shapes.geometry)
        problem = shapes.first._replace(rows=geometry.images * prod(geometry.patches(self.patch)) * tile.rows)
        taps = prod(self.patch) * self.column_items * prod(geometry.sliding.size) * shapes.has_stencil
        local_bytes = sum(self.layout(shapes)) * problem.element_bytes
        return timing.expansion_seconds(device, problem, tile, self.k0, local_bytes, taps, self.last_tile(shapes))

    def estimate(self, job: Job) -> float:
        shapes = Shapes.of(job)
        roots = self.root_seconds(profile(job), shapes)
        return chain.chain_seconds(job, roots, shapes.geometry.halo(self.patch), QUAD * self.column_items)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        first, *between, last = job.sketch.roots
        stencils = [each for root in between for each in Stencil.of(root).pack(builder)]
        last_panel = pack_panels(builder, [last], self.last_tile(Shapes.of(job)).columns)
        return pack_panels(builder, [first], QUAD * self.column_items), *stencils, last_panel

    def emit(self, job: Job, new_function: Callable[[], OpenClFunction]) -> None:
        function, shapes = new_function(), Shapes.of(job)
        code, tile, last = function.code, self.last_tile(shapes), Product.of(job.sketch.roots[-1])
        columns = QUAD * self.column_items
        hidden = function.local("hidden", last.dtype, self.layout(shapes)[1]).carve(0, pitch_of(columns), 1)
        maker = (_Patches if shapes.has_stencil else _Rows)(function, self, shapes, hidden)
        block = Block(function, tile, 0, 0, 0, last)
        slice, row_item, column_item = paired_places(function, maker.item, 1, tile.row_items, tile.column_items)
        sums = Sums(block, slice, row_item, column_item, last.channels)
        weights = function.packed(-1).slice(0, 0)
        with code.loop("panel", last.channels // columns) as panel:
            maker.make(panel)
            code.barrier()
            with code.loop("quad", self.column_items, unroll=True) as quad:
                depth = panel * columns + quad * QUAD
                sums.add_products(
                    lambda row: hidden.load(sums.row(row), quad * QUAD + lanes(QUAD)),
                    lambda lane, vector: weights.load(depth + lane, sums.vector(vector) * QUAD + lanes(QUAD)),
                    QUAD,
                )
            sums.pairwise.advance(columns)

        def finish(position: Index, vector: Index, total: Expr) -> None:
            with teams.guarded(code, position, prod(self.patch)) as inside:
                maker.at_row(inside, lambda row: block.finish_part(parts(job.sketch)[-1], row, vector, total))

        sums.deliver(maker.item, None, finish)


class _Patches:
    """Makes the hidden tensor through a stencil, for a patch of one image."""

    def __init__(self, function: OpenClFunction, config: Expansion, shapes: Shapes, hidden: AlignedArray) -> None:
        self.link, pitch = function.step.sketch.roots[-1].inputs[0], hidden.strides[0]
        counts = (self.link.shape[0], *shapes.geometry.patches(config.patch))
        (image, *place), self.item = function.grid(counts, config.work_items())
        self.patch = Patch(function, config.start, image, place, self.item)
        self.hidden = hidden.carve(0, 0, 1, config.patch[1] * pitch, pitch)

    def make(self, panel: Index) -> None:
        origin = (0, panel * self.patch.tile.columns, *self.patch.corner)
        self.patch.compute(panel, {self.link: self.hidden.moved(origin)})

    def at_row(self, position: Index, then: Callable[[Index], None]) -> None:
        images, _, *space = self.link.shape
        with self.patch.pixel(position) as pixel:
            then(index.ravel((self.patch.image, *pixel), (images, *space)))


class _Rows:
    """Makes the hidden tensor straight from the first product, for a block of its rows."""

    def __init__(self, function: OpenClFunction, config: Expansion, shapes: Shapes, hidden: AlignedArray) -> None:
        self.function, self.config, self.hidden = function, config, hidden
        self.product, self.tile = Product.of(function.step.sketch.roots[0]), config.start.tile(shapes.geometry)
        (block,), self.item = function.grid([index.ceiling_divide(self.product.rows, config.patch[1])], self.tile.items)
        self.first_row = block * config.patch[1]
        self.memory = function.local("blocks", self.product.dtype, config.layout(shapes)[0])

    def make(self, panel: Index) -> None:
        function, product, code = self.function, self.product, self.function.code
        stage = parts(function.step.sketch)[0]
        block = Block(function, self.tile, 0, 0, panel)
        block.first_row = self.first_row

        def keep(position: Index, vector: Index, total: Expr) -> None:
            def store(row: Index) -> None:
                at = product.result(0, row, panel * self.tile.columns + vector * QUAD + lanes(QUAD))
                elements = function.elements.within(stage, {})
                elements.give(stage.roots[0].output, at, total)
                element = elements.placed(stage.outputs[0], placement.place(stage, at))
                self.hidden.store((inside, vector * QUAD + lanes(QUAD)), element)

            with teams.guarded(code, position, self.config.patch[1]) as inside:
                self.at_row(inside, store)

        multiply(block, self.item, self.memory, self.config.k0, 1).deliver(self.item, self.memory, keep)

    def at_row(self, position: Index, then: Callable[[Index], None]) -> None:
        with teams.guarded(self.function.code, self.first_row + position, self.product.rows) as row:
            then(row)


def configs(device: DeviceProfile, shapes: Shapes) -> Iterator[Expansion]:
    patches = shapes.geometry.usual_patches() if shapes.has_stencil else [(1, rows) for rows in (16, 32, 64, 128)]
    widest = power_of_two(shapes.columns / QUAD)
    for start, across in combinations(
        chain.configs(device, shapes.first, shapes.geometry, patches), (widest, 2 * widest)
    ):
        if shapes.first.columns[0] % (QUAD * start.column_items) == 0 and across <= start.work_items():
            config = Expansion(**vars(start), last_column_items=across)
            last = config.last_tile(shapes)
            fits = sum(config.layout(shapes)) * shapes.first.element_bytes <= device.local_memory_bytes
            if fits and last.m0 * last.n0 <= device.accumulators // 2:
                yield config


@lru_cache(maxsize=1024)
def _best(device: DeviceProfile, shapes: Shapes) -> list[Expansion]:
    return sorted(configs(device, shapes), key=lambda config: config.root_seconds(device, shapes))[:CONFIGS_KEPT]
