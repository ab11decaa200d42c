"""Configs and prices for pooling, LRN's window and depthwise convolution."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.stencil import Stencil
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value

from .. import cost
from ..kernels.accesses import Views, in_memory_order
from ..kernels.stencil import is_one_stencil, pack_taps, slides_along, whole_window, window_accesses, window_grid
from ..schedule import Job, Tensors, within
from ..tile.operations import TileProgram, Window
from .configs import Teams
from .limits import DeviceSchedule, filling_items, lanes_along, profile, usual_group_size, vector_width, with_overhead

INSTRUCTIONS_IN_A_WAIT = 300


@dataclass(frozen=True)
class SlidingWindow(DeviceSchedule):
    name = "window"
    pixels: int
    lanes: int
    group_size: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        return is_one_stencil(job)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        device = profile(job)
        if device.is_in_stretch:
            quickest_first = sorted(itertools.product((1, 2, 3, 4), (1, 2, 4)), key=lambda tile: _latency(job, *tile))
            tiles = quickest_first[:4]
        else:
            share = index.likely(job.sketch.roots[0].output.type.elements) / filling_items(device)
            # The largest tile that leaves enough work-items to fill the device comes first.
            tiles = [(4, device.vector_lanes), (2, device.vector_lanes), (2, 1), (1, 1)]
            tiles.sort(key=lambda tile: tile != (1, 1) and tile[0] * tile[1] > share)
        return [cls(*tile, usual_group_size(job)) for tile in tiles]

    def check(self, job: Job) -> Verdict:
        sizes = within(self.name, pixels=(self.pixels, 16), group_size=(self.group_size, 4096))
        return sizes and vector_width(self.name, "lanes", self.lanes)

    def work_items(self) -> int:
        return self.group_size

    def estimate(self, job: Job) -> float:
        stencil = Stencil.of(job.sketch.roots[0])
        operations = cost.root_operations(stencil.root)
        rereads = max(operations / index.likely(stencil.operand.type.elements) / 2, 1)
        # Each multiply-add comes with a load and a test of the border.
        return with_overhead(job, 8 * operations / job.target.rates.operations, rereads)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        return pack_taps(builder, Stencil.of(job.sketch.roots[0]))

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        window = whole_window(job.sketch, tensors.weights)
        window = arranged(window, tensors.views, self.lanes)
        runs = [axis for axis in window.axes[:-1] if slides_along(window, axis)]
        sizes = {window.lanes.variable: window.lanes.width} if window.lanes else {}
        if runs:
            window = replace(window, run=runs[-1].variable, pixels=min(self.pixels, runs[-1].range.most))
            sizes[runs[-1].variable] = window.pixels
        return (replace(window_grid(window, sizes), config=Teams(1, self.group_size)),)


def _latency(job: Job, pixels: int, lanes: int) -> float:
    """Roughly the instructions that a work-item runs in a stretch, where work-groups take turns."""
    stencil = Stencil.of(job.sketch.roots[0])
    shape, size = [index.likely(extent) for extent in stencil.root.output.shape], stencil.sliding.size
    if not shape or shape[min(1, len(shape) - 1)] % lanes:
        return math.inf
    items = math.prod(shape[:-1]) * math.ceil(shape[-1] / pixels) / lanes
    loads = math.prod(size[:-1]) * (size[-1] + (pixels - 1) * stencil.sliding.stride[-1])
    instructions = loads * (3 + 2 * lanes) + math.prod(size) * (1 + lanes + pixels * lanes)
    return math.ceil(items / filling_items(profile(job))) * (instructions + INSTRUCTIONS_IN_A_WAIT)


def arranged(window: Window, views: Views, lanes: int) -> Window:
    """With its axes as they lie in the largest tensor that it reads, and lanes along the innermost unless it slides."""
    reads, _ = window_accesses(window, views)
    axes = in_memory_order(window.axes, reads)
    has_lanes = axes and not slides_along(window, axes[-1])
    return replace(window, axes=axes, lanes=lanes_along(axes[-1], lanes) if has_lanes else None)
