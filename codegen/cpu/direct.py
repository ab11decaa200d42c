"""Direct convolution and matmul, alone or as siblings: register tiles over packed panels of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import is_floating
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value

from .. import cost
from ..kernels.panels import is_packed, pack_panels, panel_counts
from ..schedule import Job, Schedule, within
from ..target.cpu import ASSUMED_CORES, CpuTarget
from .loops import cpu, native_lanes, share_bounds, shares_of, task_count
from .multiplier import Multiplier
from .pricing import MANY_CORES, imbalance, product_seconds, with_streaming
from .staging import is_padded, is_paired
from .tile import tile_shapes

if TYPE_CHECKING:
    from ..tir.cpu.function import CpuFunction


@dataclass(frozen=True)
class Direct(Schedule):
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
        tiles = [job.descriptor] if job.descriptor else [(*tile, 4) for tile in best_tiles(cpu(job), products, width)]
        return [config for tile in tiles for config in cls(*tile, 1, 1, "rows")._blockings(job)]

    def _blockings(self, job: Job) -> Iterator[Self]:
        """This tile, with blocks that fit the cache and an order that shares the larger operand among threads."""
        roots, level2 = job.sketch.roots, cpu(job).level2_bytes
        product = Product.of(roots[0])
        panels, tiles = (
            index.largest(sum(panel_counts(roots, self.columns))),
            index.ceiling_divide(product.rows, self.rows),
        )
        weights, left = panels * self._panel_bytes(job), _left_bytes(job)
        tasks = -(
            -task_count(self.arithmetic_seconds(job) + cost.overhead_seconds(job)) // index.largest(product.groups)
        )
        fitting = -(-left // (level2 // 2))
        if weights <= level2 // 4 and left >= weights // 2 and is_packed(job, roots[0]):
            order, row_blocks = "rows", max(tasks if product.taps == 1 else tasks // 2, 2 * fitting)
        elif left > weights:
            order, row_blocks = "panels", fitting + fitting % 2
        else:
            order, row_blocks = "columns", fitting
        if order != "rows" and not isinstance(product.rows, int):
            # A small run has a single block of rows, so the columns alone must give every thread work.
            yield replace(self, row_blocks=fitting, column_blocks=shares_of(panels, 2 * MANY_CORES), order="panels")
            return
        # A few panels may not divide evenly among the threads, unless the rows are halved too.
        for wanted in (row_blocks, 2) if row_blocks == 1 and panels < MANY_CORES else (row_blocks,):
            blocks = shares_of(tiles, wanted if tasks > 1 else 1)
            column_blocks = shares_of(panels, tasks // (2 * blocks if order == "rows" else blocks))
            yield replace(self, row_blocks=blocks, column_blocks=column_blocks, order=order)

    def _panel_bytes(self, job: Job) -> int:
        return self.columns * index.largest(Product.of(job.sketch.roots[0]).depth) * _element_bytes(job)

    def supports(self, job: Job) -> Verdict:
        if self.order not in ("rows", "panels", "columns"):
            return Verdict(self.name, f"order must be rows, panels or columns, not {self.order}")
        if self.order == "rows" and not is_packed(job, job.sketch.roots[0]):
            return Verdict(self.name, "the order `rows` needs packed weights")
        width = native_lanes(job, job.sketch.roots[0].output.dtype)
        if self.columns > width and self.columns % width:
            return Verdict(self.name, f"columns must be under {width} or a multiple of it, not {self.columns}")
        if job.uses_image:
            return Verdict("export_to_cl_image", "export_to_cl_image needs the opencl target: a CPU has no images")
        return job.allows_tile((self.rows, self.columns, self.unroll)) and within(
            self.name,
            rows=(self.rows, 32),
            columns=(self.columns, 256),
            unroll=(self.unroll, 32),
            row_blocks=(self.row_blocks, 1 << 24),
            column_blocks=(self.column_blocks, 1 << 24),
        )

    def arithmetic_seconds(self, job: Job) -> float:
        products = tuple(map(Product.of, job.sketch.roots))
        return _tile_seconds(products, (self.rows, self.columns), native_lanes(job, products[0].dtype)) * pace(job)

    def root_seconds(self, job: Job) -> float:
        """The arithmetic, the weights that stream past it, and the staging of operands."""
        rates, sketch = job.target.rates, job.sketch
        root, product = sketch.roots[0], Product.of(sketch.roots[0])
        weights = sum(each.inputs[1].type.largest_bytes for each in sketch.roots) // (2 if is_paired(job) else 1)
        copied = 0 if is_packed(job, root) else weights * self.row_blocks
        if is_padded(product) or is_paired(job) or not all(map(is_floating, sketch.part(root.inputs[:1]).nodes)):
            copied += root.inputs[0].type.largest_bytes * self._stagings
        arithmetic = self.arithmetic_seconds(job)
        if root.inputs[1].is_constant:
            passes = ASSUMED_CORES if self.order == "rows" else self.row_blocks
            arithmetic = with_streaming(
                cpu(job), arithmetic, weights, passes, self.order != "columns" and self.row_blocks > 1
            )
        # A panel is read once for each row tile. It must share the cache with the next one, and with the rows.
        resident = 2 * self._panel_bytes(job) + _left_bytes(job) / self.row_blocks
        overflow = min(max(resident / cpu(job).level2_bytes - 1, 0), 1)
        rereading = overflow * weights * (index.largest(product.rows) // self.rows) / rates.caches[1][1]
        tasks = index.largest(product.groups) * self.row_blocks * self.column_blocks
        return (arithmetic + 0.15 * rereading) * imbalance(tasks) + copied / rates.caches[0][1]

    @property
    def _stagings(self) -> int:
        return (2 if self.row_blocks == 1 else self.column_blocks) if self.order == "columns" else 1

    def estimate(self, job: Job) -> float:
        return cost.overhead_seconds(job, self._stagings) + self.root_seconds(job)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        roots = job.sketch.roots
        return (pack_panels(builder, roots, self.columns, is_paired(job)),) if is_packed(job, roots[0]) else ()

    def emit(self, job: Job, new_function: Callable[[], CpuFunction]) -> None:
        function = new_function()
        code = function.code
        weights = function.packed() if is_packed(job, job.sketch.roots[0]) else None
        multiplier = Multiplier(function, function.elements, job, self, weights)
        product, images = multiplier.product, multiplier.left.images
        rows = product.rows // images
        tiles = index.ceiling_divide(rows, self.rows)
        # Small weights allow any number of blocks. Large ones are read once for each, so a small run makes fewer.
        fewest_images, most_images = index.bounds(images)
        shares = shares_of(
            tiles, -(-self.row_blocks // (max(fewest_images, 1) if self.order == "rows" else most_images))
        )
        per_block = index.largest(index.ceiling_divide(tiles, shares))
        is_elastic = self.order != "rows" and not isinstance(tiles, int)
        row_blocks = index.ceiling_divide(tiles, per_block) if is_elastic else shares
        if self.order == "columns" and (row_blocks, images) != (1, 1):
            group, column_block, image, row_block = function.task(
                product.groups, self.column_blocks, images, row_blocks
            )
            is_stale = True
        else:
            group, image, row_block, column_block = function.task(
                product.groups, images, row_blocks, self.column_blocks
            )
            is_stale = function.starts_run(self.column_blocks)
        first, count = (
            (row_block * per_block, per_block) if is_elastic else share_bounds(code, tiles, row_block, shares)
        )
        most = per_block * self.rows
        start = first * self.rows
        taken = code.in_range(index.minimum(count * self.rows, rows - start), most + 1, "count")
        with code.when(code.differ(taken, 0) if not isinstance(rows, int) else True):
            panels = share_bounds(code, multiplier.panels, column_block, self.column_blocks)
            multiplier.block(group, image, (start, taken, most, rows % self.rows), panels, is_stale)


def _element_bytes(job: Job) -> int:
    return 2 if is_paired(job) else job.sketch.roots[0].output.dtype.arithmetic.size


def _left_bytes(job: Job) -> int:
    """What one group reads of its left operand."""
    product = Product.of(job.sketch.roots[0])
    pixels_per_row = min(index.largest(index.product(product.sliding.stride)), product.taps) if product.sliding else 1
    return index.largest(product.rows * product.channels) * pixels_per_row * _element_bytes(job)


def pace(job: Job) -> float:
    """A direct product's time against float32's."""
    if not is_paired(job):
        return 1
    return 0.5 if cpu(job).multiplies_bf16 else 1.3


@lru_cache(maxsize=4096)
def best_tiles(target: CpuTarget, products: tuple[Product, ...], width: int) -> list[tuple[int, int]]:
    rows, columns = index.largest(products[0].rows), max(index.largest(each.columns) for each in products)
    shapes = tile_shapes(target, width)
    if rows <= 2:
        shapes.insert(0, (rows, 8 // rows * width))
    if columns <= width // 2:
        shapes = [(height, width // 2) for height, breadth in shapes if breadth == width]
    if products[0].taps > 1:
        shapes = [(min(height, 8), breadth) for height, breadth in shapes]
    shapes = [(min(height, rows), breadth) for height, breadth in shapes]
    ranked = sorted(shapes, key=lambda tile: _tile_seconds(products, tile, width))
    # The best height for each width, since width also decides how panels fit the cache and divide among threads.
    return [next(tile for tile in ranked if tile[1] == each) for each in dict.fromkeys(tile[1] for tile in ranked)]


def _tile_seconds(products: tuple[Product, ...], tile: tuple[int, int], width: int) -> float:
    first = products[0]
    # Only the last of several products may end on a narrow panel.
    columns = (
        sum(index.ceiling_divide(each.columns, tile[1]) * tile[1] for each in products[:-1]) + products[-1].columns
    )
    rows, columns, depth, groups = map(index.largest, (first.rows, columns, first.depth, first.groups))
    return groups * product_seconds(rows, columns, depth, tile, width)
