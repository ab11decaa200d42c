"""Prices the work of a work-group.

A GPU's compute unit is bound either by the instructions of all the groups that it is given, or by the latency of
one group, as often as groups must follow one another. Costs are in cycles of a unit that starts 128 operations in
each. They were fitted to an H100, and are scaled by the profile's rates for other devices.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import hypot
from typing import NamedTuple

from sketchfuse.ir import index
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.index import ceiling_divide

from ..schedule import Job
from ..target.device import DeviceProfile
from .configs import QUAD, GroupTiling
from .limits import dividing
from .tensor_cores import WARP

LANES = 128
SERIAL_STEP_SECONDS = 2e-8
"""What a step takes in a loop that too few work-items run to hide its latency."""
SLOWEST_CYCLE_SECONDS = 1.2e-9
REGISTERS = 65536
MOST_ITEM_REGISTERS = 255
"""Of a compute unit, and of one work-item."""
OTHER_REGISTERS = 40
"""What a work-item needs for addresses and counters."""
MOST_RESIDENT_ITEMS = 2048
MOST_RESIDENT_GROUPS = 32
LOCAL_MEMORY_PER_LIMIT = 6
"""A unit has this many times the local memory that one group may take, up to the next figure."""
MOST_LOCAL_BYTES = 224 << 10
BROKEN_STRETCH_SECONDS = 8e-6
"""What a kernel costs the host when it could have joined a stretch, but for the size of its groups."""

# Instructions of one work-item.
PER_LOAD = 14.0
PER_BORDER_TEST = 5.6
PER_CACHED_LOAD = 5.0
PER_STEP = 20.0
PER_ITEM = 4.9
PER_SUM = 0.25
PER_PARTIAL_SUM = 3.8
PER_STENCIL_TAP = 33.0

# Cycles.
ISSUE = 0.25
"""For one instruction of a warp, among many warps."""
DEPENDENT_ISSUE = 1.2
"""For one instruction of a warp that runs alone."""
LOCAL_READ = 0.92
STAGED_LOAD = 3.3
DIRECT_LOAD = 0.19
CACHE_LINE = 1.1
FETCHED_BYTE = 0.018
STORED_BYTE = 0.017
WAIT = 270.0
BARRIER = 300.0
DIRECT_WAIT = 1100.0
START = 2100.0
SECOND_LAUNCH = 0.9
TRANSFORM_LAUNCHES = 2.0
"""These two are in the profile's launch times."""

WAITS_PER_QUAD = 1.1

PER_MOBILE_LOAD = 8
"""An estimate, in instructions: a mobile GPU's cache gives about two bytes for each multiply-add."""
SLOW_LOCAL_MEMORY = 3
"""How much longer a staged kernel takes where local memory is ordinary memory."""


class Problem(NamedTuple):
    """All that the price of a product's config depends on, in a likely run."""

    groups: int
    rows: int
    columns: tuple[int, ...]
    """Of each sibling."""
    depth: int
    taps: int
    piece: int
    """How many elements of the left operand one load can fetch."""
    element_bytes: int

    @staticmethod
    def of(job: Job) -> Problem:
        products = [Product.of(root) for root in job.sketch.roots]
        first, columns = products[0], tuple(index.likely(product.columns) for product in products)
        groups, rows, depth = map(index.likely, (first.groups, first.rows, first.depth))
        return Problem(
            groups, rows, columns, depth, first.taps, dividing(QUAD, first.channels), first.dtype.arithmetic.size
        )

    def blocks(self, rows: int, columns: int) -> int:
        return self.groups * ceiling_divide(self.rows, rows) * sum(ceiling_divide(own, columns) for own in self.columns)


class Needs(NamedTuple):
    """What limits how many groups a unit holds at once."""

    items: int
    registers: float
    local_bytes: int


@dataclass(frozen=True)
class Work:
    """Cycles of one group: those for which it keeps the unit busy, and those that it takes alone."""

    busy: float = 0
    latency: float = 0

    def __add__(self, other: Work) -> Work:
        return Work(self.busy + other.busy, self.latency + other.latency)

    def __mul__(self, times: float) -> Work:
        return Work(self.busy * times, self.latency * times)


