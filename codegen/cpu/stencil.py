"""Configs and prices for pooling, LRN's window and depthwise convolution."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.stencil import Stencil
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import ceiling_divide

from .. import cost
from ..kernels.accesses import Views, best_lane_axis, in_memory_order
from ..kernels.stencil import is_one_stencil, pack_taps, slides_along, whole_window, window_accesses, window_grid
from ..schedule import Job, Tensors, TileSchedule, within
from ..target.cpu import CpuTarget
from ..tile.operations import Lanes, TileProgram, Window, lane_axis
from .configs import MOST_LANES, MOST_PIXELS, MOST_TASKS, Tasks
from .loops import cpu
from .pricing import task_count


@dataclass(frozen=True)
class SlidingWindow(TileSchedule):
    name = "window"
    pixels: int
    lanes: int
    tasks: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        return is_one_stencil(job)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        pixels, lanes = usual_tile(cpu(job), Stencil.of(job.sketch.roots[0]))
        return [cls(pixels, lanes, task_count(cpu(job), cls(pixels, lanes, 1).estimate(job)))]

    def supports(self, job: Job) -> Verdict:
        sizes = within(self.name, pixels=(self.pixels, MOST_PIXELS), lanes=(self.lanes, MOST_LANES))
        return sizes and within(self.name, tasks=(self.tasks, MOST_TASKS))

    def estimate(self, job: Job) -> float:
        stencil = Stencil.of(job.sketch.roots[0])
        operations = cost.root_operations(stencil.root)
        reads = operations / index.likely(stencil.operand.type.elements)
        shared = min(stencil.sliding.size[-1] / stencil.sliding.stride[-1], self.pixels) if stencil.operand.rank else 1
        return cost.overhead_seconds(job, max(reads / max(shared, 1), 1)) + tap_seconds(cpu(job), stencil) * operations

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        return pack_taps(builder, Stencil.of(job.sketch.roots[0]))

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        window = whole_window(job.sketch, tensors.weights)
        window = arranged(window, tensors.views, self.pixels, self.lanes)
        along = lane_axis(window.axes, window.lanes)
        inner = [axis for axis in window.axes if axis is along or axis.variable == window.run]
        sizes = {axis.variable: axis.range.most for axis in inner}
        # A small image has few lines, and a signal with one axis of time may have a single one. Tasks then share them.
        lines = math.prod(axis.range.likely for axis in window.axes if axis not in inner)
        if along and lines < 2 * self.tasks and lines % self.tasks:
            unit = window.pixels if window.run == along.variable else self.lanes
            pieces = ceiling_divide(2 * self.tasks, lines)
            sizes[along.variable] = ceiling_divide(along.range.likely, unit * pieces) * unit
        return (replace(window_grid(window, sizes), config=Tasks(self.tasks)),)


def usual_tile(target: CpuTarget, stencil: Stencil) -> tuple[int, int]:
    """Pixels that fill half the registers and nearly divide a line, and a register's lanes."""
    extent = index.likely(stencil.root.output.shape[stencil.moving[-1]]) if stencil.moving else 1
    return ceiling_divide(extent, ceiling_divide(extent, target.registers // 2)), target.lanes(stencil.operand.dtype)


def tap_seconds(target: CpuTarget, stencil: Stencil) -> float:
    """Loads compete with the arithmetic, and lanes that share a source channel are gathered."""
    return (1.6 if stencil.multiplier == 1 else 8) / target.rates.operations


def arranged(window: Window, views: Views, pixels: int, lanes: int) -> Window:
    """With its axes in the order of memory, its lanes along the best of them, and a run that the window moves along."""
    reads, others = window_accesses(window, views)
    axes, taps = in_memory_order(window.axes, others), math.prod(window.stencil.sliding.size)
    along = best_lane_axis(axes, [*reads * min(taps, 4), *others], lanes, taps)
    moving = [axis for axis in axes if slides_along(window, axis) and axis.range.most > 1]
    run = along if along in moving else next(reversed(moving), None)
    return replace(
        window,
        axes=axes,
        lanes=Lanes(along.variable, lanes) if along else None,
        run=run.variable if run else None,
        pixels=2 * lanes if run is along else pixels,
    )
