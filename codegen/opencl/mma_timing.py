"""Prices work-groups that use tensor cores, in the manner and the cycles of `timing.py`."""

from __future__ import annotations

from math import hypot
from typing import NamedTuple

from sketchfuse.ir.index import ceiling_divide

from ..target.device import DeviceProfile
from . import timing
from .configs import WarpTiling
from .tensor_cores import FRAGMENT, WARP, WARP_GROUP, MatrixInstruction
from .timing import Needs, Problem, Work

FLOAT_BYTES = 4
SHARING_REGISTERS = 128
"""For each work-item, so that two groups of 256 fit a compute unit."""


class Costs(NamedTuple):
    """`python -m benchmarks.gpu_fit` fits these to synthetic layers."""

    # Cycles of a compute unit.
    mma: float = 2.81
    wgmma: float = 1.22
    """For 16 rows and 8 columns, one instruction deep."""
    local_cell: float = 0.131
    fetched_cell: float = 0.0985
    stored_byte: float = 0.0367
    issue: float = 0.957
    # Cycles of waiting.
    dependent_issue: float = 4.06
    wait: float = 1240.0
    barrier: float = 23.2
    wgmma_wait: float = 165.0
    start: float = 216.0
    ending: float = 177.0
    slicing: float = 200.0
    # Instructions of a work-item.
    per_copy: float = 6.73
    per_border_test: float = 6.62
    per_gather: float = 12.0
    per_step: float = 1.88
    per_result: float = 1.56
    per_operation: float = 0.689
    per_partial_sum: float = 1.55
    per_held: float = 0.0391
    per_tf32_fragment: float = 0.414
    # Seconds.
    launch: float = 2.87e-06
    stretch_step: float = 1.05e-06
    second_launch: float = 1.92e-06
    memory_share: float = 0.402
    """Of the time that the traffic would take alone."""


COSTS = Costs()


class Side(NamedTuple):
    """How an operand gets to local memory."""

    is_copy: bool
    piece: int = 1
    """Otherwise: how many elements a load fetches, and the operations on each."""
    operations: int = 0


class MmaProblem(NamedTuple):
    """All that the price of a config depends on."""

    sizes: Problem
    instruction: MatrixInstruction
    left: Side
    right: Side
    result_operations: int
    result_bytes: int
    """These two are for each element."""
    memory_seconds: float


def launch_seconds(device: DeviceProfile, costs: Costs) -> float:
    return costs.stretch_step if device.is_in_stretch else costs.launch


def fetching(side: Side, cells: int, tiling: WarpTiling, taps: int, costs: Costs) -> float:
    """A work-item's instructions for a block of so many cells."""
    border, cell = costs.per_border_test * (taps > 1), tiling.instruction.cell
    gathered = cell / side.piece * (costs.per_gather + border) + cell * (2 + costs.per_operation * side.operations)
    return ceiling_divide(cells, tiling.items) * (costs.per_copy + border if side.is_copy else gathered)


def step_work(
    tiling: WarpTiling, instructions: float, products: float, local_cells: float, fetched_cells: float, costs: Costs
) -> Work:
    """`instructions` are those of a work-item, and `products` the matrix instructions of all the warps."""
    units = (
        products * (costs.wgmma if tiling.wgmma else costs.mma),
        costs.local_cell * local_cells,
        costs.fetched_cell * fetched_cells,
        costs.issue * tiling.items / WARP * instructions,
    )
    waiting = costs.dependent_issue * instructions + costs.barrier + costs.wgmma_wait * tiling.wgmma
    return Work(sum(unit**3 for unit in units) ** (1 / 3), waiting)


def with_waits(step: Work, steps: int, buffers: int, is_copied: bool, costs: Costs) -> Work:
    """Of all the steps. Copies are on their way during several steps, and other loads during one."""
    waits = max(steps / (buffers - 1) if steps > buffers else 1, 0 if is_copied else steps)
    return Work(step.busy * steps, hypot(step.latency * steps, costs.wait * waits) + costs.start)


def ending_work(tiling: WarpTiling, results: int, operations: float, stored_bytes: float, costs: Costs) -> Work:
    """`results` are those of the whole group, and the next two are for each."""
    own = results / tiling.items
    instructions = own * (costs.per_result + costs.per_operation * operations)
    instructions += own * tiling.slices * costs.per_partial_sum * (tiling.slices > 1)
    busy = hypot(costs.issue * tiling.items / WARP * instructions, costs.stored_byte * results * stored_bytes)
    waiting = costs.ending * max(own / 32, 1) + costs.slicing * (tiling.slices > 1)
    return Work(busy, costs.dependent_issue * instructions + waiting)


def product_needs(tiling: WarpTiling) -> Needs:
    sums, local_bytes = tiling.warp_rows * tiling.warp_columns // WARP, tiling.local_elements * FLOAT_BYTES
    return Needs(tiling.items, min(sums + 64, timing.MOST_ITEM_REGISTERS), local_bytes)


def most_registers(device: DeviceProfile, needs: Needs) -> int:
    """Left to itself, the driver often takes a few more registers than two groups can have; 0 for no limit."""
    is_shared = timing.resident_groups(device, needs) * needs.items * SHARING_REGISTERS >= timing.REGISTERS
    is_near_limit = needs.registers > SHARING_REGISTERS * 3 / 4
    return SHARING_REGISTERS if is_shared and is_near_limit and not device.is_in_stretch else 0


def product_work(problem: MmaProblem, tiling: WarpTiling, splits: int = 1, costs: Costs = COSTS) -> Work:
    sizes, deep = problem.sizes, tiling.k0 * tiling.slices
    fragments, pairs = tiling.warp_rows // FRAGMENT, tiling.warp_columns // FRAGMENT
    steps = ceiling_divide(sizes.depth, splits * tiling.depth)
    # In cells. An instruction is two deep.
    lefts, rights = 2 * deep * tiling.rows, 2 * deep * tiling.columns
    loads = tiling.k0 * (fragments + (fragments * pairs / WARP_GROUP if tiling.wgmma else pairs))
    per_depth = 2 * fragments if tiling.wgmma else fragments + pairs + 2 * fragments * pairs
    fetches = fetching(problem.left, lefts, tiling, sizes.taps, costs)
    fetches += fetching(problem.right, rights, tiling, 1, costs)
    instructions = costs.per_step + tiling.k0 * per_depth + fetches
    filled = sizes.depth / (steps * splits * tiling.depth)
    fetched = (2 * deep * min(tiling.rows, sizes.rows) + rights) * filled
    products = deep * tiling.rows * tiling.columns / (FRAGMENT * 8)
    step = step_work(tiling, instructions, products, loads * tiling.items + lefts + rights, fetched, costs)
    work = with_waits(step, steps, tiling.buffers, problem.left.is_copy and problem.right.is_copy, costs)
    ending = (problem.result_operations, problem.result_bytes) if splits == 1 else (0, 2 * FLOAT_BYTES)
    return work + ending_work(tiling, tiling.rows * tiling.columns, *ending, costs)


def product_seconds(
    device: DeviceProfile, problem: MmaProblem, tiling: WarpTiling, splits: int, costs: Costs = COSTS
) -> float:
    sizes, work = problem.sizes, product_work(problem, tiling, splits, costs)
    groups = sizes.blocks(tiling.rows, tiling.columns) * splits
    seconds = timing.kernel_seconds(device, groups, product_needs(tiling), work)
    adding = costs.second_launch * len(sizes.columns) if splits > 1 else 0
    return hypot(seconds, costs.memory_share * problem.memory_seconds) + adding
