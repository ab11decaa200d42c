"""One point of a grid on a device: its memory, how its work-items share a box, and maps and reductions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from sketchfuse.ir import index
from sketchfuse.ir.index import Dimension, Index, Variable
from sketchfuse.ir.types import DType

from ...tile import operations as tile
from ...tile.operations import Axis, Lanes, Place, Tile
from ...tir.code import Expr
from ...tir.lowering import Cell, Lowering, Point
from ...tir.memory import StridedArray
from ...tir.opencl.code import OpenClCode
from ...tir.opencl.function import OpenClFunction
from ...tir.opencl.memory import AlignedArray
from ...tir.vectors import lanes
from ..configs import FAN_IN, RowSharing, Teams
from ..limits import is_power_of_two
from ..local_memory import Layout, lanes_across, members_of
from ..tensor_cores import WARP
from .sharing import fold, remaining, rounds, shared_loop

LONGEST_UNROLLED = 8


@dataclass(frozen=True)
class Members:
    """Work-items that share something."""

    own: Index
    """Which of them this one is."""
    count: int
    first_item: Index
    item_stride: int
    """Member `n` is work-item `first_item + n * item_stride` of the group."""


class Team(Lowering[OpenClFunction]):
    code: OpenClCode

    def __init__(
        self, function: OpenClFunction, teams: Teams, members: Members, is_needed: Expr | bool, layout: Layout
    ) -> None:
        """A team that is not needed repeats another's point, so as to meet every barrier, and stores nothing."""
        super().__init__(function)
        self.teams, self.members, self.is_needed, self.layout = teams, members, is_needed, layout
        self._local = {dtype: function.local("local", dtype, size) for dtype, size in layout.sizes.items()}
        self.row_cells: dict[Tile, Cell] = {}
        """Tiles of one row, or one vector of rows. Each member has its own copy."""

    def allocate(self, target: Tile) -> StridedArray:
        return self._local[target.dtype].carve(self.layout.offsets[target], *target.strides)

    def working_memory(self, operation: tile.Operation, dtype: DType) -> AlignedArray:
        return self._local[dtype].carve(self.layout.offsets[operation], 1)

    def counts(self, axes: Sequence[Axis], steps: Mapping[Variable, int], point: Point) -> list[Dimension]:
        """How many positions a box has along each axis, where a position takes several elements of some."""
        counts = []
        for axis in axes:
            span = point.axis(axis).range
            length = span.stop - span.start
            # Where that differs from point to point, all take the bound.
            length = span.most if tile.variables_in(length) else length
            counts.append(index.ceiling_divide(length, steps.get(axis.variable, 1)))
        return counts

    def locate(
        self, axes: Sequence[Axis], steps: Mapping[Variable, int], number: Index, point: Point
    ) -> tuple[list[Index], Expr | bool]:
        """For one position of a box, the block of each axis that it starts, and whether those are all within it."""
        numbers, tests = [], []
        for axis, place in zip(axes, self.function.places(number, self.counts(axes, steps, point)), strict=True):
            own, step = point.axis(axis), steps.get(axis.variable, 1)
            numbers.append(own.range.start // step + place)
            tests += [(0, numbers[-1]), (numbers[-1] + 1, index.ceiling_divide(axis.variable.extent, step))]
        return numbers, self.code.at_most(*tests)

    def bind(
        self,
        axes: Sequence[Axis],
        steps: Mapping[Variable, int],
        numbers: Sequence[Index],
        along: Lanes | None,
        point: Point,
    ) -> Point:
        """The point at the blocks that `locate` gave."""
        for axis, number in zip(axes, numbers, strict=True):
            step = steps.get(axis.variable, 1)
            count = index.ceiling_divide(axis.variable.extent, step)
            if not (index.at_most(0, number) and index.at_most(number + 1, count)):
                number = self.code.in_range(number, count)
            lane = lanes(step) if along and along.variable == axis.variable else 0
            point = point.at(axis.variable, number * step + lane)
        return point

    @contextmanager
    def share(
        self,
        axes: Sequence[Axis],
        along: Lanes | None,
        point: Point,
        members: Members,
        run: Mapping[Variable, int] = {},
    ) -> Iterator[Point]:
        """This member's elements or vectors of a box. Along an axis in `run`, it gets the first of several."""
        steps = {**run, **({along.variable: along.width} if along else {})}
        count = index.product(self.counts(axes, steps, point))
        unroll = members.count > 1 and index.largest(count) <= LONGEST_UNROLLED * members.count and not run
        with shared_loop(self.code, count, members.own, members.count, unroll) as number:
            numbers, is_inside = self.locate(axes, steps, number, point)
            with self.code.when(is_inside):
                yield self.bind(axes, steps, numbers, along, point)

    def map(self, operation: tile.Map, point: Point) -> None:
        with self.code.when(self.is_needed), self.share(operation.axes, operation.lanes, point, self.members) as here:
            self.compute(operation, here.with_cells(self.row_cells))

    def reduce(self, operation: tile.Reduce, point: Point) -> None:
        code, width = self.code, lanes_across(operation)
        across = operation.lanes if width > 1 else None
        steps = {across.variable: width} if across else {}
        rows = index.product(self.counts(operation.axes, steps, point))
        first_row, members = self._divide(operation)
        at_once = self.members.count // members.count
        turns = index.ceiling_divide(rows, at_once)
        with code.loop("rows", turns) as turn:
            # Members with no row repeat the last, so as to meet every barrier.
            number = turn * at_once + first_row
            last = code.in_range(index.minimum(number, rows - 1), rows, "row")
            numbers, is_inside = self.locate(operation.axes, steps, last, point)
            counts = (
                index.ceiling_divide(axis.variable.extent, steps.get(axis.variable, 1)) for axis in operation.axes
            )
            numbers = [index.clamp(block, 0, count - 1) for block, count in zip(numbers, counts, strict=True)]
            here = self.bind(operation.axes, steps, numbers, across, point).with_cells(self.row_cells)
            is_real = _both(code.at_most((number + 1, rows)), is_inside)
            total = self._total(operation, here, members, is_real)
            is_writer = _both(_both(self.is_needed, is_real), code.at_most((members.own, 0)))
            self._finish_row(operation.epilogue, here.with_result(operation.result, total), width, is_writer)
            if turns != 1 and members.count > 1:
                code.barrier()

    def _divide(self, operation: tile.Reduce) -> tuple[Index, Members]:
        """Which row of a turn this work-item has, and who shares it."""
        team, count = self.members, members_of(operation, self.teams)
        others = team.count // count
        if isinstance(operation.config, RowSharing) and operation.config.interleaved:
            own, row = self.function.places(team.own, (count, others))
            return row, Members(own, count, team.first_item + row * team.item_stride, others * team.item_stride)
        row, own = self.function.places(team.own, (others, count))
        return row, Members(own, count, team.first_item + row * count * team.item_stride, team.item_stride)

    def _total(self, operation: tile.Reduce, point: Point, members: Members, is_real: Expr | bool) -> Expr:
        function, operator, dtype = self.function, operation.operator, operation.result.dtype
        rows = lanes_across(operation)
        along = operation.lanes if rows == 1 and operation.lanes and operation.lanes.width > 1 else None
        combine = partial(function.elements.apply, operator.combiner, dtype)
        total = function.registers("total", dtype, lanes=along.width if along else rows)
        total[0] = function.elements.constant(operator.identity(dtype), dtype)
        terms = index.ceiling_divide(tile.volume(operation.over), members.count * (along.width if along else 1))
        pairwise = function.pairwise_sum(total, terms if operator.kind == "sum" else 0)
        with self.code.when(is_real), self.share(operation.over, along, point, members) as here:
            element = self.evaluator(operation.formula, here)(operation.operand)
            for store in operation.keeps:
                self.store(store, here, element)
            total[0] = combine(total[0], element)
            pairwise.advance()
        pairwise.finish()
        own = self.code.fold_lanes(total[0], combine) if along else total[0]
        return own if members.count == 1 else self._combine(operation, own, members, combine)

    def _combine(
        self, operation: tile.Reduce, own: Expr, members: Members, combine: Callable[[Expr, Expr], Expr]
    ) -> Expr:
        code, width = self.code, lanes_across(operation)
        memory = self.working_memory(operation, operation.result.dtype)
        partials = memory.carve(memory.offset + members.first_item * width + lanes(width), members.item_stride * width)
        if (in_warp := self._members_in_a_warp(operation, members)) > 1:
            for bit in range(in_warp.bit_length() - 1):
                own = combine(own, self.function.nvidia.shuffle(own, members.item_stride << bit))
            if in_warp == members.count:
                return own
            partials.store([members.own], own)
            code.barrier()
            return fold(code, members.count // in_warp, lambda warp: partials.load(warp * in_warp), combine)
        partials.store([members.own], own)
        code.barrier()
        for survivors in rounds(members.count):
            with code.when(code.at_most((members.own + 1, survivors))):
                parts = partials.carve(partials.address([members.own]), survivors * members.item_stride * width)
                partials.store([members.own], fold(code, FAN_IN, parts.load, combine))
            code.barrier()
        return fold(code, remaining(members.count), partials.load, combine)

    def _members_in_a_warp(self, operation: tile.Reduce, members: Members) -> int:
        """How many can combine their results by shuffles."""
        items = self.function.group_size
        is_regular = items >= WARP and is_power_of_two(items)
        can_shuffle = self.function.profile.compute_capability and operation.result.dtype == DType.F32 and is_regular
        return min(members.count, WARP // members.item_stride) if can_shuffle else 1

    def _finish_row(self, epilogue: tile.Map, point: Point, width: int, is_writer: Expr | bool) -> None:
        """Every member computes what stays in registers. One writes the rest."""
        private = [store for store in epilogue.stores if store.tile.place is Place.REGISTERS]
        self.row_cells |= {
            store.tile: (self.function.registers("row", store.tile.dtype, lanes=width), 0) for store in private
        }
        point = point.with_cells(self.row_cells)
        self.compute(epilogue, point, private)
        with self.code.when(is_writer):
            self.compute(epilogue, point, [store for store in epilogue.stores if store not in private])


def _both(first: Expr | bool, second: Expr | bool) -> Expr | bool:
    if isinstance(first, bool):
        return second if first else False
    if isinstance(second, bool):
        return first if second else False
    return first & second
