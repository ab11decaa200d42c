"""Configs and prices for direct convolution and matmul, alone or as siblings."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Self

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.thin import is_thin
from sketchfuse.ir.fusion.tiling import blocks
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension, ceiling_divide
from sketchfuse.ir.ops.components.generators import Generator
from sketchfuse.ir.ops.components.index_maps import IndexMap

from .. import cost
from ..kernels.panels import is_packed, pack_weights, panel_counts
from ..kernels.product import Blocking, Cut, only_dot, product_grid, shares
from ..schedule import Job, Tensors, TileSchedule, within
from ..target.cpu import CpuTarget
from ..tile.microkernel import MicroKernel
from ..tile.operations import Grid, TileProgram
from .configs import RegisterTiling, Staging
from .loops import cpu, native_lanes, shares_of
from .microkernels import micro_kernel
from .operands import left_staging, with_operands
from .pricing import imbalance, seconds_of, task_count, with_streaming
from .register_tiles import (
    THIN_COPY_CYCLES,
    UNROLL,
    TileShape,
    best_of_each_width,
    check_register_tile,
    fitting_tiles,
    product_cycles,
    spilling,
)

ROUNDING_BYTES = 8
"""Rounding an activation to 8 bits takes as long as copying this much."""
DECODING_CYCLES = 2
"""For a vector of weights in blocks."""
MOST_ROWS_WITH_TAPS = 8
"""Of the register tiles that are offered for a convolution whose window is more than one pixel."""


@dataclass(frozen=True)
class _Problem:
    """The sizes on which a config's price depends, in a likely run."""

    groups: int
    rows: int
    weights: int
    left: int
    """Bytes: all of the right operands, and what one group reads of the left one."""
    column: int
    """The bytes of one packed column."""

    @staticmethod
    @lru_cache(maxsize=64)
    def of(job: Job) -> "_Problem":
        roots = job.sketch.roots
        product, kernel = Product.of(roots[0]), micro_kernel(job, roots[0])
        strides = product.sliding.stride if product.sliding else ()
        pixels_per_row = min(index.likely(index.product(strides)), product.taps)
        weights = int(sum(index.likely(root.inputs[1].type.elements) for root in roots) * kernel.weight_bytes)
        left = index.likely(product.rows * product.channels) * pixels_per_row * kernel.operand.size
        column = math.ceil(index.likely(product.depth) * kernel.weight_bytes)
        return _Problem(index.likely(product.groups), index.likely(product.rows), weights, left, column)


