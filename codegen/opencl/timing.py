"""Prices kernels that multiply matrices.

A GPU's compute unit is bound either by the instructions of all the groups that it is given, or by the latency of
one group, as often as groups must follow one another. Costs are in cycles of a unit that starts 128 operations in
each. They were fitted to an H100, and are scaled by the profile's rates for other devices.
"""

from math import hypot
from typing import NamedTuple

from ..target.device import DeviceProfile
from .multiplier import Tile
from .products import Problem

LANES = 128
WARP = 32
SLOWEST_CYCLE_SECONDS = 1.2e-9
REGISTERS = 65536
MOST_RESIDENT_ITEMS = 2048
MOST_RESIDENT_GROUPS = 32
LOCAL_MEMORY_PER_LIMIT = 6
"""A unit has this many times the local memory that one group may take."""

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

WAITS_PER_PANEL = 9.2
WAITS_PER_QUAD = 1.1

PER_MOBILE_LOAD = 8
"""An estimate, in instructions: a mobile GPU's cache gives about two bytes for each multiply-add."""
SLOW_LOCAL_MEMORY = 3
"""How much longer a staged kernel takes where local memory is ordinary memory."""


class Needs(NamedTuple):
    """What limits how many groups a unit holds at once."""

    items: int
    registers: float
    local_bytes: int


class Step(NamedTuple):
    """What one work-item does between two fetches of operands."""

    arithmetic: float
    local_reads: float
    loads: float
    fetched_bytes: float
    """By the whole group."""
    waits: float = 1


