"""Pooling, LRN's window and depthwise convolution.

A tile is a few neighbouring outputs along one axis, the run. Tiles at its borders are written out on their own,
where it is known which taps fall outside, so the interior tests nothing and no padded copy is made.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index

from .. import cost
from ..kernels import axes
from ..kernels.stencil import Stencil, is_stencil
from ..schedule import Job, Schedule, within
from ..tir.vectors import lanes
from ..view import first_step
from .loops import cpu, native_lanes, share_loop, shares_of, span, task_count, vectors

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.cpu.function import CpuFunction
    from ..tir.elements import Elements
    from ..tir.memory import StridedArray

LONGEST_UNROLLED_WINDOW = 11
MOST_BORDER_TILES = 3


@dataclass(frozen=True)
class SlidingWindow(Schedule):
    name = "window"
    pixels: int
    lanes: int
    tasks: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        roots = job.sketch.roots
        return len(roots) == 1 and is_stencil(roots[0]) and job.leaves_tile_open

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        stencil = Stencil.of(job.sketch.roots[0])
        extent = index.largest(stencil.root.output.shape[stencil.moving[-1]]) if stencil.moving else 1
        most = cpu(job).registers // 2
        pixels = index.largest(index.ceiling_divide(extent, index.ceiling_divide(extent, most)))
        width = native_lanes(job, stencil.operand.dtype)
        return [cls(pixels, width, task_count(cls(pixels, width, 1).estimate(job)))]

    def supports(self, job: Job) -> Verdict:
        return within(self.name, pixels=(self.pixels, 32), lanes=(self.lanes, 64), tasks=(self.tasks, 4096))

    def estimate(self, job: Job) -> float:
        stencil = Stencil.of(job.sketch.roots[0])
        reads = cost.root_operations(stencil.root) / index.largest(stencil.operand.type.elements)
        shared = min(stencil.sliding.size[-1] / stencil.sliding.stride[-1], self.pixels) if stencil.operand.rank else 1
        return cost.overhead_seconds(job, max(reads / max(shared, 1), 1)) + self.root_seconds(job)

    def root_seconds(self, job: Job) -> float:
        stencil = Stencil.of(job.sketch.roots[0])
        # Loads compete with the arithmetic, and lanes that share a source channel are gathered.
        effort = 1.6 if stencil.multiplier == 1 else 8
        return effort * cost.root_operations(stencil.root) / job.target.rates.operations

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        return Stencil.of(job.sketch.roots[0]).pack(builder)

    def emit(self, job: Job, new_function: Callable[[], CpuFunction]) -> None:
        function = new_function()
        weights = function.packed() if Stencil.of(job.sketch.roots[0]).has_weights else None
        slider = Slider(function, function.elements, self, weights)
        shape = job.sketch.roots[0].output.shape
        extents = [shape[axis] for axis in slider.outer]
        rows = index.product(extents)
        shares = shares_of(rows, self.tasks)
        # A signal with one axis of time may have a single line, which the tasks must then share.
        pieces = shares_of(shape[slider.run_axis] // max(self.pixels, self.lanes), self.tasks // shares)
        share, piece = function.task(shares, pieces)
        with share_loop(function.code, "row", rows, share, shares) as row:
            places = zip(slider.outer, index.unravel(row, extents), strict=True)
            slider.line({axis: function.code.in_range(place, shape[axis]) for axis, place in places}, piece, pieces)


class Slider:
    """Writes the loops over one line of the result: the run axis, and the lane axis if that is another."""

    def __init__(
        self,
        function: CpuFunction,
        elements: Elements,
        config: SlidingWindow,
        weights: StridedArray | None,
        run_and_lane_axes: tuple[int, int] | None = None,
    ) -> None:
        self.function, self.elements, self.config, self.weights = function, elements, config, weights
        self.code = function.code
        stencil = Stencil.of(elements.sketch.roots[0])
        self.stencil, self.shape = stencil, stencil.root.output.shape
        order, lane_axis = self._survey()
        moving = [axis for axis in order if axis in stencil.moving]
        run_axis = lane_axis if lane_axis in moving or not moving else moving[-1]
        self.run_axis, self.lane_axis = run_and_lane_axes or (run_axis, lane_axis)
        self.outer = [axis for axis in order if axis not in (self.run_axis, self.lane_axis)]

    def line(self, at: dict[int, Index], piece: Index = 0, pieces: int = 1) -> None:
        run, config = self.run_axis, self.config
        if run not in self.stencil.moving:
            vectors(
                self.code, self.shape[run], config.lanes, lambda position: self._tile(at, [position]), piece, pieces
            )
        elif run == self.lane_axis:
            self._runs(
                2 * config.lanes, lambda start, count: self._tile(at, self._vectors_from(start, count)), piece, pieces
            )
        else:

            def tiles(start: Index, count: int) -> None:
                pixels = [start + number for number in range(count)]
                extent = self.shape[self.lane_axis]
                vectors(self.code, extent, config.lanes, lambda lane: self._tile({**at, self.lane_axis: lane}, pixels))

            self._runs(config.pixels, tiles, piece, pieces)

    def _survey(self) -> tuple[list[int], int]:
        """The axes from outermost to innermost in memory, and the best one for the lanes."""
        sketch = self.elements.sketch
        at = placement.variables(self.shape)
        source = tuple(self.stencil.position(axis, each, 0) for axis, each in enumerate(at))
        placed = placement.place(sketch, at)
        reads = axes.accesses(self.elements, [(self.stencil.operand, source)])
        writes = axes.accesses(self.elements, [(value, placed.at[value]) for value in sketch.outputs])
        taps = index.largest(index.product(self.stencil.sliding.size))

        def lane_cost(axis: int) -> float:
            strides = [index.stride(address, at[axis]) for address in (*reads * min(taps, 4), *writes)]
            return axes.lane_cost(self.shape[axis], strides, self.config.lanes, taps)

        order = sorted(range(len(at)), key=lambda axis: -first_step(writes[0], at[axis]))
        return order, min(reversed(order), key=lane_cost)

    def _vectors_from(self, start: Index, count: int) -> list[Index]:
        width = self.config.lanes
        return [start + offset + lanes(min(width, count - offset)) for offset in range(0, count, width)]

    def _runs(self, length: int, tile: Callable[[Index, int], None], piece: Index, pieces: int) -> None:
        """Cover one piece of the run axis with tiles: borders one by one, and the interior in a loop."""
        axis, stencil = self.run_axis, self.stencil
        extent, limit = index.largest(self.shape[axis]), index.largest(stencil.operand.shape[axis])
        full, last_tap = extent // length, stencil.sliding.size[axis] - 1
        inside = [
            number
            for number in range(full)
            if index.at_most(0, stencil.position(axis, number * length, 0))
            and index.at_most(stencil.position(axis, (number + 1) * length - 1, last_tap), limit - 1)
        ]
        if full - len(inside) > MOST_BORDER_TILES:
            inside = list(range(full))  # One loop that tests as it goes.
        first = inside[0] if inside else full
        with self.code.when(self.code.at_most((piece, 0))):
            for number in range(first):
                tile(number * length, length)
        if inside:
            with share_loop(self.code, "tile", len(inside), piece, pieces) as step:
                tile((first + step) * length, length)
        with self.code.when(self.code.at_most((pieces - 1, piece))):
            for start in range((first + len(inside)) * length, extent, length):
                tile(start, min(length, extent - start))

    def _tile(self, at: dict[int, Index], run: list[Index]) -> None:
        code, elements, stencil, axis = self.code, self.elements, self.stencil, self.run_axis
        operator, dtype = stencil.root.operator, stencil.operand.dtype
        points = [tuple({**at, axis: position}[each] for each in range(len(self.shape))) for position in run]
        totals = [self.function.registers("total", dtype, lanes=max(map(code.width, point))) for point in points]
        fill = elements.constant(operator.identity(dtype) if isinstance(operator, ops.Window) else 0, dtype)
        for total in totals:
            total[0] = fill
        sums = [self.function.pairwise_sum(total, stencil.summed_taps) for total in totals]
        with self._taps_across(at) as (source, taps), self._taps_along() as along:
            # Each input is read once, and goes to all the outputs that see it while it is in a register.
            users: defaultdict[Index, list[tuple[int, Index]]] = defaultdict(list)
            for number, position in enumerate(run):
                for tap in along:
                    users[stencil.position(axis, position, tap)].append((number, tap))
            for position, using in users.items():
                subscripts = tuple({**source, axis: position}[each] for each in range(len(self.shape)))
                if elements.inside(stencil.operand, subscripts) is False:
                    continue
                element = elements.read_padded(stencil.operand, subscripts, fill)
                for number, tap in using:
                    total = totals[number]
                    if isinstance(operator, ops.Window):
                        total[0] = elements.apply(operator.combiner, dtype, total[0], element)
                    else:
                        window = [{**taps, axis: tap}.get(each, 0) for each in range(2, len(self.shape))]
                        total[0] = elements.multiply_add(
                            dtype, element, self._weight(*window, points[number][1]), total[0]
                        )
            for pairwise in sums:
                pairwise.advance(len(along))
        for point, total, pairwise in zip(points, totals, sums, strict=True):
            pairwise.finish()
            elements.finish(point, total[0])

    def _weight(self, *at: Index) -> Expr:
        weights = self.weights
        assert weights is not None
        return self.code.remember((weights, at), lambda: weights.load(*at))

    @contextmanager
    def _taps_across(self, at: dict[int, Index]) -> Iterator[tuple[dict[int, Index], dict[int, Index]]]:
        """Loop over the window's other axes, skipping what lies outside. Gives the source's subscripts and the taps."""
        stencil, code = self.stencil, self.code
        source, taps = {axis: stencil.position(axis, place, 0) for axis, place in at.items()}, {}
        with ExitStack() as stack:
            for axis in (each for each in stencil.moving if each != self.run_axis):
                size, extent = stencil.sliding.size[axis], stencil.operand.shape[axis]
                taps[axis] = stack.enter_context(code.loop("tap", size, unroll=size <= 3))
                position = stencil.position(axis, at[axis], taps[axis])
                stack.enter_context(code.when(code.at_most((0, position), (position + 1, extent))))
                source[axis] = code.in_range(position, extent)
            yield source, taps

    @contextmanager
    def _taps_along(self) -> Iterator[list[Index]]:
        size = self.stencil.sliding.size[self.run_axis]
        if size <= LONGEST_UNROLLED_WINDOW:
            yield list(range(size))
        else:
            with span(self.code, "tap", 0, size, size) as tap:
                yield [tap]
