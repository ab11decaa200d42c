"""A `reduce`, with its lanes along a row or across several."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ...tile import operations as tile
from ...tile.operations import Lanes
from ...tir.code import Expr, lanes_of, widen
from ...tir.lowering import Point
from ..configs import Together
from ..loops import span
from .task import Task


def reduce_rows(task: Task, operation: tile.Reduce, point: Point) -> None:
    along, across = (operation.lanes, None) if operation.has_lanes_along_rows else (None, operation.lanes)
    together = operation.config
    assert together is None or isinstance(together, Together)
    joint = next((axis for axis in operation.axes if together and axis.variable == together.along), None)

    def side_by_side(rows: Sequence[Point], width: int) -> None:
        totals = [_Total(task, operation, along, width) for _ in rows]

        def add(here: Point, count: int) -> None:
            for total, row in zip(totals, rows, strict=True):
                total.add(replace(here, values={**here.values, **row.values}), count)

        task.cover(operation.over, along, rows[0], add)
        for total, row in zip(totals, rows, strict=True):
            task.compute(operation.epilogue, row.with_result(operation.result, total.finish()))

    def in_runs(here: Point, width: int) -> None:
        if joint is None or together is None:
            side_by_side([here], width)
            return
        (start, count), size = task.bounds(joint, here), together.rows
        with span(task.code, "run", start // size, count // size, joint.variable.extent // size) as run:
            side_by_side([here.at(joint.variable, run * size + row) for row in range(size)], width)

    task.cover([axis for axis in operation.axes if axis is not joint], across, point, in_runs)


class _Total:
    """Of one row of a reduction, with its lanes `along` the row, or else of a vector of `rows`."""

    def __init__(self, task: Task, operation: tile.Reduce, along: Lanes | None, rows: int) -> None:
        self.task, self.code, self.operation, self.along = task, task.code, operation, along
        function, operator, dtype = task.function, operation.operator, operation.result.dtype
        self.width = along.width if along else rows
        # LLVM carries a vector round a loop lane by lane, unless its length is a power of two.
        self.room = 1 << (self.width - 1).bit_length()
        terms = tile.volume(operation.over) if operator.kind == "sum" else 0
        # What whole vectors leave of a row goes to a total of its own, of one lane.
        self.vector = function.registers("total", dtype, lanes=self.room)
        self.rest = function.registers("total", dtype, lanes=1) if along else None
        self.vector_sum = function.pairwise_sum(self.vector, terms // self.width if along else terms)
        self.rest_sum = function.pairwise_sum(self.rest, terms) if self.rest else None
        for total in filter(None, (self.vector, self.rest)):
            total[0] = function.elements.constant(operator.identity(dtype), dtype)
        self.has_rest = False

    def add(self, point: Point, count: int) -> None:
        """Takes in `count` lanes along the row, or one element of each row."""
        code, operation = self.code, self.operation
        element = self.task.evaluator(operation.formula, point)(operation.operand)
        for store in operation.keeps:
            self.task.store(store, point, element)
        if self.rest and self.rest_sum and count != self.width:
            element = code.fold_lanes(widen(element, count), self._combine)
            self.rest[0] = self._combine(self.rest[0], element)
            self.rest_sum.advance()
            self.has_rest = True
            return
        if lanes_of(element) > 1:
            element = code.shuffle([code.bind(element)], [lane % self.width for lane in range(self.room)])
        self.vector[0] = self._combine(self.vector[0], element)
        self.vector_sum.advance()

    def finish(self) -> Expr:
        code, lanes = self.code, self.operation.lanes
        self.vector_sum.finish()
        if self.rest_sum and self.has_rest:
            self.rest_sum.finish()
        total = code.bind(code.shuffle([code.bind(self.vector[0])], range(self.width)))
        if self.along:
            total = code.fold_lanes(total, self._combine)
        elif lanes and (run := lanes.folded) > 1:
            members = ([lane // run * run + member for lane in range(self.width)] for member in range(run))
            total = reduce(self._combine, [code.shuffle([total], picks) for picks in members])
        return self._combine(total, self.rest[0]) if self.rest and self.has_rest else total

    def _combine(self, left: Expr, right: Expr) -> Expr:
        operator, dtype = self.operation.operator, self.operation.result.dtype
        return self.task.function.elements.apply(operator.combiner, dtype, left, right)
