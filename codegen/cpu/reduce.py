"""Configs and prices for reductions over the same rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from sketchfuse.ir import index
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.tiling import count_of
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.index import ceiling_divide
from sketchfuse.ir.types import TensorType

from .. import cost
from ..kernels.nest import Sweep, Vectors
from ..kernels.reduce import most_splits, partial_types, reduce_grids, rows_and_length
from ..schedule import Job, Tensors, TileSchedule, within
from ..tile.operations import TileProgram, volume
from .configs import MOST_LANES, MOST_TASKS, Tasks
from .loops import cpu, native_lanes
from .map import operations_per_element
from .pricing import task_count

SHORTEST_SPLIT_ROW = 1024


@dataclass(frozen=True)
class Rows(TileSchedule):
    """The lanes lie along a row or across several, whichever memory favours."""

    name = "rows"
    lanes: int
    """Several registers' worth, so that additions need not wait for one another."""
    tasks: int
    splits: int = 1
    """Into how many parts each row is cut, unless the layout turns out to give every task rows that fit its cache."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is Form.ROWS

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        target, (rows, length) = cpu(job), rows_and_length(job.sketch)
        lanes, tasks = min(4 * native_lanes(job), MOST_LANES), task_count(target, cost.overhead_seconds(job))
        # Layouts are not settled yet. If the lanes come to lie across the rows, a point takes that many of them.
        points = ceiling_divide(rows, lanes)
        is_split = points < target.most_cores and length >= SHORTEST_SPLIT_ROW and tasks > points
        is_kept_in_cache = len(job.sketch.roots) > 1 and rows >= tasks and 4 * length * lanes <= target.level2_bytes
        return [cls(lanes, tasks, tasks if is_split and not is_kept_in_cache else 1)]

    def supports(self, job: Job) -> Verdict:
        sizes = within(self.name, lanes=(self.lanes, MOST_LANES), tasks=(self.tasks, MOST_TASKS))
        return sizes and within(self.name, splits=(self.splits, most_splits(job.sketch)))

    def estimate(self, job: Job) -> float:
        rates, roots = job.target.rates, job.sketch.roots
        launches = len(roots) * rates.launch_seconds if self.splits > 1 else 0
        return cost.overhead_seconds(job) + 2 * sum(map(cost.root_operations, roots)) / rates.operations + launches

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return partial_types(job.sketch, self.splits)

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        operations = operations_per_element(job) + len(job.sketch.roots)
        vectors = Vectors(native_lanes(job), lambda _: self.lanes, operations=operations, shuffles=job.follows_layouts)
        level2 = cpu(job).level2_bytes

        def needs_split(loops: Sweep) -> bool:
            points = math.prod(index.likely(count_of(counter)) for counter in loops.counters)
            is_read_again = len(job.sketch.roots) > 1 and 4 * volume((*loops.axes, *loops.over)) > level2
            return points < self.tasks or is_read_again

        grids = reduce_grids(job.sketch, tensors.views, vectors, tensors.temporaries, level2 // 4, needs_split)
        return tuple(replace(grid, config=Tasks(self.tasks)) for grid in grids)
