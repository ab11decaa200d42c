"""Configs and prices for sketches with no root, and for cumulative sums."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.verdict import Verdict

from ..kernels.map import map_grid, scan_grid
from ..kernels.nest import Vectors
from ..schedule import Job, Tensors, within
from ..tile.operations import TileProgram
from .configs import Teams
from .limits import DeviceSchedule, dividing, overhead_seconds, usual_group_size, vector_lanes, vector_width
from .timing import SERIAL_STEP_SECONDS


def whole_vectors(lanes: int) -> Vectors:
    """No vector is partial: its width divides its loop."""
    return Vectors(lanes, partial(dividing, lanes))


@dataclass(frozen=True)
class Pointwise(DeviceSchedule):
    """A work-item computes one vector."""

    name = "pointwise"
    lanes: int
    group_size: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form in (Form.MAP, Form.HORIZONTAL)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls(vector_lanes(job), usual_group_size(job))]

    def check(self, job: Job) -> Verdict:
        return vector_width(self.name, "lanes", self.lanes) and within(self.name, group_size=(self.group_size, 4096))

    def work_items(self) -> int:
        return self.group_size

    def estimate(self, job: Job) -> float:
        return overhead_seconds(job)

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        # PoCL can store to a wild address if a part begins in the middle of a work-group.
        grid = map_grid(job.sketch, tensors.views, whole_vectors(self.lanes), self.group_size)
        return (replace(grid, config=Teams(1, self.group_size)),)


@dataclass(frozen=True)
class Scan(Pointwise):
    """A work-item runs along the summed axis, with its lanes across it."""

    name = "scan"

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is Form.SCAN

    def estimate(self, job: Job) -> float:
        (root,) = job.sketch.roots
        assert isinstance(root.operator, ops.CumulativeSum)
        return overhead_seconds(job) + index.likely(root.output.shape[root.operator.axis]) * SERIAL_STEP_SECONDS

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        grid = scan_grid(job.sketch, tensors.views, whole_vectors(self.lanes))
        return (replace(grid, config=Teams(1, self.group_size)),)