@dataclass(frozen=True)
class Direct(TileSchedule):
    name = "direct"
    rows: int
    columns: int
    unroll: int
    """These three are the register tile, ACL's m0, n0 and k0."""
    row_blocks: int
    column_blocks: int
    """A task is one block of rows by one of columns."""
    order: str
    """`rows`: threads share the rows, and each row tile meets all its weights, which stay in the cache.
    `panels`: threads share the rows, and each panel of weights meets all its rows while the next is fetched.
    `columns`: the same, but threads share the columns, so that each reads only part of the weights."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.is_one_product

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        products = tuple(map(Product.of, job.sketch.roots))
        width = native_lanes(job, products[0].dtype)
        usual = _best_tiles(cpu(job), products, width, micro_kernel(job, job.sketch.roots[0]))
        tiles = [job.descriptor] if job.descriptor else [(*tile, UNROLL) for tile in usual]
        return [config for tile in tiles for config in cls(*tile, 1, 1, "rows")._blockings(job)]

    def _blockings(self, job: Job) -> Iterator[Self]:
        """This tile, with blocks that fit the cache and an order that shares the larger operand among threads."""
        target, problem, root = cpu(job), _Problem.of(job), job.sketch.roots[0]
        product, (tiles, panels), level2 = Product.of(root), self._units(job), target.level2_bytes
        weights = panels * self.columns * problem.column
        seconds = self._arithmetic_seconds(job) + cost.overhead_seconds(job)
        tasks = ceiling_divide(task_count(target, seconds), problem.groups)
        fitting = ceiling_divide(problem.left, level2 // 2)
        is_reread = is_packed(job, root) and not micro_kernel(job, root).blocks
        if weights <= level2 // 4 and problem.left >= weights // 2 and is_reread:
            order, fewest = "rows", max(tasks if product.taps == 1 else tasks // 2, 2 * fitting)
        elif not isinstance(product.rows, int):
            # A small run has a single block of rows, so the columns alone must give every thread work.
            yield replace(self, row_blocks=fitting, column_blocks=shares_of(panels, target.most_cores), order="panels")
            return
        else:
            order, fewest = ("panels", fitting + fitting % 2) if problem.left > weights else ("columns", fitting)
        if tasks == 1:
            yield replace(self, order=order)
            return
        # Few panels may not divide evenly among the cores, unless the rows are cut further.
        cores = ceiling_divide(target.most_cores, problem.groups)
        even = [count for count in range(fewest, fewest + cores) if cores % count == 0 or count % cores == 0]
        for row_blocks in dict.fromkeys(shares_of(tiles, count) for count in (fewest, *even)):
            wanted = ceiling_divide(tasks // 2 if order == "rows" else tasks, row_blocks)
            equal = ceiling_divide(panels, max(panels // wanted, 1))
            counts = (wanted, ceiling_divide(wanted, 2), equal)
            for column_blocks in dict.fromkeys(shares_of(panels, count) for count in counts):
                yield replace(self, row_blocks=row_blocks, column_blocks=column_blocks, order=order)

    def _units(self, job: Job) -> tuple[int, int]:
        """How many row tiles, and how many panels."""
        panels = index.likely(sum(panel_counts(job.sketch.roots, self.columns)))
        return ceiling_divide(_Problem.of(job).rows, self.rows), panels

    def supports(self, job: Job) -> Verdict:
        if self.order not in ("rows", "panels", "columns"):
            return Verdict(self.name, f"order must be rows, panels or columns, not {self.order}")
        if self.order == "rows" and not is_packed(job, job.sketch.roots[0]):
            return Verdict(self.name, "the order `rows` needs packed weights")
        if job.uses_image:
            return Verdict("export_to_cl_image", "export_to_cl_image needs the opencl target: a CPU has no images")
        width = native_lanes(job, job.sketch.roots[0].output.dtype)
        return (
            job.allows_tile((self.rows, self.columns, self.unroll))
            and check_register_tile(self.name, self.rows, self.columns, width)
            and within(
                self.name,
                unroll=(self.unroll, 32),
                row_blocks=(self.row_blocks, 1 << 24),
                column_blocks=(self.column_blocks, 1 << 24),
            )
        )

    def _arithmetic_seconds(self, job: Job) -> float:
        products, first = tuple(map(Product.of, job.sketch.roots)), job.sketch.roots[0]
        width, kernel = native_lanes(job, products[0].dtype), micro_kernel(job, first)
        tile = TileShape(self.rows, self.columns)
        cycles = _tile_cycles(products, tile, width)
        cycles *= kernel.relative_time * spilling(cpu(job), width, kernel, tile.with_at_most(_Problem.of(job).rows))
        if kernel.inner:
            # Floats are decoded once for each block of rows. Integers are unpacked for each row tile, but far faster.
            vectors = sum(index.likely(root.inputs[1].type.elements) for root in job.sketch.roots) / native_lanes(job)
            row_tiles, _ = self._units(job)
            passes = row_tiles / 8 / kernel.inner.depth if kernel.rounds_left else self.row_blocks
            cycles += vectors * passes * DECODING_CYCLES
        if is_thin(first) and not is_packed(job, first):
            cycles += index.likely(first.inputs[1].type.elements) * THIN_COPY_CYCLES
        return seconds_of(cpu(job), cycles)

    def estimate(self, job: Job) -> float:
        """The arithmetic, the weights that stream past it, and the staging of operands."""
        target, problem, root = cpu(job), _Problem.of(job), job.sketch.roots[0]
        rates, arithmetic, stagings = target.rates, self._arithmetic_seconds(job), self._stagings(target)
        if root.inputs[1].is_constant or micro_kernel(job, root).blocks:
            passes = min(target.priced_cores, self.row_blocks) if self.order == "rows" else self.row_blocks
            is_shared = self.order != "columns" and self.row_blocks > 1
            arithmetic = with_streaming(target, arithmetic, problem.weights, passes, is_shared)
        # A panel is read once for each row tile. It must share the cache with the next one, and with the rows.
        resident = 2 * self.columns * problem.column + problem.left / self.row_blocks
        overflow = min(max(resident / target.level2_bytes - 1, 0), 1)
        rereading = overflow * problem.weights * (problem.rows // self.rows) / rates.caches[1].bandwidth
        tasks, longest = problem.groups, 1.0
        for units, count in zip(self._units(job), (self.row_blocks, self.column_blocks), strict=True):
            count = min(count, units)
            tasks, longest = tasks * count, longest * ceiling_divide(units, count) * count / units
        multiplying = (arithmetic + 0.15 * rereading) * imbalance(target, tasks, longest)
        return cost.overhead_seconds(job, stagings) + multiplying + self._copied_bytes(job) / rates.caches[0].bandwidth

    def _stagings(self, target: CpuTarget) -> int:
        """How often each row of the left operand is staged: once by each thread that meets it."""
        if self.order == "columns" and self.row_blocks > 1:
            return self.column_blocks
        return min(self.column_blocks, ceiling_divide(target.priced_cores, self.row_blocks))

    def _copied_bytes(self, job: Job) -> int:
        """Of both operands, on their way to scratch."""
        root = job.sketch.roots[0]
        kernel, product, left = micro_kernel(job, root), Product.of(root), root.inputs[0]
        before = job.sketch.part([left]).nodes
        has_prologue = not all(isinstance(node.operator, IndexMap | Generator) for node in before)
        is_converted = kernel.operand != left.dtype.arithmetic or product.channels % kernel.depth != 0
        staged = index.likely(left.type.elements) * self._stagings(cpu(job))
        copied = 0 if is_packed(job, root) else _Problem.of(job).weights * self.row_blocks
        if product.is_padded or is_converted or has_prologue:
            copied += staged * left.dtype.size
        if kernel.rounds_left:
            copied += staged * ROUNDING_BYTES
        return copied

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        roots = job.sketch.roots
        if not is_packed(job, roots[0]):
            return ()
        return (pack_weights(job, builder, roots, self.columns, micro_kernel(job, roots[0])),)

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        kernel, grid = micro_kernel(job, job.sketch.roots[0]), self._grid(job, tensors, by_image=False)
        if left_staging(only_dot(grid), kernel, tensors.views) not in (Staging.IN_PLACE, Staging.ROWS):
            grid = self._grid(job, tensors, by_image=True)
        dot = only_dot(grid)
        prefetch = self.order != "rows" and bool(tensors.packed) and dot.rows[0].range.most > self.rows
        config = RegisterTiling(
            self.rows, self.columns, self.unroll, kernel, rows_outermost=self.order == "rows", prefetch=prefetch
        )
        return (replace(grid, body=(with_operands(dot, config, tensors.views),)),)

    def _grid(self, job: Job, tensors: Tensors, by_image: bool) -> Grid:
        product = Product.of(job.sketch.roots[0])
        images = product.shape[0] if by_image else 1
        tiles = ceiling_divide(product.rows // images, self.rows)
        # Small weights allow any number of blocks. Large ones are read once for each, so a small run makes fewer.
        counted_images = max(index.bounds(images)[0], 1) if self.order == "rows" else index.likely(images)
        count = ceiling_divide(self.row_blocks, counted_images)
        rows: Cut = partial(shares, count=count, unit=self.rows)
        if self.order != "rows" and not isinstance(tiles, int):
            rows = partial(blocks, size=self._tiles_in_block(job, tiles, count) * self.rows)
        columns = partial(shares, count=self.column_blocks, unit=self.columns)
        is_one_block = count == 1 and images == 1 and isinstance(tiles, int)
        blocking = Blocking(rows, columns, self.columns, by_image, self.order == "columns" and not is_one_block)
        return product_grid(job.sketch, job.stages, blocking, tensors.weights)

    def _tiles_in_block(self, job: Job, tiles: Dimension, count: int) -> int:
        """Where the number of row tiles varies, and a likely run has `count` blocks."""
        problem, level2 = _Problem.of(job), cpu(job).level2_bytes
        likely = ceiling_divide(index.likely(tiles), count)
        if count > 1 or problem.weights <= level2:
            return likely
        # A second block would read all the weights again, so a longer run stays in one while its rows fit the cache.
        fitting = level2 // 2 * problem.rows // max(problem.left * self.rows, 1)
        return max(likely, min(fitting, index.largest(tiles)))


@lru_cache(maxsize=4096)
def _best_tiles(target: CpuTarget, products: tuple[Product, ...], width: int, kernel: MicroKernel) -> list[TileShape]:
    rows, columns = index.likely(products[0].rows), max(index.likely(product.columns) for product in products)
    shapes = fitting_tiles(target, width, kernel)
    if rows <= 2:
        # Eight sums are enough to hide the latency of a multiply-add.
        shapes.insert(0, TileShape(rows, 8 // rows * width))
    if columns <= width // 2:
        shapes = [TileShape(tile.rows, width // 2) for tile in shapes if tile.columns == width]
    most_rows = min(rows, MOST_ROWS_WITH_TAPS) if products[0].taps > 1 else rows
    shapes = [tile.with_at_most(most_rows) for tile in shapes]
    return best_of_each_width(sorted(shapes, key=lambda tile: _tile_cycles(products, tile, width)))


@lru_cache(maxsize=4096)
def _tile_cycles(products: tuple[Product, ...], tile: TileShape, width: int) -> float:
    first, last = products[0], products[-1]
    # Only the last of several products may end on a narrow panel.
    panels = sum(ceiling_divide(product.columns, tile.columns) for product in products[:-1])
    sizes = first.rows, panels * tile.columns + last.columns, first.depth, first.groups
    rows, columns, depth, groups = map(index.likely, sizes)
    return groups * product_cycles(rows, columns, depth, tile, width)
