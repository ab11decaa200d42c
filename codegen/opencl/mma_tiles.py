"""Searches for the best ways to divide one product among warps."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from sketchfuse.ir.index import ceiling_divide

from ..target.device import DeviceProfile
from . import mma_timing
from .configs import WarpTiling
from .mma_timing import FLOAT_BYTES, MmaProblem
from .tensor_cores import (
    FRAGMENT,
    WARP,
    WARP_GROUP,
    MatrixInstruction,
    twin_bytes,
)
from .timing import Problem

SHAPES_REFINED = 16
MOST_CELLS = 16
"""That one work-item fetches at each step."""
SPLITS = (1, 2, 3, 4, 6, 8)
WARP_TILES = ((16, 16), (16, 32), (32, 16), (16, 48), (32, 32), (16, 64), (32, 48), (32, 64), (64, 32), (64, 64))
WGMMA_TILES = (
    *((16, columns) for columns in (16, 32, 48, 64, 96, 128, 192, 256)),
    *((32, columns) for columns in (64, 96, 128)),
)
"""A warp's rows and columns."""
ROOMS_IN_KIB = (112, 224, 74, 55)
"""Of local memory, for a work-group that shares its compute unit with one other, with none, with two and with three."""


@lru_cache(maxsize=1024)
def best_configs(device: DeviceProfile, problem: MmaProblem) -> list[tuple[WarpTiling, int]]:
    """Each with the number of work-groups that share the depth, the cheapest first.

    Each shape is first priced with one depth of step and one number of buffers, and only the best few with others.
    """

    def price(config: tuple[WarpTiling, int]) -> float:
        return mma_timing.product_seconds(device, problem, *config)

    firsts = sorted(_first_configs(device, problem.sizes, problem.instruction, problem.right.is_copy), key=price)
    others = (other for first in firsts[:SHAPES_REFINED] for other in _steps(device, problem.sizes, *first))
    return [*sorted(others, key=price), *firsts[SHAPES_REFINED:]]


@lru_cache(maxsize=256)
def _first_configs(
    device: DeviceProfile, problem: Problem, instruction: MatrixInstruction, is_right_copied: bool
) -> list[tuple[WarpTiling, int]]:
    found: list[tuple[WarpTiling, int]] = []
    for shape in _usual_shapes(device, problem, instruction, is_right_copied):
        groups = problem.blocks(shape.rows, shape.columns)
        for splits in SPLITS:
            # The depth is split only so far as to give most compute units one work-group.
            if splits == 1 or device.compute_units / 2 < groups * splits <= device.compute_units:
                found += itertools.islice(_steps(device, problem, shape, splits), 1)
    return found


def _steps(device: DeviceProfile, problem: Problem, shape: WarpTiling, splits: int) -> Iterator[tuple[WarpTiling, int]]:
    """The shape with each useful depth of step and number of buffers."""
    for k0 in (4, 2, 1):
        depth = k0 * shape.slices * shape.instruction.depth
        steps = ceiling_divide(problem.depth, splits * depth)
        is_too_deep = (k0 > 1 and depth >= 2 * problem.depth) or (splits > 1 and steps < 2)
        if not is_too_deep and 2 * k0 * shape.slices * (shape.rows + shape.columns) <= MOST_CELLS * shape.items:
            tiling = replace(shape, k0=k0)
            yield from ((replace(tiling, buffers=count), splits) for count in _buffer_counts(device, tiling, steps))


def _usual_shapes(
    device: DeviceProfile, problem: Problem, instruction: MatrixInstruction, is_right_copied: bool
) -> Iterator[WarpTiling]:
    sizes = [device.stretch_items] if device.is_in_stretch else [128, 256]
    tiles = [(*tile, False) for tile in WARP_TILES]
    if device.has_wgmma and instruction.has_wgmma and is_right_copied:
        tiles += [(*tile, True) for tile in WGMMA_TILES]
    warps = (1, 2, 4, 8)
    for (rows, columns, wgmma), row_warps, column_warps, items in itertools.product(tiles, warps, warps, sizes):
        slices = items // (WARP * row_warps * column_warps)
        if slices == 0 or items > device.max_group_size or (wgmma and row_warps % WARP_GROUP):
            continue
        shape = WarpTiling(instruction, rows, columns, 1, row_warps, column_warps, slices, wgmma=wgmma)
        groups = problem.blocks(shape.rows, shape.columns)
        is_smallest = rows == columns == FRAGMENT and groups <= device.compute_units
        is_too_tall = _is_mostly_empty(shape.rows, problem.rows)
        is_too_large = is_too_tall or _is_mostly_empty(shape.columns, max(problem.columns))
        # Slices are for products that could not otherwise fill the device.
        is_too_fine = slices > 1 and (groups > 4 * device.compute_units or shape.depth >= 2 * problem.depth)
        if not is_too_fine and (is_smallest or not is_too_large):
            yield shape


def _is_mostly_empty(side: int, extent: int) -> bool:
    """No block can be smaller than one fragment."""
    return side > FRAGMENT and side >= 2 * extent


def _buffer_counts(device: DeviceProfile, tiling: WarpTiling, steps: int) -> list[int]:
    """As many as are useful and fit, in each of the usual amounts of local memory."""
    step_bytes = (tiling.rows + tiling.columns) * tiling.line_elements * FLOAT_BYTES
    limit = device.local_memory_bytes - twin_bytes(device, tiling.items)
    rooms = [limit] if device.is_in_stretch else [min(limit, room << 10) for room in ROOMS_IN_KIB]
    counts = (min(room // step_bytes, max(steps, 2), 6 if device.is_in_stretch else 4) for room in rooms)
    return [count for count in dict.fromkeys(counts) if count >= 2 and tiling.partial_elements * FLOAT_BYTES <= limit]
