"""Configs and prices for several stages in one kernel. What passes between them stays in a thread's scratch."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.masks import mask_of
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Phase, Region, Regions
from sketchfuse.ir.fusion.stencil import Stencil, is_stencil
from sketchfuse.ir.fusion.thin import SumOfProducts, is_thin
from sketchfuse.ir.fusion.tiling import Tiling, count_of
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import ceiling_divide
from sketchfuse.ir.types import TensorType

from .. import cost
from ..kernels.accesses import Views, may_overrun, vectorised
from ..kernels.matrices import Matrix, is_product
from ..kernels.panels import is_packed, pack_weights
from ..kernels.pipeline import Packed, Style, last_counter, memory_order, overlap, pipeline_grids
from ..kernels.stencil import pack_taps
from ..kernels.tilings import (
    RULE,
    Roles,
    Sizes,
    blocks_of,
    check_skipping,
    check_tiling,
    elementwise_operations,
    partial_types,
    roles_of,
    rows_and_columns,
    sizes_of,
    split_counts,
    tiled_stages,
    tiling_of,
)
from ..schedule import Job, Tensors, TileSchedule, within
from ..tile.operations import Dot, Lanes, Map, Operation, Reduce, TileProgram, Window, configured
from .configs import RegisterTiling
from .loops import cpu, native_lanes
from .microkernels import micro_kernel
from .operands import with_operands
from .pricing import imbalance, product_cycles, seconds_of, task_count, tile_shapes, with_streaming
from .product import THIN_COPY_CYCLES, UNROLL, check_register_tile, fitting_tiles, spilling
from .reading import far_reads, gathering_seconds
from .sharing import with_shared_loads
from .stencil import arranged, tap_seconds, usual_tile
from .turning import turned, with_turned_operands

MOST_SCRATCH_BYTES = 64 << 20
MOST_TILE_ROWS = 8
ROW_UNIT = 12
"""A multiple of the usual heights of register tiles."""
USUAL_CHUNK = 192
INTERLEAVING = 1.04
"""Stages that take turns evict one another's weights, and restart the prefetcher. Apart, their products would also
have hidden some of the traffic that fusing saves."""
WEIGHT_OF_SMALLEST_RUN = 0.1
"""Tiles have one size, so at the low end of a range there may be too few for the cores."""


@dataclass(frozen=True)
class Pipeline(TileSchedule):
    name = "pipeline"
    tile: tuple[int, ...]
    """A task's part of the output: a size for each axis."""
    chunk: int
    """How much of the streamed reduction is in hand at a time; 0 for no stream."""
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    """The register tile of each product, and the pixels and lanes of each window."""
    transposed: bool = False
    """Whether the lanes lie along the rows of matmuls. Right operands are then read where they are, a scalar at a
    time, and reductions along rows are plain vector operations."""
    splits: int = 1
    """Among how many tasks each tile's chunks are dealt out. A second launch combines what they find."""
    skips: bool = False
    """Whether chunks that a mask hides are left out."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is Form.COMPOUND and job.may_pack and job.leaves_tile_open and isinstance(job.regions, Regions)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        regions, streamed = job.regions, job.streamed_regions
        assert isinstance(regions, Regions)
        found: list[Self] = []
        # Holding whole rows costs no more than streaming them, unless that saves a reduction its pass over memory.
        if isinstance(streamed, Regions) and any(map(_carries_reduction, streamed.regions)):
            for config in cls._transposed(job, streamed) or cls._upright(job, streamed, USUAL_CHUNK):
                tiling = Tiling(streamed, config.tile, config.chunk)
                found += [replace(config, splits=n, skips=usual_skips(job, tiling)) for n in usual_splits(job, tiling)]
        return found + ([] if any(config.transposed for config in found) else cls._upright(job, regions, 0))

    @classmethod
    def _transposed(cls, job: Job, regions: Regions) -> list[Self]:
        roles, target = roles_of(regions), cpu(job)
        if not _can_transpose(job) or not roles.rows:
            return []
        count, found = len(tiled_stages(regions)), []
        for rows, lanes in tile_shapes(target, min(native_lanes(job, root.output.dtype) for root in job.sketch.roots)):
            # A chunk of one stage's results takes a quarter of the first-level cache.
            chunk = max(target.level1_bytes // (16 * lanes * rows), 1) * rows
            sizes = roles.sizes({**dict.fromkeys(roles.rows, 1), roles.rows[-1]: lanes})
            found += [cls(sizes, chunk, (rows,) * count, (lanes,) * count, True)] if rows <= MOST_TILE_ROWS else []
        return found

    @classmethod
    def _upright(cls, job: Job, regions: Regions, chunk: int) -> list[Self]:
        found = []
        for sizes in dict.fromkeys(_usual_tiles(job, roles_of(regions))):
            tiling = Tiling(regions, sizes, chunk)
            tiles = [_best_register_tile(job, tiling, region) for region in tiled_stages(regions)]
            found.append(cls(sizes, chunk, tuple(rows for rows, _ in tiles), tuple(columns for _, columns in tiles)))
        return found

    def _tiling(self, job: Job) -> Tiling:
        tiling = tiling_of(job, self.tile, self.chunk, self.splits)
        assert isinstance(tiling, Tiling)
        return tiling

    def _register_tiles(self, regions: Regions) -> dict[Region, tuple[int, int]]:
        return dict(zip(tiled_stages(regions), zip(self.rows, self.columns, strict=True), strict=True))

    def supports(self, job: Job) -> Verdict:
        tiling = tiling_of(job, self.tile, self.chunk, self.splits)
        if isinstance(tiling, Verdict):
            return tiling
        count = len(tiled_stages(tiling.regions))
        if not len(self.rows) == len(self.columns) == count:
            return Verdict(self.name, f"rows and columns need one entry for each of the {count} products and windows")
        if self.transposed and not _can_transpose(job):
            return Verdict(self.name, "only matmuls whose operands are not packed can be transposed")
        if (held := _held_bytes(tiling)) > MOST_SCRATCH_BYTES:
            return Verdict(
                RULE, f"a tile would hold {held} bytes between its stages; a thread has {MOST_SCRATCH_BYTES}"
            )
        verdict = check_tiling(tiling) and check_skipping(tiling, self.skips)
        for region, register_tile in self._register_tiles(tiling.regions).items():
            verdict = verdict and self._check_stage(job, tiling, region, *register_tile)
        return verdict

    def _check_stage(self, job: Job, tiling: Tiling, region: Region, rows: int, columns: int) -> Verdict:
        root = region.root
        if not is_product(region):
            return within(self.name, rows=(rows, 32), columns=(columns, 64))
        if not (verdict := check_register_tile(self.name, rows, columns, native_lanes(job, root.output.dtype))):
            return verdict
        matrix = Matrix.of(root, tiling.box(region))
        if len(matrix.rows) > 1:
            return Verdict(RULE, f"a tile of {root.output.name!r} must be a run of whole lines")
        if not (matrix.rows[0] if self.transposed else matrix.columns).is_aligned(columns):
            return Verdict(RULE, f"a tile of {root.output.name!r} must start at a panel of {columns}")
        if region.phase is Phase.CARRIED and self.chunk % micro_kernel(job, root).depth:
            return Verdict(RULE, f"chunk must be a multiple of {micro_kernel(job, root).depth}")
        # A convolution stages whole lines of its input, so a tile of that must have them.
        sources = [
            other
            for other in tiling.regions.regions
            if not set(other.stage.held).isdisjoint(region.stage.sketch.part(root.inputs[:1]).inputs or root.inputs[:1])
        ]
        if Product.of(root).sliding and any(
            len(other.at) != len(region.at) or not own.is_fixed for other in sources for own in tiling.box(other)[3:]
        ):
            return Verdict(RULE, f"{root.output.name!r} needs whole lines of its input")
        return ACCEPTED

    def estimate(self, job: Job) -> float:
        target, tiling = cpu(job), self._tiling(job)
        rates, tasks, register_tiles = target.rates, tiling.likely_tiles, self._register_tiles(tiling.regions)
        seconds, fetched, footprint = 0.0, Counter[Value](), 0
        for region in tiling.regions.regions:
            whole = sizes_of(tiling, region)
            new = _without_overlap(tiling, region, whole)
            # Each core's first task computes its overlap too, and so does each that starts a line of the grid.
            starts = (
                min(target.priced_cores + tasks // index.likely(count_of(last_counter(tiling))) - 1, tasks)
                if new != whole
                else 0
            )
            each = [
                self._stage_seconds(job, tiling, region, sizes, register_tiles.get(region))
                for sizes in dict.fromkeys((whole, new))
            ]
            arithmetic = starts * each[0] + (tasks - starts) * each[-1]
            seconds += _with_weights(job, tiling, region, arithmetic) if is_product(region) else arithmetic
            for value, size in far_reads(job, tiling, region, whole):
                fetched[value] += size * (tasks if new.elements else starts)
                footprint = max(footprint, size)
        again = sum(max(size - cost.touched_bytes(job, value), 0) for value, size in fetched.items())
        seconds += again / rates.bandwidth(target.priced_cores * footprint)
        held = _held_bytes(tiling)
        working_set = target.priced_cores * 2 * held
        spilled = tasks * 2 * held / rates.bandwidth(working_set) if working_set > rates.caches[0][0] else 0
        passing = tasks * tiling.likely_chunks * held / rates.caches[0][1] * (held > target.level1_bytes)
        longest = math.prod(size * ceiling_divide(extent, size) / extent for size, extent in self._likely_axes(tiling))
        busy = (INTERLEAVING * seconds + passing + 0.5 * spilled) / longest + cost.traffic_seconds(job)
        fewest = self.splits * math.prod(max(index.bounds(count_of(counter))[0], 1) for counter in tiling.counters)
        idling = WEIGHT_OF_SMALLEST_RUN * max(imbalance(target, fewest) - imbalance(target, tasks), 0)
        # A few cores take all that main memory gives, so those that idle on a larger machine would not have helped.
        moved = (
            cost.touched_bytes(job, value)
            for value in (*job.sketch.inputs, *job.sketch.outputs)
            if not value.is_constant
        )
        far = sum(size for size in moved if cost.is_far(job, size)) / rates.memory
        waiting = far * imbalance(replace(target, cores=target.priced_cores), tasks, longest)
        return _launch_seconds(job, tiling) + waiting + (busy - far) * (imbalance(target, tasks, longest) + idling)

    def _likely_axes(self, tiling: Tiling) -> Iterator[tuple[int, int]]:
        """The tile's size and the extent, along each axis where a shorter last tile does less work."""
        for size, extent in zip(self.tile, map(index.likely, tiling.regions.regions[-1].stage.domain), strict=True):
            if not self.transposed:
                yield min(size, extent), extent

    def _stage_seconds(
        self, job: Job, tiling: Tiling, region: Region, sizes: Sizes, register_tile: tuple[int, int] | None
    ) -> float:
        """For one tile."""
        target, root = cpu(job), region.stage.root
        rates = target.rates
        seconds = elementwise_operations(tiling, region, sizes, keeps_left=True) / rates.operations
        if sizes.elements == 0 or root is None:
            return seconds + sizes.turns * sizes.elements / rates.operations
        if register_tile is None:
            seconds += gathering_seconds(job, tiling, region, sizes)
            return seconds + _per_term(region) * sizes.turns * sizes.elements * sizes.combined / rates.operations
        if not is_product(region):
            return seconds + sizes.turns * sizes.elements * sizes.combined * tap_seconds(target, Stencil.of(root))
        rows, columns = rows_and_columns(region, sizes.box)[:: -1 if self.transposed else 1]
        width, kernel = native_lanes(job, root.output.dtype), micro_kernel(job, root)
        cycles = (
            product_cycles(rows, columns, sizes.combined, register_tile, width) * sizes.turns * kernel.relative_time
        )
        cycles *= spilling(target, width, kernel, (min(register_tile[0], rows), register_tile[1]))
        if self.transposed:
            # An operand, or a result, changes direction element by element.
            cycles += columns * (rows if region.phase is Phase.CARRIED else sizes.combined)
        elif not is_packed(job, root):
            cycles += sizes.turns * columns * sizes.combined * (THIN_COPY_CYCLES if is_thin(root) else 0.5)
        return seconds + seconds_of(target, cycles)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        packed: list[Value] = []
        for region, (_, columns) in self._register_tiles(self._tiling(job).regions).items():
            if not is_product(region):
                packed += pack_taps(builder, Stencil.of(region.root))
            elif is_packed(job, root := region.root):
                packed.append(pack_weights(job, builder, [root], columns, micro_kernel(job, root)))
        return tuple(packed)

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return partial_types(self._tiling(job))

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        tiling, views = self._tiling(job), tensors.views
        register_tiles = self._register_tiles(tiling.regions)
        weighted = [region for region in register_tiles if len(region.root.inputs) > 1 and is_packed(job, region.root)]
        packed = {
            region.root: Packed(tensor, register_tiles[region][1])
            for region, tensor in zip(weighted, tensors.packed, strict=True)
        }
        lanes = math.lcm(*self.columns) if self.transposed else 2 * native_lanes(job)
        pending = iter(register_tiles.items())

        def configure(operation: Operation) -> Operation:
            if isinstance(operation, Dot):
                region, (rows, columns) = next(pending)
                root = region.root
                is_small = root in packed and root.inputs[1].type.largest_bytes <= cpu(job).level2_bytes // 4
                prefetch = root in packed and not is_small and operation.rows[0].range.most > rows
                config = RegisterTiling(
                    rows, columns, UNROLL, micro_kernel(job, root), rows_outermost=is_small, prefetch=prefetch
                )
                return with_operands(operation, config, views)
            if isinstance(operation, Window):
                return arranged(operation, views, *next(pending)[1])
            if (
                isinstance(operation, Map)
                and job.follows_layouts
                and (found := turned(operation, views, native_lanes(job)))
            ):
                return found
            if isinstance(operation, Map | Reduce):
                operation = _with_lanes(operation, tensors, lanes, native_lanes(job))
            return with_shared_loads(operation, views, cpu(job)) if isinstance(operation, Reduce) else operation

        unit = lanes if self.transposed else 1
        style = Style(
            lambda length, _: ceiling_divide(length, unit) * unit,
            self.transposed,
            reuses_overlap=True,
            skips=self.skips,
            planar=_is_planar(job, views),
        )
        grids = pipeline_grids(tiling, style, packed, tensors.temporaries)
        if self.transposed and job.follows_layouts:
            bodies = (with_turned_operands(grid.body, views, native_lanes(job), lanes) for grid in grids)
            grids = tuple(replace(grid, body=body) for grid, body in zip(grids, bodies, strict=True))
        return tuple(configured(grid, configure) for grid in grids)


