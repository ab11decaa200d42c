"""The tiles that a pipeline holds between its stages: how they lie, and what neighbours on the grid share of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from sketchfuse.ir import index
from sketchfuse.ir.fusion.masks import mask_of
from sketchfuse.ir.fusion.regions import Phase, Region, Regions
from sketchfuse.ir.fusion.stencil import is_stencil
from sketchfuse.ir.fusion.tiling import Tiling
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ..tile.operations import Place, Tile
from ..view import channels_last
from .matrices import is_product, row_axes
from .tilings import is_sliding

SLACK = 8
"""The most elements by which a device pads a tile or its rows."""


@dataclass(frozen=True)
class Style:
    """What a target settles about a pipeline before its operations are written."""

    pitch: Callable[[int, bool], int]
    """The room for a tile's innermost axis, given its length and whether a product or a reduction reads the tile."""
    transposed: bool = False
    """Whether products swap their rows and columns, and tiles their last two axes."""
    reuses_overlap: bool = False
    """Whether a team keeps what its last point computed, where the next one needs it too."""
    carries_in_registers: bool = False
    skips: bool = False
    """Whether chunks that a mask hides are left out."""
    planar: bool = False
    """Whether tiles of images have their lines innermost, and not their channels."""
    place: Place = Place.SCRATCH
    """Of the tiles that pass from stage to stage."""


@dataclass(frozen=True)
class Overlap:
    """Of a stage's box with the one before it on the grid."""

    axis: int
    step: int
    """By how much the box advances along that axis; 0 if it does not move at all."""


def held_tile(
    tiling: Tiling, style: Style, region: Region, name: str, dtype: DType, value: Value | None = None
) -> Tile:
    """Scratch for a stage's box."""
    regions, box = tiling.regions.regions, tiling.box(region)
    readers = [other for other in regions if value in other.stage.sketch.inputs]
    is_read_by_rows = any(not other.stage.root or not is_stencil(other.stage.root) for other in readers)
    strides, stride, padded = [0] * len(box), 1, 0
    for axis in reversed(memory_order(regions, region, style.transposed, style.planar)):
        if box[axis].most > 1:
            strides[axis] = stride
            if padded:
                stride *= box[axis].most
            else:
                has_rows = math.prod(own.most for own in box) > box[axis].most
                stride = padded = style.pitch(box[axis].most, is_read_by_rows and has_rows)
    extents, origin = tuple(own.most for own in box), tuple(own.start for own in box)
    return Tile(name, dtype.arithmetic, extents, style.place, tuple(strides), origin, padded=padded)


def bookkeeping_bytes(tiling: Tiling, members: int, skips: bool) -> int:
    """A bound on the scratch that skipping and the combining of splits take, for a team of this many members."""
    mask = mask_of(tiling.regions) if skips else None
    elements = math.prod(tiling.range_of(row).most for row in mask.rows) + members + SLACK if mask else 0
    for region in tiling.regions.regions:
        if tiling.splits > 1 and region.phase is Phase.CARRIED and is_product(region):
            # Its total, and what that has rounded away, are then no longer in registers.
            elements += 2 * math.prod(own.most + SLACK * (own.most > 1) for own in tiling.box(region))
    sizes = (region.root.output.dtype.arithmetic.size for region in tiling.regions.regions if region.stage.root)
    return elements * max(sizes) if elements else 0


@lru_cache(maxsize=64)
def grid_order(regions: Regions) -> list[int]:
    """The output's axes, outermost first. One that fewer stages move with goes further in, where they can be reused."""

    def stages_moving(axis: int) -> int:
        own = index.leaves(regions.axes[axis])
        return sum(any(own & regions.sources(subscript) for subscript in region.at) for region in regions.regions)

    order = memory_order(regions.regions, regions.regions[-1])
    is_spatial = any(is_sliding(region) for region in regions.regions)
    # Bands of an image overlap, so there the channels go outside them.
    return sorted(range(len(order)) if is_spatial else order, key=lambda axis: -stages_moving(axis))


def last_counter(tiling: Tiling) -> Index:
    """The one along which a team's points follow one another; 0 if there is one tile."""
    counters = (tiling.counters[axis] for axis in reversed(grid_order(tiling.regions)))
    return next((counter for counter in counters if counter != 0), 0)


def memory_order(
    regions: Sequence[Region], region: Region, transposed: bool = False, planar: bool = False
) -> list[int]:
    """The axes of a stage's tiles, outermost first."""
    rank = len(region.at)
    if rank > 2 and any(is_sliding(other) and len(other.at) == rank for other in regions):
        # Either way the image's first side is outermost, so that a band can be shifted along it.
        return [0, *range(2, rank - 1), 1, rank - 1] if planar else channels_last(rank)
    return [*range(rank - 2), rank - 1, rank - 2] if transposed and rank >= 2 else list(range(rank))


def overlap(tiling: Tiling, region: Region, order: Sequence[int]) -> Overlap | None:
    """None unless a team can keep it: only the outermost axis of a tile can be shifted."""
    counter = last_counter(tiling)
    if counter == 0 or tiling.splits > 1 or region.phase is not Phase.BEFORE or region.stage.stored:
        return None
    box = tiling.box(region)
    steps = {axis: index.stride(box[axis].start, counter) for axis in order}
    moving = [axis for axis in order if region.moving[axis]]
    if not moving:
        return None
    outermost = next((axis for axis in moving if box[axis].most > 1), moving[-1])
    if is_product(region):
        # What is left of the box must still be a run of rows, across whole panels.
        leading = row_axes(region.root, box)[0]
        if leading not in moving or (leading != outermost and any(step != 0 for step in steps.values())):
            return None
        outermost = leading
    step = steps.pop(outermost)
    if not isinstance(step, int) or any(other != 0 for other in steps.values()):
        return None
    return Overlap(outermost, step) if 0 <= step < box[outermost].most else None