def instructions(items: int, count: float) -> Work:
    """For each work-item."""
    return Work(ISSUE * ceiling_divide(items, WARP) * count, DEPENDENT_ISSUE * count)


def stores(size: float) -> Work:
    """Of this many bytes."""
    return Work(STORED_BYTE * size)


def waits(loads: float = 0, barriers: float = 0) -> Work:
    return Work(0, WAIT * loads + BARRIER * barriers)


def dot_work(problem: Problem, tile: GroupTiling) -> Work:
    """Over all the depth, with at least one operand in local memory."""
    warps, depth, sums = ceiling_divide(tile.items, WARP), tile.depth, tile.m0 * tile.n0
    lefts, rights = _fetches(problem, tile)
    arithmetic = sums * tile.k0 + (PER_BORDER_TEST * max(lefts, 1) if problem.taps > 1 else 0)
    local_reads = tile.k0 * (tile.m0 + tile.n0 * tile.stages_right) / tile.width
    cached = 0 if tile.stages_right else tile.k0 * tile.vectors
    count = arithmetic + local_reads + PER_LOAD * (lefts + rights) + PER_CACHED_LOAD * cached + PER_STEP
    memory = warps * (LOCAL_READ * local_reads + STAGED_LOAD * (lefts + rights))
    fetched = (tile.rows * tile.stages_left + tile.columns) * depth * problem.element_bytes
    busy = hypot(ISSUE * warps * count, memory, FETCHED_BYTE * fetched)
    waiting = WAIT if tile.stages_right else WAIT * WAITS_PER_QUAD * tile.k0 / QUAD
    step = Work(busy, hypot(waiting, DEPENDENT_ISSUE * count) + BARRIER * tile.stages_right)
    return step * ceiling_divide(problem.depth, depth) + instructions(tile.items, _ending(tile))


def dot_registers(problem: Problem, tile: GroupTiling) -> float:
    lefts, rights = _fetches(problem, tile)
    return tile.m0 * tile.n0 + tile.width * (tile.m0 + rights) + (problem.piece + 2) * lefts + OTHER_REGISTERS


def staged_seconds(device: DeviceProfile, groups: int, needs: Needs, work: Work) -> float:
    """For a kernel that works through local memory."""
    starting = Work(ISSUE * ceiling_divide(needs.items, WARP) * PER_ITEM, START)
    seconds = kernel_seconds(device, groups, needs, work + starting)
    return seconds if device.fast_local_memory else SLOW_LOCAL_MEMORY * seconds


def tiled_seconds(device: DeviceProfile, problem: Problem, tile: GroupTiling, splits: int) -> float:
    part = problem._replace(depth=ceiling_divide(problem.depth, splits))
    work = dot_work(part, tile) + stores(tile.rows * tile.columns * problem.element_bytes * (3 if splits > 1 else 1))
    needs = Needs(tile.items, dot_registers(problem, tile), tile.local_elements * problem.element_bytes)
    adding = SECOND_LAUNCH * len(problem.columns) * device.rates.launch_seconds if splits > 1 else 0
    return staged_seconds(device, problem.blocks(tile.rows, tile.columns) * splits, needs, work) + adding


