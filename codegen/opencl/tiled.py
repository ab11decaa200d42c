"""Convolution and matmul for desktop GPUs: a work-group shares blocks of both operands through local memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product as combinations
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import TensorType

from ..schedule import Job, within
from ..target.device import DeviceProfile
from ..tir.vectors import lanes
from . import teams, timing
from .limits import dividing, profile, usual_group_size
from .multiplier import Block, Sums, Tile
from .products import Problem, ProductSchedule

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.opencl.function import OpenClFunction
    from ..tir.opencl.memory import AlignedArray

CONFIGS_KEPT = 6
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
QUAD = 4
"""Local memory is read four elements at a time."""


@dataclass(frozen=True)
class Staged(ProductSchedule):
    """The next blocks are on their way into registers while the present ones are multiplied."""

    buffers: int
    """With two copies of the blocks in local memory, a step needs one barrier and not two."""

    def tile(self, job: Job) -> Tile:
        return Tile(self.m0, self.n0, self.row_items, self.column_items, self.slices, QUAD)

    def check(self, job: Job) -> Verdict:
        if self.n0 % QUAD or self.k0 % QUAD:
            return Verdict(self.name, f"n0 and k0 must be multiples of {QUAD}")
        return super().check(job) and within(self.name, buffers=(self.buffers, 2))

    def local_bytes(self, job: Job) -> int:
        return local_elements(self.tile(job), self.k0, self.buffers) * job.sketch.roots[0].output.dtype.arithmetic.size


@dataclass(frozen=True)
class Tiled(Staged):
    name = "tiled"
    splits: int
    """This many work-groups share the depth. A second launch then adds up their results."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return super().suits(job) and profile(job).fast_local_memory and job.leaves_tile_open

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls(*each) for each in best_configs(profile(job), Problem.of(job), SPLITS[-1])]

    def check(self, job: Job) -> Verdict:
        return super().check(job) and within(self.name, splits=(self.splits, 64))

    def left_readers(self, job: Job) -> int:
        return index.largest(self.grid(job)[2])

    def root_seconds(self, job: Job) -> float:
        return timing.tiled_seconds(
            profile(job), Problem.of(job), self.tile(job), self.k0, self.local_bytes(job), self.splits
        )

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        if self.splits == 1:
            return ()
        groups, _, panels = self.grid(job)
        product = Product.of(job.sketch.roots[0])
        shape = (self.splits, groups, product.rows, panels, self.tile(job).columns)
        return (TensorType(product.dtype.arithmetic, shape),)

    def emit(self, job: Job, new_function: Callable[[], OpenClFunction]) -> None:
        function, tile = new_function(), self.tile(job)
        code = function.code
        (split, group, row_block, panel), item = function.grid((self.splits, *self.grid(job)), tile.items)
        block = Block(function, tile, group, row_block, panel)
        memory = function.local("blocks", block.dtype, local_elements(tile, self.k0, self.buffers))
        sums = multiply(block, item, memory, self.k0, self.buffers, split, self.splits)

        def keep(row: Index, vector: Index, total: Expr) -> None:
            with teams.guarded(code, block.first_row + row, block.product.rows) as inside:
                function.temporary().store((split, group, inside, panel, vector * QUAD + lanes(QUAD)), total)

        sums.deliver(item, memory, block.finish if self.splits == 1 else keep)
        if self.splits > 1:
            self._add_splits(job, new_function())

    def _add_splits(self, job: Job, function: OpenClFunction) -> None:
        code, tile, product = function.code, self.tile(job), Product.of(job.sketch.roots[0])
        counts = (product.groups, product.rows, self.grid(job)[2], tile.columns // QUAD)
        number, is_needed = function.items(index.product(counts), usual_group_size(job))
        with code.when(is_needed):
            group, row, panel, vector = function.places(number, counts)
            total = teams.fold(
                code,
                self.splits,
                lambda split: function.temporary().load(split, group, row, panel, vector * QUAD + lanes(QUAD)),
                partial(function.elements.apply, ops.Add(), product.dtype),
            )
            Block(function, tile, group, 0, panel).finish(row, vector, total)


def multiply(
    block: Block, item: Index, memory: AlignedArray, k0: int, buffers: int, split: Index = 0, splits: int = 1
) -> Sums:
    """Sum over one split of the depth. With several slices, `memory` is free again afterwards."""
    code, tile = block.code, block.tile
    slice, row_item, column_item = paired_places(block.function, item, tile.slices, tile.row_items, tile.column_items)
    staging = _Staging(block, memory, item, k0 * tile.slices)
    steps = index.ceiling_divide(block.product.depth, staging.depth * splits)
    sums = Sums(block, slice, row_item, column_item, steps * k0)
    staging.fetch(split * steps)
    with code.loop("step", steps) as step:
        copy = code.in_range(step % buffers, buffers, "copy")
        staging.put(copy)
        code.barrier()
        if steps != 1:
            with teams.guarded(code, step + 1, steps) as following:
                staging.fetch(split * steps + following)
        left, right = staging.left.slice(copy), staging.right.slice(copy)
        with code.loop("quad", k0 // QUAD, unroll=True) as number:
            at = (number * tile.slices + slice) * QUAD
            sums.add_products(
                lambda row: left.load(sums.row(row), at + lanes(QUAD)),
                lambda lane, vector: right.load(at + lane, sums.vector(vector) * QUAD + lanes(QUAD)),
                QUAD,
            )
        sums.pairwise.advance(k0)
        if buffers == 1 and steps != 1:
            code.barrier()
    if tile.slices > 1 and (buffers > 1 or steps == 1):
        code.barrier()
    return sums


def paired_places(function: OpenClFunction, item: Index, slices: int, rows: int, columns: int) -> tuple[Index, ...]:
    """Local memory serves a vector twice as fast when neighbours ask for the same one, so rows go in pairs."""
    pair = dividing(2, rows)
    slice, high, column, low = function.places(item, (slices, rows // pair, columns, pair))
    return slice, high * pair + low, column


class _Staging:
    """Brings one step's blocks from global memory to registers, and from there to local memory."""

    def __init__(self, block: Block, memory: AlignedArray, item: Index, depth: int) -> None:
        self.block, self.code, self.tile, self.item, self.depth = block, block.code, block.tile, item, depth
        tile, pitch = block.tile, pitch_of(depth)
        size = tile.rows * pitch + depth * tile.columns
        self.left, self.right = memory.carve(0, size, pitch, 1), memory.carve(tile.rows * pitch, size, tile.columns, 1)
        self.width = dividing(QUAD, block.product.channels)
        self.left_shape, self.right_shape = (tile.rows, depth // self.width), (depth, tile.columns // QUAD)
        self.lefts, self.rights = (
            block.function.registers("fetched", block.dtype, -(-height * breadth // tile.items), width)
            for (height, breadth), width in ((self.left_shape, self.width), (self.right_shape, QUAD))
        )

    def fetch(self, step: Index) -> None:
        block = self.block
        with self._share(*self.right_shape) as (number, depth, vector):
            self.rights[number] = block.right(step * self.depth + depth, vector)
        with self._share(*self.left_shape) as (number, row, piece):
            self.lefts[number] = block.left(block.row(row), step * self.left_shape[1] + piece, self.width)

    def put(self, copy: Index) -> None:
        with self._share(*self.right_shape) as (number, depth, vector):
            self.right.store((copy, depth, vector * QUAD + lanes(QUAD)), self.rights[number])
        with self._share(*self.left_shape) as (number, row, piece):
            self.left.store((copy, row, piece * self.width + lanes(self.width)), self.lefts[number])

    @contextmanager
    def _share(self, height: int, breadth: int) -> Iterator[tuple[Index, Index, Index]]:
        """The work-item's share of an array of vectors: which of its own each is, and where it lies."""
        code, items = self.code, self.tile.items
        with code.loop("load", -(-height * breadth // items), unroll=True) as number:
            slot = number * items + self.item
            with teams.guarded(code, slot // breadth, height) as line:
                yield number, line, code.in_range(slot % breadth, breadth)


def pitch_of(depth: int) -> int:
    """An odd number of vectors from row to row puts neighbouring rows in different banks."""
    return (depth // QUAD | 1) * QUAD


def local_elements(tile: Tile, k0: int, buffers: int) -> int:
    depth = k0 * tile.slices
    return max(buffers * (tile.rows * pitch_of(depth) + depth * tile.columns), tile.partial_elements)


REGISTER_TILES = ((2, 4), (3, 4), (4, 4), (6, 4), (7, 4), (8, 4), (7, 8), (8, 8))
MOST_FETCHED = 48
"""Elements that one work-item holds on their way to local memory."""


def configs(device: DeviceProfile, problem: Problem) -> Iterator[tuple[int, ...]]:
    shapes = [(m0, n0) for m0, n0 in REGISTER_TILES if m0 * n0 <= device.accumulators]
    for (m0, n0), row_items, column_items in combinations(shapes, (2, 4, 8, 16, 32), (2, 4, 8, 16)):
        if m0 * row_items >= 2 * problem.rows or n0 * column_items >= 2 * max(problem.columns):
            continue
        blocks = problem.blocks(m0 * row_items, n0 * column_items)
        for items, k0 in combinations((64, 128, 256, 512), (4, 8, 16, 32)):
            slices = items // (row_items * column_items)
            tile, depth = Tile(m0, n0, row_items, column_items, slices, QUAD), k0 * slices
            fetched = (tile.rows + tile.columns) * depth / items
            if items > device.max_group_size or not 8 <= depth < 2 * problem.depth or not 4 <= fetched <= MOST_FETCHED:
                continue
            room = device.local_memory_bytes // problem.element_bytes
            copies = [each for each in (2, 1) if local_elements(tile, k0, each) <= room]
            for splits in SPLITS if copies else ():
                if splits > 1 and (blocks * splits > 4 * device.compute_units or 2 * depth * splits > problem.depth):
                    break
                yield m0, n0, k0, row_items, column_items, slices, copies[0] if depth < problem.depth else 1, splits


@lru_cache(maxsize=1024)
def best_configs(device: DeviceProfile, problem: Problem, most_splits: int) -> list[tuple[int, ...]]:
    def seconds(config: tuple[int, ...]) -> float:
        m0, n0, k0, row_items, column_items, slices, buffers, splits = config
        tile = Tile(m0, n0, row_items, column_items, slices, QUAD)
        local_bytes = local_elements(tile, k0, buffers) * problem.element_bytes
        return timing.tiled_seconds(device, problem, tile, k0, local_bytes, splits)

    return sorted((each for each in configs(device, problem) if each[-1] <= most_splits), key=seconds)[:CONFIGS_KEPT]
