"""What a pipeline takes on a CPU: its stages, what passes between them, and how its tiles divide among the cores."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from sketchfuse.ir import index
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Phase, Region
from sketchfuse.ir.fusion.stencil import Stencil
from sketchfuse.ir.fusion.thin import SumOfProducts, is_thin
from sketchfuse.ir.fusion.tiling import Tiling, count_of
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import ceiling_divide

from .. import cost
from ..kernels.holding import last_counter, memory_order, overlap
from ..kernels.matrices import is_product
from ..kernels.panels import is_packed
from ..kernels.tilings import (
    Sizes,
    blocks_of,
    elementwise_operations,
    partial_types,
    rows_and_columns,
    sizes_of,
)
from ..schedule import Job
from .loops import cpu, native_lanes
from .microkernels import micro_kernel
from .pricing import imbalance, seconds_of, with_streaming
from .reading import far_reads, gathering_seconds
from .register_tiles import (
    THIN_COPY_CYCLES,
    TileShape,
    product_cycles,
    spilling,
)
from .stencil import tap_seconds

INTERLEAVING = 1.04
"""Stages that take turns evict one another's weights, and restart the prefetcher. Apart, their products would also
have hidden some of the traffic that fusing saves."""
WEIGHT_OF_SMALLEST_RUN = 0.1
"""Tiles have one size, so at the low end of a range there may be too few for the cores."""


def pipeline_seconds(
    job: Job, tiling: Tiling, tile: Sequence[int], register_tiles: Mapping[Region, TileShape], transposed: bool
) -> float:
    """The last three are as in `Pipeline`."""
    target, tasks = cpu(job), tiling.likely_tiles
    # Along the lanes, a shorter last tile does no less work.
    longest = 1 if transposed else _longest_task(tiling, tile)
    busy = _busy_seconds(job, tiling, register_tiles, transposed) / longest + cost.traffic_seconds(job)
    fewest = tiling.splits * math.prod(max(index.bounds(count_of(counter))[0], 1) for counter in tiling.counters)
    idling = WEIGHT_OF_SMALLEST_RUN * max(imbalance(target, fewest) - imbalance(target, tasks), 0)
    # A few cores take all that main memory gives, so those that idle on a larger machine would not have helped.
    far = _main_memory_seconds(job)
    waiting = far * imbalance(replace(target, cores=target.priced_cores), tasks, longest)
    return _launch_seconds(job, tiling) + waiting + (busy - far) * (imbalance(target, tasks, longest) + idling)


def held_bytes(tiling: Tiling) -> int:
    """In scratch at one time."""
    total = 0
    for region in tiling.regions.regions:
        values = [*region.stage.held, *([region.root.output] if region.phase is Phase.CARRIED else [])]
        elements = math.prod(tiling.range_of(variable).most for variable in region.moving if variable)
        total += elements * sum(value.dtype.arithmetic.size for value in values)
    return total


def without_overlap(tiling: Tiling, region: Region, sizes: Sizes) -> Sizes:
    """What a task computes of a stage if it follows the one before it on the grid."""
    found = overlap(tiling, region, memory_order(tiling.regions.regions, region))
    if found is None:
        return sizes
    return replace(sizes, box=tuple(found.step if axis == found.axis else size for axis, size in enumerate(sizes.box)))


def _longest_task(tiling: Tiling, tile: Sequence[int]) -> float:
    """A whole tile against the mean, which the shorter tiles at the ends of axes bring down."""
    extents = map(index.likely, tiling.regions.regions[-1].stage.domain)
    return math.prod(
        min(size, extent) * ceiling_divide(extent, size) / extent for size, extent in zip(tile, extents, strict=True)
    )


def _busy_seconds(job: Job, tiling: Tiling, register_tiles: Mapping[Region, TileShape], transposed: bool) -> float:
    """As if every tile were whole, and without the first touch of each stored tensor."""
    target, tasks = cpu(job), tiling.likely_tiles
    rates, seconds, fetched, footprint = target.rates, 0.0, Counter[Value](), 0
    for region in tiling.regions.regions:
        whole = sizes_of(tiling, region)
        new = without_overlap(tiling, region, whole)
        tile_seconds = partial(_stage_seconds, job, tiling, region, register_tiles.get(region), transposed)
        if new == whole:
            starts, arithmetic = 0, tasks * tile_seconds(whole)
        else:
            # Each core's first task computes its overlap too, and so does each that starts a line of the grid.
            lines = tasks // index.likely(count_of(last_counter(tiling)))
            starts = min(target.priced_cores + lines - 1, tasks)
            arithmetic = starts * tile_seconds(whole) + (tasks - starts) * tile_seconds(new)
        seconds += _with_weights(job, tiling, region, arithmetic) if is_product(region) else arithmetic
        for value, size in far_reads(job, tiling, region, whole):
            fetched[value] += size * (tasks if new.elements else starts)
            footprint = max(footprint, size)
    again = sum(max(size - cost.touched_bytes(job, value), 0) for value, size in fetched.items())
    seconds += again / rates.bandwidth(target.priced_cores * footprint)
    # Held tiles cost nothing in the first-level cache. Beyond the second, they are also written back.
    held, (level2_bytes, level2_speed) = held_bytes(tiling), rates.caches[0]
    passing = tasks * tiling.likely_chunks * held / level2_speed if held > target.level1_bytes else 0
    working_set = target.priced_cores * 2 * held
    spilled = tasks * held / rates.bandwidth(working_set) if working_set > level2_bytes else 0
    return INTERLEAVING * seconds + passing + spilled


def _stage_seconds(
    job: Job, tiling: Tiling, region: Region, register_tile: TileShape | None, transposed: bool, sizes: Sizes
) -> float:
    """For one tile. A map or a reduction has no register tile."""
    target, root = cpu(job), region.stage.root
    rates = target.rates
    seconds = elementwise_operations(tiling, region, sizes, keeps_left=True) / rates.operations
    if sizes.elements == 0 or root is None:
        return seconds + sizes.turns * sizes.elements / rates.operations
    terms = sizes.turns * sizes.elements * sizes.combined
    if register_tile is None:
        return seconds + gathering_seconds(job, tiling, region, sizes) + _per_term(region) * terms / rates.operations
    if not is_product(region):
        return seconds + terms * tap_seconds(target, Stencil.of(root))
    return seconds + seconds_of(target, _dot_cycles(job, region, register_tile, transposed, sizes))


def _per_term(region: Region) -> float:
    """A reduction's load and addition. A thin product's addition is part of its multiply-add, and rows share loads."""
    return 0.5 if isinstance(region.root.operator, SumOfProducts) else 2


def _dot_cycles(job: Job, region: Region, tile: TileShape, transposed: bool, sizes: Sizes) -> float:
    root, (rows, columns) = region.root, rows_and_columns(region, sizes.box)
    if transposed:
        rows, columns = columns, rows
    width, kernel = native_lanes(job, root.output.dtype), micro_kernel(job, root)
    cycles = product_cycles(rows, columns, sizes.combined, tile, width) * sizes.turns * kernel.relative_time
    cycles *= spilling(cpu(job), width, kernel, tile.with_at_most(rows))
    if transposed:
        # An operand, or a result, is transposed element by element.
        cycles += columns * (rows if region.phase is Phase.CARRIED else sizes.combined)
    elif not is_packed(job, root):
        cycles += sizes.turns * columns * sizes.combined * (THIN_COPY_CYCLES if is_thin(root) else 0.5)
    return cycles


def _with_weights(job: Job, tiling: Tiling, region: Region, arithmetic: float) -> float:
    root, kernel = region.root, micro_kernel(job, region.root)
    if not root.inputs[1].is_constant and not kernel.blocks:
        return arithmetic
    column_blocks = blocks_of(tiling, region, [Product.of(root).column_axis])
    passes = blocks_of(tiling, region, range(len(region.at))) // column_blocks
    weights = int(index.likely(root.inputs[1].type.elements) * kernel.weight_bytes)
    return with_streaming(cpu(job), arithmetic, weights, passes, is_shared=passes > 1)


def _main_memory_seconds(job: Job) -> float:
    """For the tensors that no cache holds, but for weights."""
    tensors = (value for value in (*job.sketch.inputs, *job.sketch.outputs) if not value.is_constant)
    sizes = (cost.touched_bytes(job, value) for value in tensors)
    return sum(size for size in sizes if cost.is_far(job, size)) / job.target.rates.memory


def _launch_seconds(job: Job, tiling: Tiling) -> float:
    """With the combining of splits."""
    rates, partials = job.target.rates, partial_types(tiling)
    moved = sum(index.likely(tensor.elements) * tensor.dtype.size for tensor in partials)
    return rates.launch_seconds * (2 if partials else 1) + 2 * moved / rates.caches[1].bandwidth
