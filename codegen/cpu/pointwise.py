"""The generic schedules: sketches with no root, and cumulative sums."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.index import Index

from .. import cost
from ..kernels import axes
from ..kernels.scan import scan_row
from ..schedule import Job, Schedule, within
from .loops import native_lanes, share_loop, shares_of, task_count, vectors

if TYPE_CHECKING:
    from ..tir.cpu.function import CpuFunction


def operations_per_element(job: Job) -> float:
    return (job.work.other + job.work.prologue) / index.largest(placement.anchor(job.sketch).type.elements)


def sweep(
    function: CpuFunction,
    loops: Iterable[axes.Loop],
    lane_loop: axes.Loop | None,
    width: int,
    tasks: int,
    body: Callable[[Mapping[axes.Loop, Index]], None],
) -> None:
    """Share some loops among the tasks, and call `body` at each point. The lane loop goes innermost."""
    outer = [loop for loop in loops if loop is not lane_loop]
    rows = index.product(loop.extent for loop in outer)
    row_shares = shares_of(rows, tasks)
    lane_shares = shares_of(lane_loop.extent // width, tasks // row_shares) if lane_loop else 1
    row_share, lane_share = function.task(row_shares, lane_shares)
    with share_loop(function.code, "row", rows, row_share, row_shares) as row:
        positions = axes.spread(row, outer)
        if lane_loop is None:
            body(positions)
        else:
            vectors(
                function.code,
                lane_loop.extent,
                width,
                lambda at: body({**positions, lane_loop: at}),
                lane_share,
                lane_shares,
            )


@dataclass(frozen=True)
class Pointwise(Schedule):
    name = "pointwise"
    lanes: int
    tasks: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is placement.Form.MAP

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls(2 * native_lanes(job), task_count(cost.overhead_seconds(job)))]

    def supports(self, job: Job) -> Verdict:
        return within(self.name, lanes=(self.lanes, 64), tasks=(self.tasks, 4096))

    def estimate(self, job: Job) -> float:
        return cost.overhead_seconds(job)

    def emit(self, job: Job, new_function: Callable[[], CpuFunction]) -> None:
        function = new_function()
        nest = axes.domain_nest(function.elements)
        lane_loop = axes.best_lane_loop(nest.loops, native_lanes(job), operations_per_element(job))
        sweep(
            function,
            nest.loops,
            lane_loop,
            self.lanes,
            self.tasks,
            lambda at: function.elements.finish(nest.subscripts(at)),
        )


@dataclass(frozen=True)
class Scan(Pointwise):
    """Runs along the summed axis, with the lanes across it."""

    name = "scan"

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is placement.Form.SCAN

    def estimate(self, job: Job) -> float:
        return cost.overhead_seconds(job) + cost.root_operations(job.sketch.roots[0]) / job.target.rates.operations

    def emit(self, job: Job, new_function: Callable[[], CpuFunction]) -> None:
        function = new_function()
        nest = axes.domain_nest(function.elements)
        across = [loop for loop in nest.loops if not loop.is_reduced]
        lane_loop = axes.best_lane_loop(across, native_lanes(job), operations_per_element(job))
        sweep(function, across, lane_loop, self.lanes, self.tasks, lambda row: scan_row(function, nest, row))
