"""The tiles of the output, and the register tiles, that are worth pricing for a pipeline on a CPU."""

import math
from collections.abc import Iterator

from sketchfuse.ir import index
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Region
from sketchfuse.ir.fusion.stencil import Stencil
from sketchfuse.ir.fusion.tiling import Tiling
from sketchfuse.ir.index import ceiling_divide, round_up

from .. import cost
from ..kernels.matrices import is_product
from ..kernels.tilings import (
    Roles,
    rows_and_columns,
    sizes_of,
)
from ..schedule import Job
from .loops import cpu, native_lanes
from .microkernels import micro_kernel
from .pipeline_pricing import without_overlap
from .pricing import seconds_of, task_count
from .register_tiles import TileShape, fitting_tiles, product_cycles
from .stencil import usual_tile

MOST_TILE_ROWS = 8
ROW_UNIT = 12
"""A multiple of the usual heights of register tiles."""


def usual_tiles(job: Job, roles: Roles) -> Iterator[tuple[int, ...]]:
    """Runs of whole lines, from long to short. Columns are cut too where rows are few, or weights many."""
    target, lanes, domain = cpu(job), native_lanes(job), job.stages[-1].domain
    extents = [index.likely(extent) for extent in domain]
    rows = [axis for axis in roles.rows if axis not in (*roles.channels, *roles.sides[1:])]
    fixed = math.prod(extents[axis] for axis in roles.single)
    weights = sum(root.inputs[1].type.largest_bytes for root in job.sketch.roots if len(root.inputs) > 1)
    work = seconds_of(target, sum(map(cost.root_operations, job.sketch.roots)) / (2 * lanes))
    tasks = task_count(target, work + cost.overhead_seconds(job))

    def size_for(axis: int, count: int, unit: int) -> int:
        """The least multiple of `unit` that cuts the axis into at most `count` blocks."""
        return ceiling_divide(extents[axis], count * unit) * unit

    for wanted in (1, 2, 4, *(target.most_cores * count // 2 for count in (1, 2, 4, 8, 32))):
        chosen, remaining = {}, ceiling_divide(max(wanted, 1), fixed)
        for axis in rows:
            unit = ROW_UNIT if axis == rows[-1] and not roles.sides and extents[axis] >= ROW_UNIT * remaining else 1
            if remaining > 1 or extents[axis] < roles.extents[axis]:
                chosen[axis] = size_for(axis, remaining, unit)
            remaining = ceiling_divide(remaining, extents[axis])
        blocks = fixed * math.prod(ceiling_divide(extents[axis], size) for axis, size in chosen.items())
        yield roles.sizes(chosen)
        if roles.columns and blocks < tasks and (weights > target.level2_bytes // 4 or remaining > 1):
            axis = roles.columns[-1]
            # Six vectors are whole panels of one, two or three.
            for unit in (6 * lanes, 2 * lanes):
                yield roles.sizes({**chosen, axis: size_for(axis, ceiling_divide(tasks, blocks), unit)})


def best_register_tile(job: Job, tiling: Tiling, region: Region) -> TileShape:
    """For a window, its pixels and lanes."""
    root, target = region.root, cpu(job)
    if not is_product(region):
        return TileShape(*usual_tile(target, Stencil.of(root)))
    width, sizes = native_lanes(job, root.output.dtype), sizes_of(tiling, region)
    new = without_overlap(tiling, region, sizes)
    rows, columns = rows_and_columns(region, (new if new.elements else sizes).box)
    fitting = fitting_tiles(target, width, micro_kernel(job, root))
    shapes = [tile.with_at_most(rows) for tile in fitting if tile.rows <= MOST_TILE_ROWS]
    # Where tiles cut the columns, each must start at a panel.
    span, narrowest = tiling.box(region)[Product.of(root).column_axis], TileShape(min(MOST_TILE_ROWS, rows), width)
    aligned = [tile for tile in (*shapes, narrowest) if span.is_fixed or span.most % tile.columns == 0]

    def cycles(tile: TileShape) -> float:
        return product_cycles(round_up(rows, tile.rows), columns, sizes.combined, tile, width)

    return min(aligned or shapes, key=cycles)
