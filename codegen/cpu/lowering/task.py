"""One point of a grid on a CPU: its memory, its loops over boxes, and maps and reductions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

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
from ..sharing import Together


class Task(Lowering[CpuFunction]):
    def __init__(self, function: CpuFunction, counters: Sequence[Variable], may_reuse: bool = True) -> None:
        """`counters` are the grid's if each point is a task, and otherwise none."""
        super().__init__(function)
        self.grid_counters, self._may_reuse = list(counters), may_reuse
        self.loop_counters: list[Variable] = []
        self._turns_taken: Registers | None = None
        self._may_have_skipped = False

    def start_counting_turns(self) -> None:
        """Call this before a loop that skips some."""
        self._turns_taken = self.function.registers("turns", DType.I64)
        self._turns_taken[0] = self.code.index(0)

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
        if not moving.isdisjoint(self.loop_counters):
            return True
        if self._may_have_skipped and self._turns_taken:
            return self._turns_taken[0] < self.code.index(1)
        run: Index = 1
        for counter in reversed(self.grid_counters):
            if counter in moving or not self._may_reuse:
                break
            run *= counter.extent
        is_first_turn = self.code.at_most(*((point.values[counter], 0) for counter in self.loop_counters))
        starts_run = self.function.starts_run(run)
        return (
            starts_run if is_first_turn is True else is_first_turn if starts_run is True else is_first_turn & starts_run
        )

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
        own = next((axis for axis in axes if along and axis.variable == along.variable), None)
        if along and own and len(axes) > 1 and own.range.most <= along.width and _is_whole_vectors(own, along):
            # With a single vector outermost, what moves with nothing else is computed once.
            others = [axis for axis in axes if axis is not own]
            self.vectors(
                own,
                along,
                point,
                lambda at: self.cover(
                    others, None, point.at(own.variable, at), lambda here, _: body(here, self.code.width(at))
                ),
            )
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
        first, last = (
            (0, full) if own.is_whole else (index.maximum(own.range.start // width, 0), own.range.stop // width)
        )
        if full != 0:
            with span(code, "vector", first, index.minimum(last, full) - first, full) as number:
                body(number * width + lanes(width))
        if rest != 0:
            with code.when(own.is_whole or code.at_most((first, full), (full + 1, last))):
                vectors(code, rest, width, lambda offset: body(full * width + offset))

    def store(self, store: tile.Element, point: Point, element: Expr) -> None:
        if (
            lanes_of(element) > 1
            and self.code.width(self.array(store.tile, point).address(point.subscripts(store.at))) == 1
        ):
            # The last vector of a folded reduction may hold a single row, and so one result in all its lanes.
            element = self.code.shuffle([self.code.bind(element)], [0])
        super().store(store, point, element)

    def map(self, operation: tile.Map, point: Point) -> None:
        self.cover(operation.axes, operation.lanes, point, lambda here, _: self.compute(operation, here))

    def reduce(self, operation: tile.Reduce, point: Point) -> None:
        is_along = operation.lanes is not None and any(
            axis.variable == operation.lanes.variable for axis in operation.over
        )
        across = None if is_along else operation.lanes

        along, together = operation.lanes if is_along else None, operation.config
        assert together is None or isinstance(together, Together)
        joint = next((axis for axis in operation.axes if together and axis.variable == together.along), None)

        def rows(places: Sequence[Point], width: int) -> None:
            totals = [Total(self, operation, along, width) for _ in places]

            def add(here: Point, count: int) -> None:
                for total, place in zip(totals, places, strict=True):
                    total.add(replace(here, values={**here.values, **place.values}), count)

            self.cover(operation.over, along, places[0], add)
            for total, place in zip(totals, places, strict=True):
                self.compute(operation.epilogue, place.with_result(operation.result, total.finish()))

        def runs(here: Point, width: int) -> None:
            if joint is None or together is None:
                rows([here], width)
                return
            (start, count), size = self.bounds(joint, here), together.rows
            with span(self.code, "run", start // size, count // size, joint.variable.extent // size) as run:
                rows([here.at(joint.variable, run * size + row) for row in range(size)], width)

        self.cover([axis for axis in operation.axes if axis is not joint], across, point, runs)


def _is_whole_vectors(axis: Axis, along: Lanes) -> bool:
    """Whether no run leaves single elements, which are better taken innermost."""
    return axis.is_aligned(along.width) and isinstance(axis.variable.extent, int)


class Total:
    """Of one row of a reduction, with its lanes `along` the row, or else of a vector of `rows`."""

    def __init__(self, task: Task, operation: tile.Reduce, along: Lanes | None, rows: int) -> None:
        self.task, self.code, self.operation, self.along = task, task.code, operation, along
        function, operator, dtype = task.function, operation.operator, operation.result.dtype
        self.width = along.width if along else rows
        # LLVM carries a vector round a loop lane by lane, unless its length is a power of two.
        self.room = 1 << (self.width - 1).bit_length()
        terms = tile.volume(operation.over) if operator.kind == "sum" else 0
        # What whole vectors leave of a row goes to a total of its own.
        shapes = [(self.room, terms // self.width), (1, terms)] if along else [(self.room, terms)]
        self.totals = [function.registers("total", dtype, lanes=count) for count, _ in shapes]
        self.sums = [function.pairwise_sum(total, shape[1]) for total, shape in zip(self.totals, shapes, strict=True)]
        for total in self.totals:
            total[0] = function.elements.constant(operator.identity(dtype), dtype)
        self.used = {0}

    def add(self, point: Point, count: int) -> None:
        """Takes in `count` lanes along the row, or one element of each row."""
        code, operation = self.code, self.operation
        element = self.task.evaluator(operation.formula, point)(operation.operand)
        for store in operation.keeps:
            self.task.store(store, point, element)
        number = int(self.along is not None and count != self.width)
        if number:
            element = code.fold_lanes(code.spread(element, count), self._combine)
        elif lanes_of(element) > 1:
            element = code.shuffle([code.bind(element)], [lane % self.width for lane in range(self.room)])
        self.totals[number][0] = self._combine(self.totals[number][0], element)
        self.sums[number].advance()
        self.used.add(number)

    def finish(self) -> Expr:
        code, lanes = self.code, self.operation.lanes
        for number in sorted(self.used):
            self.sums[number].finish()
        total = code.bind(code.shuffle([code.bind(self.totals[0][0])], range(self.width)))
        if self.along:
            total = code.fold_lanes(total, self._combine)
        elif lanes and (run := lanes.folded) > 1:
            members = ([lane // run * run + member for lane in range(self.width)] for member in range(run))
            total = reduce(self._combine, [code.shuffle([total], picks) for picks in members])
        return self._combine(total, self.totals[1][0]) if 1 in self.used else total

    def _combine(self, left: Expr, right: Expr) -> Expr:
        return self.task.function.elements.apply(
            self.operation.operator.combiner, self.operation.result.dtype, left, right
        )
