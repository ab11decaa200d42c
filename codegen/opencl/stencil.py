"""Pooling, LRN's window and depthwise convolution."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts

from .. import cost
from ..kernels import axes
from ..kernels.stencil import Stencil, is_stencil
from ..schedule import Job, within
from ..tir.vectors import lanes
from ..view import first_step
from .limits import DeviceSchedule, dividing, profile, usual_group_size, vector_width, with_overhead
from .rows import ITEMS_FILLING_A_UNIT

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.elements import Elements
    from ..tir.memory import StridedArray
    from ..tir.opencl.function import OpenClFunction

LONGEST_UNROLLED_WINDOW = 11
MOST_UNROLLED_TAPS = 25


@dataclass(frozen=True)
class SlidingWindow(DeviceSchedule):
    """A work-item computes a few neighbouring outputs, and reads each input that they share once."""

    name = "window"
    pixels: int
    lanes: int
    group_size: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        roots = job.sketch.roots
        return len(roots) == 1 and is_stencil(roots[0]) and job.leaves_tile_open

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        device = profile(job)
        share = index.largest(job.sketch.roots[0].output.type.elements) / (device.compute_units * ITEMS_FILLING_A_UNIT)
        # The largest tile that leaves enough work-items to fill the device comes first.
        tiles = [(4, device.vector_lanes), (2, device.vector_lanes), (2, 1), (1, 1)]
        tiles.sort(key=lambda tile: tile != (1, 1) and tile[0] * tile[1] > share)
        return [cls(*tile, usual_group_size(job)) for tile in tiles]

    def check(self, job: Job) -> Verdict:
        sizes = within(self.name, pixels=(self.pixels, 16), group_size=(self.group_size, 4096))
        return sizes and vector_width(self.name, "lanes", self.lanes)

    def work_items(self) -> int:
        return self.group_size

    def estimate(self, job: Job) -> float:
        stencil = Stencil.of(job.sketch.roots[0])
        operations = cost.root_operations(stencil.root)
        rereads = max(operations / index.largest(stencil.operand.type.elements) / 2, 1)
        # Each multiply-add comes with a load and a test of the border.
        return with_overhead(job, 8 * operations / job.target.rates.operations, rereads)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        return Stencil.of(job.sketch.roots[0]).pack(builder)

    def emit(self, job: Job, new_function: Callable[[], OpenClFunction]) -> None:
        function, stencil = new_function(), Stencil.of(job.sketch.roots[0])
        code, elements, shape = function.code, function.elements, stencil.root.output.shape
        order = _memory_order(elements, stencil)
        innermost = next((axis for axis in reversed(order) if shape[axis] != 1), None)
        width = 1 if innermost is None or innermost in stencil.moving else dividing(self.lanes, shape[innermost])
        run_axis = next((axis for axis in reversed(order) if axis in stencil.moving and axis != innermost), None)
        pixels = 1 if run_axis is None else min(self.pixels, index.largest(shape[run_axis]))
        steps = {innermost: width, run_axis: pixels}
        counts = [index.ceiling_divide(shape[axis], steps.get(axis, 1)) for axis in order]
        number, is_needed = function.items(index.product(counts), self.group_size)
        with code.when(is_needed):
            places = dict(zip(order, function.places(number, counts), strict=True))
            first = [places[axis] * steps.get(axis, 1) for axis in range(len(shape))]
            if innermost is not None:
                first[innermost] += lanes(width)
            points = [
                tuple(at + pixel * (axis == run_axis) for axis, at in enumerate(first)) for pixel in range(pixels)
            ]
            weights = function.packed() if stencil.has_weights else None
            for point, total in zip(points, slide(function, elements, weights, points, run_axis), strict=True):
                with code.when(True if run_axis is None else code.at_most((point[run_axis] + 1, shape[run_axis]))):
                    elements.finish(point, total)


def _memory_order(elements: Elements, stencil: Stencil) -> list[int]:
    """The axes from outermost to innermost, in the largest tensor that the window reads."""
    at = placement.variables(stencil.root.output.shape)
    source = tuple(each * stencil.sliding.stride[axis] for axis, each in enumerate(at))
    addresses = axes.accesses(elements, [(stencil.operand, source)])
    return sorted(range(len(at)), key=lambda axis: [-first_step(address, at[axis]) for address in addresses])


def slide(
    function: OpenClFunction,
    elements: Elements,
    weights: StridedArray | None,
    points: list[Subscripts],
    run_axis: int | None,
) -> list[Expr]:
    """The root's results at some points that differ only along `run_axis`."""
    code, stencil = function.code, Stencil.of(elements.sketch.roots[0])
    operator, dtype, size = stencil.root.operator, stencil.operand.dtype, stencil.sliding.size
    fill = elements.constant(operator.identity(dtype) if isinstance(operator, ops.Window) else 0, dtype)
    width, operand = max(map(code.width, points[0]), default=1), stencil.operand

    def read(at: Subscripts) -> Expr:
        borders = (pair for axis in stencil.moving for pair in ((0, at[axis]), (at[axis] + 1, operand.shape[axis])))
        return function.read_where(code.at_most(*borders), lambda: elements.read(operand, at), dtype, width, fill)

    totals = function.registers("total", dtype, len(points), width)
    for number in range(len(points)):
        totals[number] = fill
    pairwise = function.pairwise_sum(totals, stencil.summed_taps)
    written_out = run_axis if run_axis is not None and size[run_axis] <= LONGEST_UNROLLED_WINDOW else None
    is_small = index.largest(index.product(size)) <= MOST_UNROLLED_TAPS
    with ExitStack() as stack:
        taps = [
            0 if axis == written_out else stack.enter_context(code.loop("tap", extent, unroll=is_small))
            for axis, extent in enumerate(size)
        ]
        users: defaultdict[Subscripts, list[tuple[int, tuple[Index, ...]]]] = defaultdict(list)
        for number, point in enumerate(points):
            for along in range(1 if written_out is None else size[written_out]):
                tap = tuple(along if axis == written_out else each for axis, each in enumerate(taps))
                source = tuple(stencil.position(axis, point[axis], each) for axis, each in enumerate(tap))
                users[source].append((number, tap))
        # Asking for everything before using any of it keeps all the loads in flight together.
        seen = {source: read(source) for source in users}
        used_taps = dict.fromkeys(tap for using in users.values() for _, tap in using)
        factors = {tap: weights.load(*tap[2:], points[0][1]) for tap in used_taps} if weights else {}
        for source, using in users.items():
            for number, tap in using:
                if isinstance(operator, ops.Window):
                    totals[number] = elements.apply(operator.combiner, dtype, totals[number], seen[source])
                else:
                    totals[number] = elements.multiply_add(dtype, seen[source], factors[tap], totals[number])
        pairwise.advance(1 if written_out is None else size[written_out])
    pairwise.finish()
    return [code.bind(totals[number]) for number in range(len(points))]
