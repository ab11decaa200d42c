"""Configs and prices for reductions over the same rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.types import TensorType

from .. import cost
from ..kernels.reduce import most_splits, partial_types, reduce_grids, rows_and_length
from ..schedule import Job, Tensors, within
from ..tile.operations import Grid, Map, Reduce, TileProgram, operations
from .configs import QUAD, Teams
from .limits import (
    DeviceSchedule,
    dividing,
    filling_items,
    is_power_of_two,
    overhead_seconds,
    power_of_two,
    profile,
    usual_group_size,
    vector_lanes,
    vector_width,
)
from .map import whole_vectors
from .timing import SERIAL_STEP_SECONDS

SHORTEST_SPLIT_SHARE = 64
"""Of a row, for each work-item."""
VECTORS_KEPT = 4
"""Of a row, in the registers of each work-item."""


@dataclass(frozen=True)
class Rows(DeviceSchedule):
    """A team of work-items takes a row, or a vector of rows, and combines its results in local memory."""

    name = "rows"
    lanes: int
    team: int
    teams: int
    """In one work-group."""
    splits: int = 1
    """Into how many parts each row is cut, each with a team of its own."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is Form.ROWS

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        device, (rows, length) = profile(job), rows_and_length(job.sketch)
        width, usual = vector_lanes(job), usual_group_size(job)
        # Teams are large enough to fill the device, and for their loads to be neighbours, if rows are that long.
        wanted = max(filling_items(device) / rows, 16 if device.fast_local_memory else 1)
        team = 1 if device.is_cpu else power_of_two(min(wanted, length / 3, device.max_group_size, 256))
        root = job.sketch.roots[0]
        if device.compute_capability and root.output.shape[-1] != root.inputs[0].shape[-1]:
            # Shuffles make a small team cheap, and a few vectors stay in registers from one pass to the next.
            vectors = length / dividing(width, root.inputs[0].shape[-1])
            enough = 2 * power_of_two(max(vectors - 1, 1) / VECTORS_KEPT)
            team = power_of_two(min(max(filling_items(device) / rows, enough), 2 * vectors - 1, usual))
            return [cls(width, team, usual // team, splits) for splits in _splits(wanted, team, length)]
        found = [cls(width, size, max(usual // size, 1)) for size in dict.fromkeys((team, 1))]
        split = [replace(found[0], splits=splits) for splits in _splits(wanted, team, length)[1:]]
        return found if device.is_cpu else found + split

    def check(self, job: Job) -> Verdict:
        if not is_power_of_two(self.team):
            return Verdict(self.name, "team must be a power of two")
        sizes = within(self.name, team=(self.team, 4096), teams=(self.teams, 4096))
        sizes = sizes and within(self.name, splits=(self.splits, most_splits(job.sketch)))
        return sizes and vector_width(self.name, "lanes", self.lanes)

    def work_items(self) -> int:
        return self.team * self.teams

    def local_bytes(self, job: Job) -> int:
        types = {root.output.dtype.arithmetic for root in job.sketch.roots}
        # At most a vector for each work-item, rounded up to quads.
        elements = self.work_items() * self.lanes + QUAD - 1
        return sum(dtype.size * elements for dtype in types) if self.team > 1 else 0

    def estimate(self, job: Job) -> float:
        rates, roots, (_, length) = profile(job).rates, job.sketch.roots, rows_and_length(job.sketch)
        # Each pass computes its operand afresh: a device has arithmetic to spare, and few registers.
        arithmetic = len(roots) * (2 * cost.root_operations(roots[0]) + job.work.other / 2)
        waiting = 0 if profile(job).is_cpu else len(roots) * length / (self.team * self.splits) * SERIAL_STEP_SECONDS
        launches = len(roots) * rates.launch_seconds if self.splits > 1 else 0
        return overhead_seconds(job) + arithmetic / rates.operations + waiting + launches

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return partial_types(job.sketch, self.splits)

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        grids = reduce_grids(job.sketch, tensors.views, whole_vectors(self.lanes), tensors.temporaries)
        return tuple(replace(grid, config=Teams(self.team, self.teams, _has_lanes_across(grid))) for grid in grids)


def _splits(wanted: float, team: int, length: int) -> list[int]:
    """1, and then how many teams would give each row the work-items that it wants."""
    return sorted({1, power_of_two(min(wanted / team, length / (team * SHORTEST_SPLIT_SHARE)))})


def _has_lanes_across(grid: Grid) -> bool:
    """A point has axes of its own only where it takes a vector of rows."""
    first = next(operations(grid.body), None)
    return isinstance(first, Map | Reduce) and bool(first.axes)
