"""What a pipeline pays for reading stored tensors, beyond touching each of them once."""

import math
from collections.abc import Iterator
from functools import lru_cache

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.regions import Region
from sketchfuse.ir.fusion.tiling import Tiling
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Variable
from sketchfuse.ir.ops.components.index_maps import Subscripts

from ..kernels.accesses import LANE_BY_LANE, filled_lanes
from ..kernels.matrices import is_product
from ..kernels.tilings import Sizes, rows_and_columns
from ..schedule import Job
from ..view import channels_last, strides_in_order
from .loops import cpu, native_lanes
from .pricing import seconds_of


def gathering_seconds(job: Job, tiling: Tiling, region: Region, sizes: Sizes) -> float:
    """For one tile of a reduction, whose lanes are half empty or else are filled one by one."""
    largest = max(_reads(job, region), key=lambda read: index.likely(read[0].type.elements), default=None)
    if largest is None or region.stage.root is None:
        return 0
    (value, at), lanes = largest, native_lanes(job)
    order = channels_last(value.rank) if value in job.channels_last else range(value.rank)
    address = index.dot(at, strides_in_order(value.shape, order))
    own = [variable for variable in (*region.moving, *region.over) if variable]
    runs = [tiling.range_of(variable).likely for variable in own if index.stride(address, index.of(variable)) in (0, 1)]
    operations = region.stage.prologue_operations[0] + 2
    idle = [operations * (1 / filled_lanes(run, lanes) - 1 / lanes) / 2 for run in runs]
    return seconds_of(cpu(job), sizes.turns * sizes.elements * sizes.combined * min([LANE_BY_LANE, *idle]))


def far_reads(job: Job, tiling: Tiling, region: Region, sizes: Sizes) -> Iterator[tuple[Value, int]]:
    """The inputs of which one tile of a stage reads more than its cache keeps, and how many bytes that is."""
    found = []
    if is_product(region):
        right = region.root.inputs[1]
        _, columns = rows_and_columns(region, sizes.box)
        elements = columns * sizes.combined * sizes.turns
        sources = region.stage.sketch.part([right]).inputs or (right,)
        found += [(value, elements) for value in sources if value in job.sketch.inputs and not value.is_constant]
    for value, at in _reads(job, region):
        moves = any(tiling.regions.stream in index.leaves(subscript) for subscript in at)
        spans = map(min, map(tiling.length_of, at), map(index.likely, value.shape))
        found.append((value, math.prod(spans) * (sizes.turns if moves else 1)))
    for value, elements in found:
        if (size := min(elements, index.likely(value.type.elements)) * value.dtype.size) > cpu(job).level2_bytes:
            yield value, size


@lru_cache(maxsize=256)
def _reads(job: Job, region: Region) -> list[tuple[Value, Subscripts]]:
    """Of stored tensors, by a reduction or a map."""
    stage = region.stage
    if stage.root and not isinstance(stage.root.operator, ops.Reduce):
        return []
    wanted = [(stage.root.inputs[0], region.operand_at)] if stage.root else [(stage.sketch.outputs[0], region.at)]
    return [
        (value, at)
        for value, at in placement.pulls(stage.sketch, wanted)
        if value in job.sketch.inputs and not any(map(_is_data, at))
    ]


def _is_data(subscript: index.Index) -> bool:
    return any(isinstance(leaf, Variable) and leaf.name == placement.DATA_POSITION for leaf in index.leaves(subscript))
