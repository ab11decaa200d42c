"""Configs and prices for several stages in one kernel. What passes between them stays in a thread's scratch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.masks import mask_of
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Phase, Region, Regions
from sketchfuse.ir.fusion.stencil import Stencil, is_stencil
from sketchfuse.ir.fusion.tiling import Tiling
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import round_up
from sketchfuse.ir.types import TensorType

from ..kernels.accesses import Views, may_overrun, vectorised
from ..kernels.holding import Style
from ..kernels.matrices import Matrix, is_product
from ..kernels.panels import is_packed, pack_weights
from ..kernels.pipeline import Packed, packed_stages, pipeline_grids
from ..kernels.stencil import pack_taps
from ..kernels.tilings import (
    RULE,
    check_skipping,
    check_tiling,
    is_pipeline,
    partial_types,
    roles_of,
    split_counts,
    tiled_stages,
    tiling_of,
)
from ..schedule import Job, Tensors, TileSchedule, within
from ..tile.operations import Dot, Lanes, Map, Operation, Reduce, TileProgram, Window, configured, lane_axis
from .configs import MOST_LANES, MOST_PIXELS, RegisterTiling
from .loops import cpu, native_lanes
from .microkernels import micro_kernel
from .operands import with_operands
from .pipeline_pricing import held_bytes, pipeline_seconds
from .pipeline_tiles import MOST_TILE_ROWS, best_register_tile, usual_tiles
from .register_tiles import UNROLL, TileShape, check_register_tile, tile_shapes
from .sharing import with_shared_loads
from .stencil import arranged
from .turning import turned, with_turned_operands

MOST_SCRATCH_BYTES = 64 << 20
USUAL_CHUNK = 192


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
        return is_pipeline(job)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        regions, streamed = job.regions, job.streamed_regions
        assert isinstance(regions, Regions)
        found: list[Self] = []
        # Holding whole rows costs no more than streaming them, unless that saves a reduction its pass over memory.
        if isinstance(streamed, Regions) and any(map(_carries_reduction, streamed.regions)):
            for config in cls._transposed(job, streamed) or cls._upright(job, streamed, USUAL_CHUNK):
                tiling = Tiling(streamed, config.tile, config.chunk)
                skips = usual_skips(job, tiling)
                found += [replace(config, splits=splits, skips=skips) for splits in usual_splits(job, tiling)]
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
            if rows <= MOST_TILE_ROWS:
                found.append(cls(sizes, chunk, (rows,) * count, (lanes,) * count, transposed=True))
        return found

    @classmethod
    def _upright(cls, job: Job, regions: Regions, chunk: int) -> list[Self]:
        found = []
        for sizes in dict.fromkeys(usual_tiles(job, roles_of(regions))):
            tiling = Tiling(regions, sizes, chunk)
            tiles = [best_register_tile(job, tiling, region) for region in tiled_stages(regions)]
            found.append(cls(sizes, chunk, tuple(tile.rows for tile in tiles), tuple(tile.columns for tile in tiles)))
        return found

    def _tiling(self, job: Job) -> Tiling:
        tiling = tiling_of(job, self.tile, self.chunk, self.splits)
        assert isinstance(tiling, Tiling)
        return tiling

    def _register_tiles(self, regions: Regions) -> dict[Region, TileShape]:
        return dict(zip(tiled_stages(regions), map(TileShape, self.rows, self.columns), strict=True))

    def supports(self, job: Job) -> Verdict:
        tiling = tiling_of(job, self.tile, self.chunk, self.splits)
        if isinstance(tiling, Verdict):
            return tiling
        count = len(tiled_stages(tiling.regions))
        if not len(self.rows) == len(self.columns) == count:
            return Verdict(self.name, f"rows and columns need one entry for each of the {count} products and windows")
        if self.transposed and not _can_transpose(job):
            return Verdict(self.name, "only matmuls whose operands are not packed can be transposed")
        if (held := held_bytes(tiling)) > MOST_SCRATCH_BYTES:
            limit = f"a thread has {MOST_SCRATCH_BYTES}"
            return Verdict(RULE, f"a tile would hold {held} bytes between its stages; {limit}")
        verdict = check_tiling(tiling) and check_skipping(tiling, self.skips)
        for region, register_tile in self._register_tiles(tiling.regions).items():
            verdict = verdict and self._check_stage(job, tiling, region, *register_tile)
        return verdict

    def _check_stage(self, job: Job, tiling: Tiling, region: Region, rows: int, columns: int) -> Verdict:
        root = region.root
        if not is_product(region):
            return within(self.name, rows=(rows, MOST_PIXELS), columns=(columns, MOST_LANES))
        if not (verdict := check_register_tile(self.name, rows, columns, native_lanes(job, root.output.dtype))):
            return verdict
        matrix = Matrix.of(root, tiling.box(region))
        if len(matrix.rows) > 1:
            return Verdict(RULE, f"a tile of {root.output.name!r} must be a run of whole lines")
        if not (matrix.rows[0] if self.transposed else matrix.columns).is_aligned(columns):
            return Verdict(RULE, f"a tile of {root.output.name!r} must start at a panel of {columns}")
        if region.phase is Phase.CARRIED and self.chunk % micro_kernel(job, root).depth:
            return Verdict(RULE, f"chunk must be a multiple of {micro_kernel(job, root).depth}")
        if Product.of(root).sliding and not _is_given_whole_lines(tiling, region):
            return Verdict(RULE, f"{root.output.name!r} needs whole lines of its input")
        return ACCEPTED

    def estimate(self, job: Job) -> float:
        tiling = self._tiling(job)
        return pipeline_seconds(job, tiling, self.tile, self._register_tiles(tiling.regions), self.transposed)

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
        packed = {
            region.root: Packed(tensor, register_tiles[region].columns)
            for region, tensor in zip(packed_stages(job, tiling.regions), tensors.packed, strict=True)
        }
        native = native_lanes(job)
        lanes = math.lcm(*self.columns) if self.transposed else 2 * native
        unit = lanes if self.transposed else 1
        style = Style(
            lambda length, _: round_up(length, unit),
            self.transposed,
            reuses_overlap=True,
            skips=self.skips,
            planar=_is_planar(job, views),
        )
        grids = pipeline_grids(tiling, style, packed, tensors.temporaries)
        if self.transposed and job.follows_layouts:
            grids = tuple(replace(grid, body=with_turned_operands(grid.body, views, native, lanes)) for grid in grids)
        # Products and windows come in the order of their stages.
        pending = iter(register_tiles.items())

        def configure(operation: Operation) -> Operation:
            match operation:
                case Dot():
                    region, tile = next(pending)
                    return with_operands(operation, _register_tiling(job, region.root, operation, tile), views)
                case Window():
                    _, tile = next(pending)
                    return arranged(operation, views, pixels=tile.rows, lanes=tile.columns)
                case Map() if job.follows_layouts and (transposing := turned(operation, views, native)):
                    return transposing
                case Map() | Reduce():
                    operation = _with_lanes(operation, views, lanes, native)
            return with_shared_loads(operation, views, cpu(job)) if isinstance(operation, Reduce) else operation

        return tuple(configured(grid, configure) for grid in grids)


def _is_given_whole_lines(tiling: Tiling, region: Region) -> bool:
    """A convolution stages whole lines of its input, so the tiles of that must have them."""
    operand = region.root.inputs[:1]
    sources = region.stage.sketch.part(operand).inputs or operand
    earlier = (other for other in tiling.regions.regions if not set(other.stage.held).isdisjoint(sources))
    return all(len(other.at) == len(region.at) and side.is_fixed for other in earlier for side in tiling.box(other)[3:])


def _register_tiling(job: Job, root: Node, dot: Dot, tile: TileShape) -> RegisterTiling:
    """Small weights stay in the cache, so each row tile meets them all. Others are fetched a panel ahead."""
    has_panels = is_packed(job, root)
    is_small = has_panels and root.inputs[1].type.largest_bytes <= cpu(job).level2_bytes // 4
    prefetch = has_panels and not is_small and dot.rows[0].range.most > tile.rows
    kernel = micro_kernel(job, root)
    return RegisterTiling(tile.rows, tile.columns, UNROLL, kernel, rows_outermost=is_small, prefetch=prefetch)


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


def _with_lanes(operation: Map | Reduce, views: Views, width: int, native: int) -> Map | Reduce:
    """Vectors of `width` if they fit the best axis, and otherwise of two registers or one."""
    operation = vectorised(operation, views, native)
    over = operation.over if isinstance(operation, Reduce) else ()
    axis = lane_axis((*operation.axes, *over), operation.lanes)
    if axis is None:
        return operation
    widths, length = [width, 2 * native, native], axis.range.most
    # With its lanes across the rows, a reduction needs several registers of sums, or each addition waits for the last.
    if isinstance(operation, Reduce) and axis in operation.axes and 4 * native > width and length % (4 * native) == 0:
        widths.insert(0, 4 * native)
    width = next((count for count in widths if axis.is_aligned(count) and count <= max(length, native)), native)
    return replace(operation, lanes=Lanes(axis.variable, width, may_overrun(operation, axis, width, views)))


def _can_transpose(job: Job) -> bool:
    others = [root for root in job.sketch.roots if not isinstance(root.operator, ops.Reduce)]
    return bool(others) and all(isinstance(root.operator, ops.MatMul) and not is_packed(job, root) for root in others)


def _carries_reduction(region: Region) -> bool:
    return region.phase is Phase.CARRIED and isinstance(region.root.operator, ops.Reduce)