def _per_term(region: Region) -> float:
    """A reduction's load and addition. A thin product's addition is part of its multiply-add, and rows share loads."""
    return 0.5 if isinstance(region.root.operator, SumOfProducts) else 2


def _is_planar(job: Job, views: Views) -> bool:
    """Windows alone can take their lanes along any axis, and so follow the largest image that the kernel touches."""
    tiled = [root for root in job.sketch.roots if not isinstance(root.operator, ops.Reduce)]
    if not (job.follows_layouts and tiled and all(map(is_stencil, tiled))):
        return False
    images = [value for value in (*job.sketch.inputs, *job.sketch.outputs) if value.rank == tiled[0].output.rank > 2]
    largest = max(images, key=lambda value: index.likely(value.type.elements), default=None)
    return largest is not None and views[largest].strides[-1] == 1 != views[largest].strides[1]


def usual_skips(job: Job, tiling: Tiling) -> bool:
    """Looking at the mask costs a few per cent, whether or not it hides anything."""
    return tiling.chunk != 0 and "masks" not in job.disabled and mask_of(tiling.regions) is not None


def usual_splits(job: Job, tiling: Tiling) -> list[int]:
    return split_counts(job, tiling, cpu(job).most_cores)


def _launch_seconds(job: Job, tiling: Tiling) -> float:
    """With the combining of splits."""
    rates, partials = job.target.rates, partial_types(tiling)
    moved = sum(index.likely(partial.elements) * partial.dtype.size for partial in partials)
    return rates.launch_seconds * (2 if partials else 1) + 2 * moved / rates.caches[1][1]


