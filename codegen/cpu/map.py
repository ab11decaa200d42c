"""Configs and prices for sketches with no root, and for cumulative sums."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from sketchfuse.ir import index
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.horizontal import independent_parts
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.verdict import Verdict

from .. import cost
from ..kernels.map import map_grid, scan_grid
from ..kernels.nest import Vectors
from ..schedule import Job, Tensors, TileSchedule, within
from ..tile.operations import TileProgram
from .configs import MOST_LANES, MOST_TASKS, Tasks
from .loops import cpu, native_lanes
from .pricing import task_count

POINTS_IN_A_TASK = 8
"""So that tasks are nearly equal however the rows fall."""


def elements_of(job: Job) -> int:
    """Of its domain, or of all its parts' domains."""
    return sum(index.likely(placement.anchor(part).type.elements) for part in independent_parts(job.sketch))


def operations_per_element(job: Job) -> float:
    return (job.work.other + job.work.prologue) / elements_of(job)


@dataclass(frozen=True)
class Pointwise(TileSchedule):
    name = "pointwise"
    lanes: int
    tasks: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form in (Form.MAP, Form.HORIZONTAL)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls(2 * native_lanes(job), task_count(cpu(job), cost.overhead_seconds(job)))]

    def supports(self, job: Job) -> Verdict:
        return within(self.name, lanes=(self.lanes, MOST_LANES), tasks=(self.tasks, MOST_TASKS))

    def estimate(self, job: Job) -> float:
        return cost.overhead_seconds(job)

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        per_task = elements_of(job) // (self.lanes * self.tasks)
        per_point = max(per_task // POINTS_IN_A_TASK, min(per_task, POINTS_IN_A_TASK), 1)
        vectors = replace(self._vectors(job), per_point=per_point, shuffles=job.follows_layouts)
        return (replace(map_grid(job.sketch, tensors.views, vectors), config=Tasks(self.tasks)),)

    def _vectors(self, job: Job) -> Vectors:
        return Vectors(native_lanes(job), lambda _: self.lanes, operations=operations_per_element(job))


@dataclass(frozen=True)
class Scan(Pointwise):
    name = "scan"

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is Form.SCAN

    def estimate(self, job: Job) -> float:
        return cost.overhead_seconds(job) + cost.root_operations(job.sketch.roots[0]) / job.target.rates.operations

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        return (replace(scan_grid(job.sketch, tensors.views, self._vectors(job)), config=Tasks(self.tasks)),)
