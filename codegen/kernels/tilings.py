"""What every target must know to choose and to price the tile of a pipeline."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.masks import mask_of
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Phase, Region, Regions
from sketchfuse.ir.fusion.tiling import Tiling, count_of
from sketchfuse.ir.fusion.verdict import ACCEPTED, Refusal, Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Variable
from sketchfuse.ir.types import TensorType

from ..schedule import Job, within
from ..tile.operations import variables_in
from .matrices import Matrix, fixed_axes, is_product

RULE = "regions"
MOST_SPLITS = 256
MOST_SIZE = 1 << 31
"""Of a tile along one axis, and of a chunk."""
GUARD_OPERATIONS = 3
"""Those that turn a NaN weight into 0. A stream guards its finished sum instead."""


@dataclass(frozen=True)
class Roles:
    """The output's axes by number, as tiles may treat them. Those in no list stay whole."""

    extents: tuple[int, ...]
    """Bounds, for all the axes."""
    single: tuple[int, ...]
    """A tile takes one position."""
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    """Of some product, and so cut between panels."""
    channels: tuple[int, ...]
    sides: tuple[int, ...]
    """Of the rows: those that are an image's channels, and those that are its sides, outermost first."""

    def sizes(self, chosen: dict[int, int]) -> tuple[int, ...]:
        return tuple(
            1 if axis in self.single else min(chosen.get(axis, extent), extent)
            for axis, extent in enumerate(self.extents)
        )

    def box_of_rows(self, count: int) -> dict[int, int]:
        """Sizes that take at most so many neighbouring rows, by filling the innermost axes first."""
        box = {}
        for axis in reversed(self.rows):
            box[axis] = min(self.extents[axis], count)
            count //= box[axis]
        return box


def is_pipeline(job: Job) -> bool:
    """Whether the `pipeline` template of either target is meant for it."""
    return job.form is Form.COMPOUND and job.may_pack and job.leaves_tile_open and isinstance(job.regions, Regions)


def roles_of(regions: Regions) -> Roles:
    single, columns, whole = set(regions.single), set[Variable](), set[Variable]()
    everything = {leaf for axis in regions.axes for leaf in variables_in(axis)}
    for region in regions.regions:
        root = region.stage.root
        if root and is_product(region):
            product = Product.of(root)
            single.update(*(regions.sources(region.at[axis]) for axis in fixed_axes(root)))
            is_grouped = product.sliding and product.groups != 1
            (whole if is_grouped else columns).update(regions.sources(region.at[product.column_axis]))
        # Cutting an axis that a stage does not move with repeats that stage, which only a reduction can afford.
        if region.stage.stored or (root and not isinstance(root.operator, ops.Reduce)):
            whole |= everything - _sources(regions, region)

    def numbers(variables: set[Variable]) -> tuple[int, ...]:
        return tuple(number for number, axis in enumerate(regions.axes) if not variables.isdisjoint(index.leaves(axis)))

    extents = tuple(map(index.largest, regions.regions[-1].stage.domain))
    free = everything - single - whole
    rows = free - columns
    images = [region.at for region in regions.regions if is_sliding(region) and len(region.at) > 2]
    sides = [number for at in images for side in at[2:] for number in numbers(rows & regions.sources(side))]
    channels = numbers(rows & set().union(*(regions.sources(at[1]) for at in images)))
    return Roles(
        extents, numbers(single), numbers(rows), numbers(free & columns), channels, tuple(dict.fromkeys(sides))
    )


def is_sliding(region: Region) -> bool:
    return region.stage.root is not None and isinstance(region.root.operator, ops.Convolve | ops.Window)


def tiled_stages(regions: Regions) -> list[Region]:
    """Those with a product or a window, in the order of their operations."""
    rooted = (region for region in regions.regions if region.stage.root)
    return in_program_order(region for region in rooted if not isinstance(region.root.operator, ops.Reduce))


def in_program_order(regions: Iterable[Region]) -> list[Region]:
    """Those before the loop over chunks, those in it, and those after it."""
    return sorted(regions, key=lambda region: Phase.INSIDE if region.phase is Phase.CARRIED else region.phase)


def tiling_of(job: Job, sizes: Sequence[int], chunk: int, splits: int = 1) -> Tiling | Verdict:
    """`chunk` is 0 for no stream. Gives a verdict if no target could build such tiles."""
    regions = job.streamed_regions if chunk else job.regions
    if isinstance(regions, Verdict):
        return regions
    if len(sizes) != len(regions.axes):
        return Verdict(RULE, f"tile needs a size for each of the output's {len(regions.axes)} axes")
    sides = {f"tile{axis}": (size, MOST_SIZE) for axis, size in enumerate(sizes)}
    if not (verdict := within(RULE, chunk=(chunk or 1, MOST_SIZE), **sides)):
        return verdict
    chunks = index.ceiling_divide(index.largest(regions.stream.extent), chunk) if regions.stream else 1
    verdict = within(RULE, splits=(splits, min(chunks, MOST_SPLITS)))
    return Tiling(regions, sizes, chunk, splits) if verdict else verdict