def _with_lanes(operation: Map | Reduce, tensors: Tensors, width: int, native: int) -> Operation:
    operation = vectorised(operation, tensors.views, native)
    if operation.lanes is None:
        return operation
    axes = (*operation.axes, *(operation.over if isinstance(operation, Reduce) else ()))
    (axis,) = (axis for axis in axes if axis.variable == operation.lanes.variable)
    # With its lanes across the rows, a reduction needs several registers of sums, or each addition waits for the last.
    wide = [4 * native] if isinstance(operation, Reduce) and axis in operation.axes else []
    width = next(
        (
            count
            for count in (
                *(count for count in wide if count > width and axis.range.most % count == 0),
                width,
                2 * native,
                native,
            )
            if axis.is_aligned(count) and count <= max(axis.range.most, native)
        ),
        native,
    )
    return replace(operation, lanes=Lanes(axis.variable, width, may_overrun(operation, axis, width, tensors.views)))


def _usual_tiles(job: Job, roles: Roles) -> Iterator[tuple[int, ...]]:
    """Runs of whole lines, from long to short. Columns are cut too where rows are few, or weights many."""
    target, domain = cpu(job), job.stages[-1].domain
    extents = [index.likely(extent) for extent in domain]
    rows = [axis for axis in roles.rows if axis not in (*roles.channels, *roles.sides[1:])]
    fixed = math.prod(extents[axis] for axis in roles.single)
    weights = sum(root.inputs[1].type.largest_bytes for root in job.sketch.roots if len(root.inputs) > 1)
    work = seconds_of(target, sum(map(cost.root_operations, job.sketch.roots)) / (2 * native_lanes(job)))
    tasks = task_count(target, work + cost.overhead_seconds(job))
    panel = ROW_UNIT * native_lanes(job) // 2
    for wanted in (1, 2, 4, *(target.most_cores * count // 2 for count in (1, 2, 4, 8, 32))):
        chosen, remaining = {}, ceiling_divide(max(wanted, 1), fixed)
        for axis in rows:
            unit = ROW_UNIT if axis == rows[-1] and not roles.sides and extents[axis] >= ROW_UNIT * remaining else 1
            if remaining > 1 or extents[axis] < roles.extents[axis]:
                chosen[axis] = ceiling_divide(extents[axis], remaining * unit) * unit
            remaining = ceiling_divide(remaining, extents[axis])
        blocks = fixed * math.prod(ceiling_divide(extents[axis], size) for axis, size in chosen.items())
        yield roles.sizes(chosen)
        if roles.columns and blocks < tasks and (weights > target.level2_bytes // 4 or remaining > 1):
            axis = roles.columns[-1]
            for unit in (panel, 2 * native_lanes(job)):
                yield roles.sizes(
                    {**chosen, axis: ceiling_divide(extents[axis], ceiling_divide(tasks, blocks) * unit) * unit}
                )


def _best_register_tile(job: Job, tiling: Tiling, region: Region) -> tuple[int, int]:
    root, target = region.root, cpu(job)
    if not is_product(region):
        return usual_tile(target, Stencil.of(root))
    width, sizes = native_lanes(job, root.output.dtype), sizes_of(tiling, region)
    new = _without_overlap(tiling, region, sizes)
    rows, columns = rows_and_columns(region, (new if new.elements else sizes).box)
    span = tiling.box(region)[Product.of(root).column_axis]
    shapes = [
        (min(height, rows), breadth)
        for height, breadth in fitting_tiles(target, width, micro_kernel(job, root))
        if height <= MOST_TILE_ROWS
    ]
    shapes = [
        (height, breadth)
        for height, breadth in [*shapes, (min(MOST_TILE_ROWS, rows), width)]
        if span.is_fixed or span.most % breadth == 0
    ] or shapes
    return min(
        shapes,
        key=lambda shape: product_cycles(
            ceiling_divide(rows, shape[0]) * shape[0], columns, sizes.combined, shape, width
        ),
    )


def _without_overlap(tiling: Tiling, region: Region, sizes: Sizes) -> Sizes:
    found = overlap(tiling, region, memory_order(tiling.regions.regions, region, False))
    return (
        replace(sizes, box=tuple(found[1] if axis == found[0] else size for axis, size in enumerate(sizes.box)))
        if found
        else sizes
    )


def _with_weights(job: Job, tiling: Tiling, region: Region, arithmetic: float) -> float:
    root = region.root
    if not root.inputs[1].is_constant and not micro_kernel(job, root).blocks:
        return arithmetic
    column_blocks = blocks_of(tiling, region, [Product.of(root).column_axis])
    passes = blocks_of(tiling, region, range(len(region.at))) // column_blocks
    weights = int(index.likely(root.inputs[1].type.elements) * micro_kernel(job, root).weight_bytes)
    return with_streaming(cpu(job), arithmetic, weights, passes, passes > 1)


def _held_bytes(tiling: Tiling) -> int:
    """In scratch at one time."""
    total = 0
    for region in tiling.regions.regions:
        values = [*region.stage.held, *([region.root.output] if region.phase is Phase.CARRIED else [])]
        elements = math.prod(tiling.range_of(variable).most for variable in region.moving if variable)
        total += elements * sum(value.dtype.arithmetic.size for value in values)
    return total


def _can_transpose(job: Job) -> bool:
    others = [root for root in job.sketch.roots if not isinstance(root.operator, ops.Reduce)]
    return bool(others) and all(isinstance(root.operator, ops.MatMul) and not is_packed(job, root) for root in others)


def _carries_reduction(region: Region) -> bool:
    return region.phase is Phase.CARRIED and isinstance(region.root.operator, ops.Reduce)
