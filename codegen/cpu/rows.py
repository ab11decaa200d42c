"""Reductions, alone or stitched into softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index

from .. import cost
from ..kernels import axes
from ..kernels.rows import RowPass, is_per_row, row_passes
from ..schedule import Job, Schedule, within
from ..tir.vectors import lanes
from .loops import cpu, native_lanes, task_count, vectors
from .pointwise import operations_per_element, sweep

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.cpu.function import CpuFunction
    from ..tir.memory import StridedArray

Positions = Mapping[axes.Loop, Index]


@dataclass(frozen=True)
class Rows(Schedule):
    """The lanes lie along a row or across several, whichever memory favours."""

    name = "rows"
    lanes: int
    """Several registers' worth, so that additions need not wait for one another."""
    tasks: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is placement.Form.ROWS

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls(min(4 * native_lanes(job), 64), task_count(cost.overhead_seconds(job)))]

    def supports(self, job: Job) -> Verdict:
        return within(self.name, lanes=(self.lanes, 64), tasks=(self.tasks, 4096))

    def estimate(self, job: Job) -> float:
        return (
            cost.overhead_seconds(job)
            + 2 * sum(map(cost.root_operations, job.sketch.roots)) / job.target.rates.operations
        )

    def emit(self, job: Job, new_function: Callable[[], CpuFunction]) -> None:
        function = new_function()
        nest = axes.domain_nest(function.elements)
        operations = operations_per_element(job) + len(job.sketch.roots)
        lane_loop = axes.best_lane_loop(nest.loops, native_lanes(job), operations)
        along = lane_loop if lane_loop and lane_loop.is_reduced else None
        kept = [loop for loop in nest.loops if not loop.is_reduced]

        def row(positions: Positions) -> None:
            _Row(function, job, nest, positions, along, self.lanes).emit()

        sweep(function, kept, None if along else lane_loop, self.lanes, self.tasks, row)


class _Row:
    """One row, or one vector of rows."""

    def __init__(
        self, function: CpuFunction, job: Job, nest: axes.Nest, row: Positions, along: axes.Loop | None, width: int
    ) -> None:
        self.function, self.job, self.nest, self.row, self.along = function, job, nest, row, along
        self.code, self.elements = function.code, function.elements
        self.serial = [loop for loop in nest.loops if loop.is_reduced and loop is not along]
        self.steps = index.product(loop.extent for loop in self.serial)
        across = max(map(self.code.width, row.values()), default=1)
        self.width = min(width, index.largest(along.extent)) if along else across
        self.kept: dict[Value, StridedArray] = {}

    def emit(self) -> None:
        sketch = self.job.sketch
        start = placement.place(sketch, self.nest.subscripts(self.row))
        for each in row_passes(sketch):
            self.elements.give(each.root.output, start.at[each.root.output], self._reduce(each))
            for value in each.settles:
                self.elements.placed(value, start)
        whole = [value for value in sketch.outputs if not is_per_row(sketch, value)]
        for value in sketch.outputs:
            if value not in whole:
                self.elements.write(value, start)

        def store(at: tuple[Index, ...], _: tuple[Index, Index]) -> None:
            placed = placement.place(sketch, at)
            for value in whole:
                self.elements.write(value, placed)

        if whole:
            self._visit(store)

    def _visit(self, body: Callable[[tuple[Index, ...], tuple[Index, Index]], None]) -> None:
        """Call `body` along the row, with the domain's subscripts and those of the kept values."""
        with self.code.loop("step", self.steps) as step:

            def point(position: Index) -> None:
                positions = {**self.row, **axes.spread(step, self.serial)}
                at = self.nest.subscripts({**positions, self.along: position} if self.along else positions)
                for value, tensor in self.kept.items():
                    self.elements.give(value, at, tensor.load(step, position))
                body(at, (step, position))

            if self.along:
                vectors(self.code, self.along.extent, self.width, point)
            else:
                point(lanes(self.width))

    def _reduce(self, each: RowPass) -> Expr:
        operand, dtype = each.operand, each.operand.dtype
        shape = (self.steps, self.along.extent if self.along else self.width)
        fits = index.largest(index.product(shape)) * dtype.arithmetic.size <= cpu(self.job).level2_bytes // 4
        keeps = each.keeps_operand and fits and operand not in self.kept
        memory = self.function.scratch("kept", dtype.arithmetic, shape) if keeps else None
        rest = self.along.extent % self.width if self.along else 0
        widths = dict.fromkeys((self.width, rest if isinstance(rest, int) else 1))
        totals = {width: self.function.registers("total", dtype, lanes=width) for width in widths if width}
        for total in totals.values():
            total[0] = self.elements.constant(each.operator.identity(dtype), dtype)
        # What whole vectors leave of a row is one shorter vector, or else single elements.
        whole = index.largest(self.along.extent) // self.width if self.along else 1
        per_step = {width: whole if width == self.width else 1 if width == rest else self.width for width in totals}
        steps = self.steps if each.operator.kind == "sum" else 0
        sums = {width: self.function.pairwise_sum(totals[width], steps * per_step[width]) for width in totals}

        def combine(left: Expr, right: Expr) -> Expr:
            return self.elements.apply(each.operator.combiner, dtype, left, right)

        def add(at: tuple[Index, ...], slot: tuple[Index, Index]) -> None:
            placed = placement.place(self.job.sketch, at)
            is_placed = operand in placed.forwards
            element = self.elements.placed(operand, placed) if is_placed else self.elements.read(operand, at)
            if memory:
                memory.store(slot, element)
            width = self.code.width(slot[1])
            totals[width][0] = combine(totals[width][0], element)
            sums[width].advance()

        self._visit(add)
        for pairwise in sums.values():
            pairwise.finish()
        if memory:
            self.kept[operand] = memory
        if not self.along:
            return totals[self.width][0]
        first, *others = (self.code.fold_lanes(total[0], combine) for total in totals.values())
        return combine(first, *others) if others else first
