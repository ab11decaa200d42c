"""Reductions, alone or stitched into softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import DType

from .. import cost
from ..kernels import axes
from ..kernels.rows import RowPass, is_per_row, row_passes
from ..schedule import Job, within
from ..tir.vectors import lanes
from . import teams
from .limits import DeviceSchedule, power_of_two, profile, usual_group_size, vector_width
from .pointwise import SERIAL_STEP_SECONDS, Vectors

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.opencl.function import OpenClFunction

ITEMS_FILLING_A_UNIT = 1024
LONGEST_UNROLLED = 8


def _rows_and_length(job: Job) -> tuple[int, int]:
    root = job.sketch.roots[0]
    rows = index.largest(root.output.type.elements)
    return rows, cost.root_operations(root) // rows


@dataclass(frozen=True)
class Rows(DeviceSchedule):
    """A team of work-items takes a row, or a vector of rows, and combines its results in local memory."""

    name = "rows"
    lanes: int
    team: int
    teams: int
    """In one work-group."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is placement.Form.ROWS

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        device, (rows, length) = profile(job), _rows_and_length(job)
        width, usual = device.vector_lanes, usual_group_size(job)
        # Teams are large enough to fill the device, and for their loads to be neighbours, if rows are that long.
        wanted = max(device.compute_units * ITEMS_FILLING_A_UNIT / rows, 16 if device.fast_local_memory else 1)
        team = 1 if device.is_cpu else power_of_two(min(wanted, length / 3, device.max_group_size, 256))
        return [cls(width, size, max(usual // size, 1)) for size in dict.fromkeys((team, 1))]

    def check(self, job: Job) -> Verdict:
        return (
            vector_width(self.name, "lanes", self.lanes)
            and within(self.name, team=(self.team, 4096), teams=(self.teams, 4096))
            and (
                ACCEPTED if self.team == power_of_two(self.team) else Verdict(self.name, "team must be a power of two")
            )
        )

    def work_items(self) -> int:
        return self.team * self.teams

    def local_bytes(self, job: Job) -> int:
        types = {root.output.dtype.arithmetic for root in job.sketch.roots}
        return sum(each.size * (self.work_items() * self.lanes + 3) for each in types) if self.team > 1 else 0

    def estimate(self, job: Job) -> float:
        roots, (_, length) = job.sketch.roots, _rows_and_length(job)
        # Each pass computes its operand afresh: a device has arithmetic to spare, and few registers.
        arithmetic = len(roots) * (2 * cost.root_operations(roots[0]) + job.work.other / 2)
        waiting = 0 if profile(job).is_cpu else len(roots) * length / self.team * SERIAL_STEP_SECONDS
        return cost.overhead_seconds(job) + arithmetic / job.target.rates.operations + waiting

    def emit(self, job: Job, new_function: Callable[[], OpenClFunction]) -> None:
        _Team(new_function(), self).emit()


class _Team:
    def __init__(self, function: OpenClFunction, config: Rows) -> None:
        self.function, self.config = function, config
        self.code, self.elements, self.sketch = function.code, function.elements, function.step.sketch
        self.nest = axes.domain_nest(function.elements)
        lane_loop = axes.best_lane_loop(self.nest.loops, config.lanes, 1)
        self.across, self.along = (
            Vectors([loop for loop in self.nest.loops if loop.is_reduced == side], lane_loop, config.lanes)
            for side in (False, True)
        )
        teams = min(config.teams, index.largest(self.across.count))
        (group,), item = function.grid([index.ceiling_divide(self.across.count, teams)], teams * config.team)
        if lane_loop and lane_loop.is_reduced:
            team, self.member = function.places(item, (teams, config.team))
            self.slot_stride = 1
        else:
            self.member, team = function.places(item, (config.team, teams))
            self.slot_stride = teams
        self.first_slot = item - self.member * self.slot_stride
        # Teams past the last row repeat it, so as to meet every barrier, and store nothing.
        row = group * teams + team
        self.is_needed = self.code.at_most((row + 1, self.across.count))
        row = self.code.in_range(index.minimum(row, self.across.count - 1), self.across.count, "row")
        self.row = self.across.positions(function, row)
        types = dict.fromkeys(root.output.dtype.arithmetic for root in self.sketch.roots if config.team > 1)
        self.partials = {
            each: function.local("partials", each, function.group_size * self.across.width) for each in types
        }

    def emit(self) -> None:
        sketch, elements = self.sketch, self.elements
        start = placement.place(sketch, self.nest.subscripts(self.row))
        for number, each in enumerate(row_passes(sketch)):
            elements.give(each.root.output, start.at[each.root.output], self._reduce(each, is_first=number == 0))
            for value in each.settles:
                elements.placed(value, start)
        whole = [value for value in sketch.outputs if not is_per_row(sketch, value)]
        with self.code.when(self.is_needed):
            with self.code.when(self.code.at_most((self.member, 0))):
                for value in sketch.outputs:
                    if value not in whole:
                        elements.write(value, start)
            if whole:
                with self._along_row() as at:
                    placed = placement.place(sketch, at)
                    for value in whole:
                        elements.write(value, placed)

    @contextmanager
    def _along_row(self) -> Iterator[Subscripts]:
        is_short = index.largest(self.along.count) <= LONGEST_UNROLLED * self.config.team and self.config.team > 1
        with teams.shared_loop(self.code, self.along.count, self.member, self.config.team, is_short) as step:
            yield self.nest.subscripts({**self.row, **self.along.positions(self.function, step)})

    def _reduce(self, each: RowPass, is_first: bool) -> Expr:
        elements, operand, dtype = self.elements, each.operand, each.operand.dtype
        combine = partial(elements.apply, each.operator.combiner, dtype)
        total = self.function.registers("total", dtype, lanes=self.along.width * self.across.width)
        total[0] = elements.constant(each.operator.identity(dtype), dtype)
        terms = index.ceiling_divide(self.along.count, self.config.team) if each.operator.kind == "sum" else 0
        pairwise = self.function.pairwise_sum(total, terms)
        with self._along_row() as at:
            placed = placement.place(self.sketch, at)
            is_placed = operand in placed.forwards
            total[0] = combine(total[0], elements.placed(operand, placed) if is_placed else elements.read(operand, at))
            pairwise.advance()
        pairwise.finish()
        own = self.code.fold_lanes(total[0], combine) if self.along.width > 1 else total[0]
        if self.config.team == 1:
            return own
        if not is_first:
            self.code.barrier()
        return self._combine_in_team(own, dtype.arithmetic, combine)

    def _combine_in_team(self, own: Expr, dtype: DType, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        code, width, member = self.code, self.across.width, self.member
        partials = self.partials[dtype].carve(self.first_slot * width + lanes(width), self.slot_stride * width)
        partials.store([member], own)
        code.barrier()
        for left, gathered in teams.narrowings(self.config.team):
            with code.when(code.at_most((member + 1, left))):
                parts = partials.carve(partials.address([member]), left * self.slot_stride * width)
                partials.store([member], teams.fold(code, gathered, parts.load, combine))
            code.barrier()
        return teams.fold(code, teams.remaining(self.config.team), partials.load, combine)
