"""Convolution and matmul in ACL's style: register tiles whose operands come straight from memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product as combinations
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ..schedule import Job
from ..target.device import DeviceProfile
from . import timing
from .limits import dividing, profile
from .multiplier import Block, Sums, Tile
from .products import Problem, ProductSchedule

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.opencl.function import OpenClFunction

CONFIGS_KEPT = 6
USUAL_STEP = 4
SHORTEST_HALF_STEP = 16
"""Over fewer products, widening their sum costs what half arithmetic saved."""
PIXEL = 4
"""Elements in one pixel of an image."""


@dataclass(frozen=True)
class Direct(ProductSchedule):
    """With one slice it needs no local memory."""

    name = "direct"

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        problem = Problem.of(job)
        found = [cls(*each) for each in _best(profile(job), problem, job.descriptor, job.uses_image)]
        if _offers_halves(job) and not job.descriptor and problem.depth >= 4 * SHORTEST_HALF_STEP:
            return [replace(each, k0=SHORTEST_HALF_STEP) for each in found]
        return found

    def tile(self, job: Job) -> Tile:
        return _tile(profile(job), job.uses_image, self.m0, self.n0, self.row_items, self.column_items, self.slices)

    def check(self, job: Job) -> Verdict:
        verdict = job.allows_tile((self.m0, self.n0, self.k0)) and super().check(job)
        return verdict and (self._check_image(job) if job.uses_image else ACCEPTED)

    def _check_image(self, job: Job) -> Verdict:
        device, weights = profile(job), job.sketch.roots[0].inputs[1]
        if device.max_image_size == (0, 0):
            problem = f"the device profile {device.name} has no images"
        elif weights.dtype not in (DType.F32, DType.F16):
            problem = f"an image holds f32 or f16, not {weights.dtype}"
        elif not weights.is_constant:
            problem = "an image is filled once, so the weights must be constant"
        elif self.n0 % PIXEL:
            problem = f"a pixel holds four output channels, so n0 must be 4, 8 or 16, not {self.n0}"
        elif any(size > most for size, most in zip(self._image_size(job), device.max_image_size, strict=True)):
            sizes = (" by ".join(map(str, each)) for each in (self._image_size(job), device.max_image_size))
            problem = "the weights need an image of {} pixels, but the device profile allows {}".format(*sizes)
        else:
            return ACCEPTED
        return Verdict("export_to_cl_image", f"export_to_cl_image: {problem}")

    def _image_size(self, job: Job) -> tuple[int, int]:
        groups, _, panels = self.grid(job)
        depth = Product.of(job.sketch.roots[0]).depth
        return index.largest(panels) * self.tile(job).columns // PIXEL, index.largest(groups * depth)

    def local_bytes(self, job: Job) -> int:
        return self.tile(job).partial_elements * Problem.of(job).element_bytes

    def left_readers(self, job: Job) -> int:
        return index.largest(self.grid(job)[2]) * self.column_items

    def root_seconds(self, job: Job) -> float:
        return timing.direct_seconds(profile(job), Problem.of(job), self.tile(job), self.k0)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        packed = super().pack(job, builder)
        # An image has a row for each step of the depth.
        return (builder.add(ops.Transpose((0, 2, 1, 3)), *packed),) if job.uses_image else packed

    def _multiplies_halves(self, job: Job, function: OpenClFunction) -> bool:
        """Only if both operands are stored as halves, so that both are known to be in range."""
        operand = job.sketch.roots[0].inputs[0]
        stored = (operand, *function.step.packed)
        return (
            _offers_halves(job)
            and self.k0 >= SHORTEST_HALF_STEP
            and operand in job.sketch.inputs
            and [function.views[value].dtype for value in stored] == [DType.F16] * 2
        )

    def emit(self, job: Job, new_function: Callable[[], OpenClFunction]) -> None:
        function, tile = new_function(), self.tile(job)
        code = function.code
        groups, row_blocks, panels = self.grid(job)
        (group, row_block, panel), item = function.grid((groups, row_blocks, panels), tile.items)
        block = Block(function, tile, group, row_block, panel)
        row_item, slice, column_item = function.places(item, (self.row_items, self.slices, self.column_items))
        depth = block.product.depth
        steps = index.ceiling_divide(depth, self.k0 * self.slices)
        sums = Sums(block, slice, row_item, column_item, steps * self.k0)
        width = dividing(dividing(12, self.k0), block.product.channels)
        width = width if width <= 4 else dividing(4, width)
        image = function.packed_image(*self._image_size(job)) if job.uses_image else None

        def right(at: Index, vector: Index) -> Expr:
            if image is None:
                return block.right(at, sums.vector(vector))
            x = panel * (tile.columns // PIXEL) + sums.vector(vector)
            pixel = image.pixel(x, group * depth + index.minimum(at, depth - 1))
            return code.select(code.at_most((at + 1, depth)), pixel, block.zero)

        with code.loop("step", steps) as step:
            with (
                sums.in_half_precision() if self._multiplies_halves(job, function) else nullcontext(),
                code.loop("piece", self.k0 // width, unroll=True) as number,
            ):
                piece = (step * (self.k0 // width) + number) * self.slices + slice
                sums.add_products(
                    lambda row: block.left(block.row(sums.row(row)), piece, width),
                    lambda lane, vector: right(piece * width + lane, vector),
                    width,
                )
            sums.pairwise.advance(self.k0)
        memory = function.local("partials", block.dtype, tile.partial_elements) if self.slices > 1 else None
        sums.deliver(item, memory, block.finish)


def _offers_halves(job: Job) -> bool:
    return job.precision == DType.F16 and profile(job).half_arithmetic


def _tile(device: DeviceProfile, image: bool, m0: int, n0: int, row_items: int, column_items: int, slices: int) -> Tile:
    return Tile(m0, n0, row_items, column_items, slices, min(n0, PIXEL if image else device.vector_lanes))


def configs(
    device: DeviceProfile, problem: Problem, descriptor: tuple[int, int, int] | None = None, image: bool = False
) -> Iterator[tuple[int, ...]]:
    heights = [each for each in ((1, 2, 3, 4, 5, 6) if device.is_cpu else (1, 2, 4, 8)) if each <= problem.rows]
    breadths = [
        each for each in (1, 2, 4, 8, 16) if each < 2 * max(problem.columns) and each <= 2 * device.vector_lanes
    ]
    breadths = [each for each in breadths if each >= PIXEL] or ([PIXEL] if image else breadths[-1:])
    tiles = [
        (*each, USUAL_STEP) for each in combinations(heights, breadths) if each[0] * each[1] <= device.accumulators
    ]
    slicings = (1, 2, 4, 8, 16, 32, 64, 128) if device.fast_local_memory else (1,)
    # A CPU runs a group's items one after another, so a wide panel only spreads each one's weights over more lines.
    shapes = ((1, 2, 4), (1,)) if device.is_cpu else ((1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16))
    for m0, n0, k0 in [descriptor] if descriptor else tiles:
        for row_items, column_items, slices in combinations(*shapes, slicings):
            items = row_items * column_items * slices
            if (
                items <= min(device.max_group_size, 512)
                and (row_items == 1 or m0 * row_items < 2 * problem.rows)
                and (column_items == 1 or n0 * column_items < 2 * max(problem.columns))
                and (slices == 1 or k0 * slices <= problem.depth)
                and (slices == 1 or items * m0 * n0 * problem.element_bytes <= device.local_memory_bytes)
            ):
                yield m0, n0, k0, row_items, column_items, slices


@lru_cache(maxsize=1024)
def _best(
    device: DeviceProfile, problem: Problem, descriptor: tuple[int, int, int] | None, image: bool
) -> list[tuple[int, ...]]:
    def seconds(config: tuple[int, ...]) -> float:
        m0, n0, k0, *items = config
        return timing.direct_seconds(device, problem, _tile(device, image, m0, n0, *items), k0)

    return sorted(configs(device, problem, descriptor, image), key=seconds)[:CONFIGS_KEPT]
