"""One point of a grid on a CPU: its memory, its loops over boxes, and maps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sketchfuse.ir import index
from sketchfuse.ir.index import Index, Variable
from sketchfuse.ir.types import DType

from ...tile import operations as tile
from ...tile.operations import Axis, Lanes, Place, Tile
from ...tir.code import Expr, lanes_of
from ...tir.cpu.function import CpuFunction
from ...tir.lowering import Lowering, Point
from ...tir.memory import Registers, StridedArray
from ...tir.vectors import lanes
from ..loops import span, vectors


class Task(Lowering[CpuFunction]):
    def __init__(self, function: CpuFunction, counters: Sequence[Variable], may_reuse: bool = True) -> None:
        """`counters` are the grid's if each point is a task, and otherwise none.

        `may_reuse` says that a task can count on what the one before it on this thread has staged.
        """
        super().__init__(function)
        self._grid_counters, self._may_reuse = list(counters), may_reuse
        self._loop_counters: tuple[Variable, ...] = ()
        self._turns_taken: Registers | None = None
        self._may_have_skipped = False

    @contextmanager
    def within_loop(self, loop: tile.For) -> Iterator[None]:
        """While its body is lowered, `is_stale` takes the loop's turns into account."""
        outer = self._loop_counters
        self._loop_counters = (*outer, *tile.variables_in(loop.counter))
        if any(isinstance(statement, tile.Skip) for statement in loop.body):
            self._turns_taken = self.function.registers("turns", DType.I64)
            self._turns_taken[0] = self.code.index(0)
        yield
        self._loop_counters = outer

    @contextmanager
    def unless_skipped(self, skip: tile.Skip, point: Point) -> Iterator[None]:
        assert self._turns_taken is not None
        with self.code.when(self.goes_on(skip, point)):
            self._may_have_skipped = True
            yield
            self._may_have_skipped = False
            self._turns_taken[0] += self.code.index(1)

    def allocate(self, target: Tile) -> StridedArray:
        allocate = self.function.scratch if target.place is Place.SCRATCH else self.function.tile
        return replace(allocate("tile", target.dtype, (target.elements,)), strides=target.strides)

    def is_stale(self, subscripts: Iterable[Index], point: Point) -> Expr | bool:
        """Whether what the thread last computed at these subscripts may have been something else."""
        moving = {leaf for subscript in subscripts for leaf in index.leaves(subscript)}
        if not moving.isdisjoint(self._loop_counters):
            return True
        if self._may_have_skipped and self._turns_taken:
            return self._turns_taken[0] < self.code.index(1)
        run: Index = 1
        for counter in reversed(self._grid_counters):
            if counter in moving or not self._may_reuse:
                break
            run *= counter.extent
        is_first_turn = self.code.at_most(*((point.values[counter], 0) for counter in self._loop_counters))
        starts_run = self.function.starts_run(run)
        if is_first_turn is True:
            return starts_run
        return is_first_turn if starts_run is True else is_first_turn & starts_run

    def bounds(self, axis: Axis, point: Point) -> tuple[Index, Index]:
        """The first position within the extent, and how many follow from there."""
        own, extent = point.axis(axis), axis.variable.extent
        if own.is_whole:
            return 0, extent
        start = index.maximum(own.range.start, 0)
        return start, index.maximum(index.minimum(own.range.stop, extent) - start, 0)

    def cover(
        self, axes: Sequence[Axis], along: Lanes | None, point: Point, body: Callable[[Point, int], None]
    ) -> None:
        """Call `body` at each element or vector of a box, with its width. The lanes' axis goes innermost."""
        if not axes:
            body(point, 1)
            return
        own = tile.lane_axis(axes, along)
        if along and own and len(axes) > 1 and own.range.most <= along.width and _is_whole_vectors(own, along):
            # With a single vector outermost, what moves with nothing else is computed once.
            others = [axis for axis in axes if axis is not own]

            def cover_others(at: Index) -> None:
                self.cover(others, None, point.at(along.variable, at), lambda here, _: body(here, self.code.width(at)))

            self.vectors(own, along, point, cover_others)
            return
        axis = next((axis for axis in axes if axis is not own), None)
        if axis is None:
            assert along is not None
            self.vectors(axes[0], along, point, lambda at: body(point.at(along.variable, at), self.code.width(at)))
            return
        with span(self.code, "i", *self.bounds(axis, point), axis.variable.extent) as position:
            self.cover([other for other in axes if other is not axis], along, point.at(axis.variable, position), body)

    def vectors(self, axis: Axis, along: Lanes, point: Point, body: Callable[[Index], None]) -> None:
        code, own, extent, width = self.code, point.axis(axis), axis.variable.extent, along.width
        if not own.is_aligned(width):
            start, count = self.bounds(axis, point)
            first, length = code.in_range(start, extent + 1), code.in_range(count, own.range.most + 1, "count")

            def shifted(offset: Index) -> None:
                lane = lanes(code.width(offset))
                body(code.in_range(first + offset - lane, extent - index.largest(lane)) + lane)

            vectors(code, length, width, shifted)
            return
        overruns = along.may_overrun and not isinstance(extent % width, int)
        full, rest = (index.ceiling_divide(extent, width), 0) if overruns else (extent // width, extent % width)
        first = 0 if own.is_whole else index.maximum(own.range.start // width, 0)
        last = full if own.is_whole else own.range.stop // width
        if full != 0:
            with span(code, "vector", first, index.minimum(last, full) - first, full) as number:
                body(number * width + lanes(width))
        if rest != 0:
            with code.when(own.is_whole or code.at_most((first, full), (full + 1, last))):
                vectors(code, rest, width, lambda offset: body(full * width + offset))

    def store(self, store: tile.Element, point: Point, element: Expr) -> None:
        if lanes_of(element) > 1:
            address = self.array(store.tile, point).address(point.subscripts(store.at))
            if self.code.width(address) == 1:
                # The last vector of a folded reduction may hold a single row, and so one result in all its lanes.
                element = self.code.shuffle([self.code.bind(element)], [0])
        super().store(store, point, element)

    def map(self, operation: tile.Map, point: Point) -> None:
        self.cover(operation.axes, operation.lanes, point, lambda here, _: self.compute(operation, here))


def _is_whole_vectors(axis: Axis, along: Lanes) -> bool:
    """Whether no run leaves single elements, which are better taken innermost."""
    return axis.is_aligned(along.width) and isinstance(axis.variable.extent, int)