def _seconds(device: DeviceProfile, groups: int, needs: Needs, busy: float, latency: float) -> float:
    each = -(-groups // device.compute_units)
    items = max(needs.items, WARP)
    resident = min(
        REGISTERS // (min(needs.registers, 255) * items),
        MOST_RESIDENT_ITEMS // items,
        MOST_RESIDENT_GROUPS,
        LOCAL_MEMORY_PER_LIMIT * device.local_memory_bytes // needs.local_bytes if needs.local_bytes else each,
    )
    cycle = LANES * device.compute_units / device.rates.operations
    # A narrower unit takes longer over its instructions, but waits no longer for memory.
    return hypot(each * busy * cycle, -(-each // max(resident, 1)) * latency * min(cycle, SLOWEST_CYCLE_SECONDS))


def staged_seconds(
    device: DeviceProfile, groups: int, needs: Needs, steps: int, step: Step, once: float = 0, stored_bytes: float = 0
) -> float:
    """For a kernel that brings its operands to local memory. `once` is a work-item's instructions outside the steps."""
    warps = -(-needs.items // WARP)
    instructions = step.arithmetic + step.local_reads + PER_LOAD * step.loads + PER_STEP
    memory = warps * (LOCAL_READ * step.local_reads + STAGED_LOAD * step.loads)
    busy = steps * hypot(ISSUE * warps * instructions, memory, FETCHED_BYTE * step.fetched_bytes)
    busy += ISSUE * warps * (once + PER_ITEM) + STORED_BYTE * stored_bytes
    latency = steps * (hypot(step.waits * WAIT, DEPENDENT_ISSUE * instructions) + BARRIER)
    seconds = _seconds(device, groups, needs, busy, latency + START + DEPENDENT_ISSUE * once)
    return seconds if device.fast_local_memory else SLOW_LOCAL_MEMORY * seconds


def _ending(tile: Tile) -> float:
    return tile.m0 * tile.n0 * (PER_SUM / tile.slices + (PER_PARTIAL_SUM if tile.slices > 1 else 0))


def _tiled_step(problem: Problem, tile: Tile, k0: int) -> tuple[Step, float]:
    """And the registers that it needs."""
    depth, sums = k0 * tile.slices, tile.m0 * tile.n0
    lefts, rights = (
        -(-count * depth // tile.items) for count in (tile.rows / problem.piece, tile.columns / tile.width)
    )
    step = Step(
        arithmetic=sums * k0 + (PER_BORDER_TEST * lefts if problem.taps > 1 else 0),
        local_reads=k0 * (tile.m0 + tile.n0) / tile.width,
        loads=lefts + rights,
        fetched_bytes=(tile.rows + tile.columns) * depth * problem.element_bytes,
    )
    return step, sums + tile.width * (tile.m0 + rights) + (problem.piece + 2) * lefts + 40


def tiled_seconds(
    device: DeviceProfile, problem: Problem, tile: Tile, k0: int, local_bytes: int, splits: int, taps: int = 0
) -> float:
    """`taps` counts the vectors that a following stencil reads from a group's results."""
    step, registers = _tiled_step(problem, tile, k0)
    groups, steps = problem.blocks(tile.rows, tile.columns) * splits, -(-problem.depth // (k0 * tile.slices * splits))
    once = _ending(tile) + PER_STENCIL_TAP * taps / tile.items
    stored = 0 if taps else tile.rows * tile.columns * problem.element_bytes * (3 if splits > 1 else 1)
    seconds = staged_seconds(device, groups, Needs(tile.items, registers, local_bytes), steps, step, once, stored)
    return seconds + (SECOND_LAUNCH * device.rates.launch_seconds if splits > 1 else 0)


def expansion_seconds(
    device: DeviceProfile, problem: Problem, tile: Tile, k0: int, local_bytes: int, taps: int, last: Tile
) -> float:
    """A group takes the first product's panels in turn, and adds each one's share to its tile of the `last`."""
    step, registers = _tiled_step(problem, tile, k0)
    panels, steps = problem.columns[0] // tile.columns, -(-problem.depth // (k0 * tile.slices))
    adding = tile.columns * (last.m0 * last.n0 + last.m0 / tile.width + PER_CACHED_LOAD * last.vectors)
    between = _ending(tile) + PER_STENCIL_TAP * taps / tile.items + adding
    step = step._replace(
        arithmetic=step.arithmetic + between / steps,
        fetched_bytes=step.fetched_bytes + tile.columns * last.columns * problem.element_bytes / steps,
        waits=1 + (WAITS_PER_PANEL + WAITS_PER_QUAD * tile.columns / tile.width) / steps,
    )
    needs = Needs(tile.items, registers + last.m0 * last.n0, local_bytes)
    return staged_seconds(device, -(-problem.rows // tile.rows), needs, panels * steps, step, _ending(last))


def direct_seconds(device: DeviceProfile, problem: Problem, tile: Tile, k0: int) -> float:
    groups, steps = problem.blocks(tile.rows, tile.columns), -(-problem.depth // (k0 * tile.slices))
    lefts, rights = k0 * tile.m0 / problem.piece, k0 * tile.vectors
    if device.is_cpu:
        # A multiply-add's latency needs eight sums in flight. Weights come from further away for the first row.
        step = k0 * max(tile.m0 * tile.vectors, 8) + lefts * (4 if problem.taps > 1 else 1)
        step += k0 * tile.m0 / 4 + rights * (0.25 + 0.5 / tile.row_items)
        return groups * (tile.items * steps * step + 500) * device.vector_lanes / device.rates.operations
    warps, sums = -(-tile.items // WARP), tile.m0 * tile.n0
    instructions = sums * k0 + 2 * rights + lefts * (2 + PER_BORDER_TEST * (problem.taps > 1)) + PER_STEP
    if not device.fast_local_memory:
        instructions += PER_MOBILE_LOAD * (lefts + rights)
    # A warp's load takes a turn for each cache line that it touches.
    slices = min(tile.slices, max(WARP // tile.column_items, 1))
    rows = min(tile.row_items, max(WARP // (tile.column_items * tile.slices), 1))
    lines = lefts * rows * -(-slices // 8) + rights * slices
    fetched = (tile.rows + tile.columns) * k0 * tile.slices * problem.element_bytes
    memory = warps * (DIRECT_LOAD * (lefts + rights) + CACHE_LINE * lines)
    busy = steps * hypot(ISSUE * warps * instructions, memory, FETCHED_BYTE * fetched)
    busy += ISSUE * warps * (_ending(tile) + PER_ITEM) + STORED_BYTE * tile.rows * tile.columns * problem.element_bytes
    latency = steps * (DIRECT_WAIT * k0 / problem.piece + DEPENDENT_ISSUE * instructions) + START
    needs = Needs(tile.items, 2 * sums + 40, tile.partial_elements * problem.element_bytes)
    return _seconds(device, groups, needs, busy, latency)
