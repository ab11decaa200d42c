"""Searches for the best ways to divide one product among work-items."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ..target.device import DeviceProfile
from . import timing
from .configs import QUAD, GroupTiling
from .timing import Problem

CONFIGS_KEPT = 6
USUAL_STEP = 4
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
REGISTER_TILES = ((2, 4), (3, 4), (4, 4), (6, 4), (7, 4), (8, 4), (7, 8), (8, 8))
MOST_FETCHED = 48
"""Elements that one work-item holds on their way to local memory."""


def direct_width(device: DeviceProfile, n0: int, image: bool) -> int:
    """A pixel of an image holds four elements."""
    return min(n0, QUAD if image else device.vector_lanes)


@lru_cache(maxsize=1024)
def best_direct(
    device: DeviceProfile, problem: Problem, descriptor: tuple[int, int, int] | None, image: bool
) -> list[GroupTiling]:
    found = _direct(device, problem, descriptor, image)
    return sorted(found, key=lambda tiling: timing.direct_seconds(device, problem, tiling))[:CONFIGS_KEPT]


@lru_cache(maxsize=1024)
def best_staged(device: DeviceProfile, problem: Problem, most_splits: int) -> list[tuple[GroupTiling, int]]:
    """Each with the number of work-groups that share the depth."""
    found = ((tiling, splits) for tiling, splits in _staged(device, problem) if splits <= most_splits)
    return sorted(found, key=lambda config: timing.tiled_seconds(device, problem, *config))[:CONFIGS_KEPT]


def _direct(
    device: DeviceProfile, problem: Problem, descriptor: tuple[int, int, int] | None, image: bool
) -> Iterator[GroupTiling]:
    heights = [m0 for m0 in ((1, 2, 3, 4, 5, 6) if device.is_cpu else (1, 2, 4, 8)) if m0 <= problem.rows]
    breadths = [n0 for n0 in (1, 2, 4, 8, 16) if n0 < 2 * max(problem.columns) and n0 <= 2 * device.vector_lanes]
    breadths = [n0 for n0 in breadths if n0 >= QUAD] or ([QUAD] if image else breadths[-1:])
    tiles = [(m0, n0, USUAL_STEP) for m0, n0 in itertools.product(heights, breadths) if m0 * n0 <= device.accumulators]
    slicings = (1, 2, 4, 8, 16, 32, 64, 128) if device.fast_local_memory else (1,)
    # A CPU runs a group's items one after another, so a wide panel only spreads each one's weights over more lines.
    shapes = ((1, 2, 4), (1,)) if device.is_cpu else ((1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16))
    for m0, n0, k0 in [descriptor] if descriptor else tiles:
        for row_items, column_items, slices in itertools.product(*shapes, slicings):
            items = row_items * column_items * slices
            fills_stretch = device.is_in_stretch and items == device.stretch_items
            if (
                items <= min(device.max_group_size, 512)
                and (row_items == 1 or fills_stretch or m0 * row_items < 2 * problem.rows)
                and (column_items == 1 or fills_stretch or n0 * column_items < 2 * max(problem.columns))
                and (slices == 1 or k0 * slices <= problem.depth)
                and (slices == 1 or items * m0 * n0 * problem.element_bytes <= device.local_memory_bytes)
            ):
                yield GroupTiling(m0, n0, k0, row_items, column_items, slices, direct_width(device, n0, image))


def _staged(device: DeviceProfile, problem: Problem) -> Iterator[tuple[GroupTiling, int]]:
    shapes = [(m0, n0) for m0, n0 in REGISTER_TILES if m0 * n0 <= device.accumulators]
    room = device.local_memory_bytes // problem.element_bytes
    for (m0, n0), row_items, column_items in itertools.product(shapes, (2, 4, 8, 16, 32), (2, 4, 8, 16)):
        rows, columns = m0 * row_items, n0 * column_items
        if rows >= 2 * problem.rows or columns >= 2 * max(problem.columns):
            continue
        blocks = problem.blocks(rows, columns)
        for items, k0 in itertools.product((64, 128, 256, 512), (4, 8, 16, 32)):
            slices = items // (row_items * column_items)
            depth = k0 * slices
            if (
                items > device.max_group_size
                or not 8 <= depth < 2 * problem.depth
                or not 4 <= (rows + columns) * depth / items <= MOST_FETCHED
            ):
                continue
            shape = GroupTiling(m0, n0, k0, row_items, column_items, slices, stages_left=True, stages_right=True)
            copies = (2, 1) if depth < problem.depth else (1,)
            tilings = (replace(shape, buffers=buffers) for buffers in copies)
            tiling = next((tiling for tiling in tilings if tiling.local_elements <= room), None)
            if tiling is None:
                continue
            for splits in SPLITS:
                if splits > 1 and (blocks * splits > 4 * device.compute_units or 2 * depth * splits > problem.depth):
                    break
                yield tiling, splits