def split_counts(job: Job, tiling: Tiling, wanted: int) -> list[int]:
    """The splits of the stream that are worth pricing, where `wanted` tiles would occupy the machine."""
    enough = min(index.ceiling_divide(wanted, tiling.likely_tiles), tiling.likely_chunks // 2, MOST_SPLITS)
    return [1, enough] if enough > 1 and "splits" not in job.disabled else [1]


def partial_types(tiling: Tiling) -> tuple[TensorType, ...]:
    """What the splits leave of each carried reduction."""
    results = (region.root.output for region in tiling.regions.regions if region.phase is Phase.CARRIED)
    return tuple(
        TensorType(result.dtype.arithmetic, (tiling.splits, *result.shape)) for result in results if tiling.splits > 1
    )


def needed_afterwards(regions: Regions) -> list[Region]:
    """The stages before the loop whose results are read after it."""
    needed: set[Value] = set()
    found = []
    for region in reversed(regions.regions):
        if region.phase is Phase.CARRIED and region.term:
            needed.update(region.stage.epilogue.inputs, (factor.value for factor in region.term.deferred))
        elif region.phase is Phase.AFTER:
            needed.update(region.stage.sketch.inputs)
        elif region.phase is Phase.BEFORE and not needed.isdisjoint(region.stage.held):
            needed.update(region.stage.sketch.inputs)
            found.append(region)
    return found[::-1]


def check_skipping(tiling: Tiling, skips: bool) -> Verdict:
    if skips and not (tiling.regions.stream and mask_of(tiling.regions)):
        return Verdict(RULE, "skips needs a stream whose running maximum has a mask")
    return ACCEPTED


def check_tiling(tiling: Tiling) -> Verdict:
    regions = tiling.regions
    cut = {
        leaf
        for axis, counter in zip(regions.axes, tiling.counters, strict=True)
        if counter != 0
        for leaf in index.leaves(axis)
    }
    if any(tiling.range_of(variable).most > 1 for variable in regions.single):
        return Verdict(RULE, "an axis that a reshape joins to another must be cut into single positions")
    is_split = tiling.splits > 1
    if is_split and not set(needed_afterwards(regions)).isdisjoint(tiled_stages(regions)):
        return Verdict(RULE, "a split stream would compute a product or a window in both of its launches")
    for region in regions.regions:
        stored = [*region.stage.stored, *(region.root.outputs if is_split and region.phase is Phase.CARRIED else ())]
        is_repeated = any(isinstance(leaf, Variable) for leaf in cut - _sources(regions, region))
        if stored and (is_repeated or (is_split and region.phase is Phase.BEFORE)):
            return Verdict(RULE, f"several tiles would store the same part of {stored[0].name!r}")
        if is_split and region.phase is Phase.CARRIED and any(own in regions.hulls for own in region.moving):
            return Verdict(RULE, f"several tiles would store the same part of {region.root.output.name!r}")
        if region.stage.root and is_product(region):
            try:
                Matrix.of(region.stage.root, tiling.box(region))
            except Refusal as refusal:
                return refusal.verdict
    return ACCEPTED


@dataclass(frozen=True)
class Sizes:
    """How much of a stage one tile computes at a time, in a likely run."""

    box: tuple[int, ...]
    combined: int
    """The terms that the root takes for each element."""
    turns: int
    """How often for each tile."""

    @property
    def elements(self) -> int:
        return math.prod(self.box)


def sizes_of(tiling: Tiling, region: Region) -> Sizes:
    box = tuple(tiling.range_of(variable).likely if variable else 1 for variable in region.moving)
    combined = math.prod(tiling.range_of(variable).likely for variable in region.over)
    return Sizes(box, combined, tiling.likely_chunks if region.phase in (Phase.INSIDE, Phase.CARRIED) else 1)


def rows_and_columns(region: Region, box: Sequence[int]) -> tuple[int, int]:
    """Of a product's box, with all its groups side by side."""
    assert region.stage.root is not None
    columns = box[Product.of(region.stage.root).column_axis]
    return math.prod(box) // columns, columns


def blocks_of(tiling: Tiling, region: Region, axes: Sequence[int]) -> int:
    """Into how many blocks the tiles cut some axes of a stage."""
    sources = frozenset().union(*(tiling.regions.sources(region.at[axis]) for axis in axes))
    pairs = zip(tiling.regions.axes, tiling.counters, strict=True)
    return math.prod(
        index.likely(count_of(counter)) for axis, counter in pairs if not sources.isdisjoint(index.leaves(axis))
    )


def elementwise_operations(tiling: Tiling, region: Region, sizes: Sizes, keeps_left: bool) -> float:
    """For one tile. A prologue is worked out again for each block that reads it, unless the target `keeps_left`
    operands from one chunk of columns to the next."""
    stage = region.stage
    once = sizes.elements * stage.epilogue_operations * (1 if region.phase is Phase.CARRIED else sizes.turns)
    left, *right = stage.prologue_operations or (0,)
    if stage.root and is_product(region):
        rows, columns = rows_and_columns(region, sizes.box)
        product = Product.of(stage.root)
        is_kept = keeps_left and region.moving[product.column_axis] == tiling.regions.stream
        lefts = (1 if is_kept else sizes.turns) * rows * left / product.taps
        return once + (lefts + sizes.turns * columns * right[0]) * sizes.combined
    if region.term:
        left -= len(region.term.deferred) + (GUARD_OPERATIONS if region.term.guarded else 0)
    reads = sizes.combined if stage.root and isinstance(stage.root.operator, ops.Reduce) else math.sqrt(sizes.combined)
    return once + sizes.turns * sizes.elements * reads * left


def _sources(regions: Regions, region: Region) -> frozenset[Variable]:
    return frozenset().union(*map(regions.sources, region.at))
