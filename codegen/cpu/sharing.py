"""Rows of a reduction that read the same elements of its largest tensor are summed side by side."""

from dataclasses import replace

from sketchfuse.ir import index

from ..kernels.accesses import Views, accesses_of
from ..target.cpu import CpuTarget
from ..tile.operations import Axis, Reduce
from .configs import Together

MOST_TOGETHER = 4


def with_shared_loads(operation: Reduce, views: Views, target: CpuTarget) -> Reduce:
    largest = max(accesses_of(operation, views), key=lambda access: access.size, default=None)
    lanes = operation.lanes
    if largest is None or lanes is None or operation.keeps:
        return operation
    for rows in range(MOST_TOGETHER, 1, -1):
        for axis in operation.axes:
            if axis.variable != lanes.variable and _is_shared(largest.address, axis, rows):
                # Along a row, the other rows' sums already keep the adders busy. Across, all must fit the registers.
                registers = 1 if operation.has_lanes_along_rows else target.registers // (2 * MOST_TOGETHER)
                most = target.lanes() * registers
                narrowed = replace(lanes, width=most) if lanes.width % most == 0 else lanes
                return replace(operation, lanes=narrowed, config=Together(axis.variable, rows))
    return operation


def _is_shared(address: index.Index, axis: Axis, rows: int) -> bool:
    extent = axis.variable.extent
    if not isinstance(extent, int) or extent % rows or axis.range.most < rows or not axis.is_aligned(rows):
        return False
    first = rows * index.variable("run", extent // rows)
    return len({index.substitute(address, {axis.variable: first + row}) for row in range(rows)}) == 1