def direct_seconds(device: DeviceProfile, problem: Problem, tile: GroupTiling) -> float:
    if device.is_cpu:
        return _direct_seconds_on_cpu(device, problem, tile)
    k0, groups, steps = tile.k0, problem.blocks(tile.rows, tile.columns), ceiling_divide(problem.depth, tile.depth)
    lefts, rights = _direct_loads(problem, tile)
    warps, sums = ceiling_divide(tile.items, WARP), tile.m0 * tile.n0
    count = sums * k0 + 2 * rights + lefts * (2 + PER_BORDER_TEST * (problem.taps > 1)) + PER_STEP
    if not device.fast_local_memory:
        count += PER_MOBILE_LOAD * (lefts + rights)
    # A warp's load takes a turn for each cache line that it touches.
    slices = min(tile.slices, max(WARP // tile.column_items, 1))
    rows = min(tile.row_items, max(WARP // (tile.column_items * tile.slices), 1))
    lines = lefts * rows * ceiling_divide(slices, 8) + rights * slices
    fetched = (tile.rows + tile.columns) * k0 * tile.slices * problem.element_bytes
    memory = warps * (DIRECT_LOAD * (lefts + rights) + CACHE_LINE * lines)
    busy = steps * hypot(ISSUE * warps * count, memory, FETCHED_BYTE * fetched)
    busy += ISSUE * warps * (_ending(tile) + PER_ITEM) + STORED_BYTE * tile.rows * tile.columns * problem.element_bytes
    latency = steps * (DIRECT_WAIT * k0 / problem.piece + DEPENDENT_ISSUE * count) + START
    needs = Needs(tile.items, 2 * sums + OTHER_REGISTERS, tile.partial_elements * problem.element_bytes)
    return kernel_seconds(device, groups, needs, Work(busy, latency))


def _direct_seconds_on_cpu(device: DeviceProfile, problem: Problem, tile: GroupTiling) -> float:
    groups, steps = problem.blocks(tile.rows, tile.columns), ceiling_divide(problem.depth, tile.depth)
    lefts, rights = _direct_loads(problem, tile)
    # A multiply-add's latency needs eight sums in flight. Weights come from further away for the first row.
    step = tile.k0 * max(tile.m0 * tile.vectors, 8) + lefts * (4 if problem.taps > 1 else 1)
    step += tile.k0 * tile.m0 / 4 + rights * (0.25 + 0.5 / tile.row_items)
    return groups * (tile.items * steps * step + 500) * device.vector_lanes / device.rates.operations


def _direct_loads(problem: Problem, tile: GroupTiling) -> tuple[float, int]:
    """How many a work-item makes at each step, of the left and of the right operand."""
    return tile.k0 * tile.m0 / problem.piece, tile.k0 * tile.vectors


def kernel_seconds(device: DeviceProfile, groups: int, needs: Needs, work: Work) -> float:
    per_unit, cycle = ceiling_divide(groups, device.compute_units), cycle_seconds(device)
    # A narrower unit takes longer over its instructions, but waits no longer for memory.
    waves = ceiling_divide(per_unit, resident_groups(device, needs))
    seconds = hypot(per_unit * work.busy * cycle, waves * work.latency * min(cycle, SLOWEST_CYCLE_SECONDS))
    return seconds + (BROKEN_STRETCH_SECONDS if device.is_in_stretch and needs.items != device.stretch_items else 0)


def cycle_seconds(device: DeviceProfile) -> float:
    return LANES * device.compute_units / device.rates.operations


def resident_groups(device: DeviceProfile, needs: Needs) -> int:
    """On one compute unit."""
    if device.is_in_stretch and needs.items == device.stretch_items:
        return 1
    items, local_bytes = max(needs.items, WARP), LOCAL_MEMORY_PER_LIMIT * device.local_memory_bytes
    resident = min(
        int(REGISTERS // (min(needs.registers, MOST_ITEM_REGISTERS) * items)),
        MOST_RESIDENT_ITEMS // items,
        MOST_RESIDENT_GROUPS,
        min(local_bytes, MOST_LOCAL_BYTES) // needs.local_bytes if needs.local_bytes else MOST_RESIDENT_GROUPS,
    )
    return max(resident, 1)


def _fetches(problem: Problem, tile: GroupTiling) -> tuple[int, int]:
    """How many loads a work-item makes at each step, to stage the left and the right operand."""
    lefts = ceiling_divide(tile.rows * tile.depth, problem.piece * tile.items) if tile.stages_left else 0
    return lefts, ceiling_divide(tile.columns * tile.depth, tile.width * tile.items) if tile.stages_right else 0


def _ending(tile: GroupTiling) -> float:
    return tile.m0 * tile.n0 * (PER_SUM / tile.slices + (PER_PARTIAL_SUM if tile.slices > 1 else 0))
