"""The generic schedules: sketches with no root, and cumulative sums."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.index import Dimension, Index

from .. import cost
from ..kernels import axes
from ..kernels.scan import scan_row
from ..schedule import Job, within
from ..tir.vectors import lanes
from .limits import DeviceSchedule, dividing, profile, usual_group_size, vector_width

if TYPE_CHECKING:
    from ..tir.opencl.function import OpenClFunction

SERIAL_STEP_SECONDS = 2e-8
"""What a step takes in a loop that too few work-items run to hide its latency."""


@dataclass(frozen=True)
class Vectors:
    """Some loops as a flat range of vectors. No vector is partial: its width divides its loop."""

    loops: Sequence[axes.Loop]
    lane_loop: axes.Loop | None
    most_lanes: int

    @property
    def width(self) -> int:
        return (
            dividing(self.most_lanes, self.lane_loop.extent) if self.lane_loop in self.loops and self.lane_loop else 1
        )

    @property
    def counts(self) -> list[Dimension]:
        return [loop.extent // self.width if loop is self.lane_loop else loop.extent for loop in self.loops]

    @property
    def count(self) -> Dimension:
        return index.product(self.counts)

    def positions(self, function: OpenClFunction, number: Index) -> dict[axes.Loop, Index]:
        places = zip(self.loops, function.places(number, self.counts), strict=True)
        return {loop: at * self.width + lanes(self.width) if loop is self.lane_loop else at for loop, at in places}


@dataclass(frozen=True)
class Pointwise(DeviceSchedule):
    """A work-item computes one vector."""

    name = "pointwise"
    lanes: int
    group_size: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is placement.Form.MAP

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls(profile(job).vector_lanes, usual_group_size(job))]

    def check(self, job: Job) -> Verdict:
        return vector_width(self.name, "lanes", self.lanes) and within(self.name, group_size=(self.group_size, 4096))

    def work_items(self) -> int:
        return self.group_size

    def estimate(self, job: Job) -> float:
        return cost.overhead_seconds(job)

    def emit(self, job: Job, new_function: Callable[[], OpenClFunction]) -> None:
        function = new_function()
        nest = axes.domain_nest(function.elements)
        loops = [loop for loop in nest.loops if not loop.is_reduced]
        vectors = Vectors(loops, axes.best_lane_loop(loops, self.lanes, 1), self.lanes)
        number, is_needed = function.items(vectors.count, self.group_size)
        with function.code.when(is_needed):
            self._compute(function, nest, vectors.positions(function, number))

    def _compute(self, function: OpenClFunction, nest: axes.Nest, at: dict[axes.Loop, Index]) -> None:
        function.elements.finish(nest.subscripts(at))


@dataclass(frozen=True)
class Scan(Pointwise):
    """A work-item runs along the summed axis, with its lanes across it."""

    name = "scan"

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is placement.Form.SCAN

    def estimate(self, job: Job) -> float:
        (root,) = job.sketch.roots
        assert isinstance(root.operator, ops.CumulativeSum)
        return cost.overhead_seconds(job) + index.largest(root.output.shape[root.operator.axis]) * SERIAL_STEP_SECONDS

    def _compute(self, function: OpenClFunction, nest: axes.Nest, at: dict[axes.Loop, Index]) -> None:
        scan_row(function, nest, at)
