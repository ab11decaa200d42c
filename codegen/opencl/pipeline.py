"""Configs and prices for several stages in one kernel. What passes between them stays in local memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product as combinations
from typing import ClassVar, Self

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.masks import mask_of
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.regions import Phase, Region, Regions
from sketchfuse.ir.fusion.stencil import Stencil
from sketchfuse.ir.fusion.tiling import Tiling
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import ceiling_divide
from sketchfuse.ir.types import TensorType

from ..kernels.accesses import Views, accesses_of, vectorised
from ..kernels.holding import bookkeeping_bytes
from ..kernels.matrices import Matrix, is_product
from ..kernels.panels import is_packed, pack_panels
from ..kernels.pipeline import Packed, pipeline_grids
from ..kernels.stencil import pack_taps
from ..kernels.tilings import (
    RULE,
    Roles,
    check_skipping,
    check_tiling,
    partial_types,
    roles_of,
    split_counts,
    tiled_stages,
    tiling_of,
)
from ..schedule import Job, Tensors
from ..tile.operations import Dot, Map, Operation, Place, Reduce, TileProgram, Window, configured, volume
from .configs import QUAD, AnyTiling, GroupTiling, RowSharing, Teams, WarpTiling
from .limits import DeviceSchedule, lanes_along, power_of_two, profile
from .mma import fits_halves, pack_lines
from .product import with_tiling
from .stages import STYLE, Stages, members_for
from .stencil import arranged
from .tensor_cores import TF32, WARP, WORDS_DEEP, instruction_for

CONFIGS_KEPT = 4
MOST_SUMS = 128
BLOCKS = (8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Pipeline(DeviceSchedule):
    name = "pipeline"
    on_tensor_cores: ClassVar[bool] = False
    tile: tuple[int, ...]
    """A work-group's part of the output: a size for each axis."""
    chunk: int
    """How much of the streamed reduction is in hand at a time; 0 for no stream."""
    items: int
    column_items: tuple[int, ...]
    slices: tuple[int, ...]
    k0: tuple[int, ...]
    """For each product, as in `GroupTiling`. The other work-items lie along the rows, and all take equal parts."""
    splits: int = 1
    """Among how many work-groups each tile's chunks are dealt out. A second launch combines what they find."""
    skips: bool = False
    """Whether chunks that a mask hides are left out."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.form is Form.COMPOUND and job.may_pack and job.leaves_tile_open and isinstance(job.regions, Regions)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        priced: list[tuple[float, Self]] = []
        refused: list[Self] = []
        for regions, sizes, chunk in _usual_tiles(job):
            stages = Stages(job, Tiling(regions, sizes, chunk), cls.on_tensor_cores)
            for items in _group_sizes(job):
                if (tilings := stages.best_tilings(items)) is not None:
                    settings = list(map(_settings, tilings.values()))
                    columns, slices, k0 = (tuple(own[at] for own in settings) for at in range(3))
                    priced.append((stages.seconds(items, tilings), cls(sizes, chunk, items, columns, slices, k0)))
            # If none fits, the smallest says why.
            if not refused and not cls.on_tensor_cores:
                count = len(stages.products)
                refused.append(cls(sizes, chunk, QUAD * QUAD, (QUAD,) * count, (1,) * count, (QUAD,) * count))
        ranked = (config for _, config in sorted(priced, key=lambda pair: pair[0]) if config.supports(job))
        kept = [config for config, _ in zip(ranked, range(CONFIGS_KEPT), strict=False)]
        return [variant for config in kept for variant in config._variants(job)] or refused

    def _variants(self, job: Job) -> list[Self]:
        tiling = self._stages(job)[0].tiling
        # Looking at the mask takes barriers, which only a mask that differs from row to row is likely to repay.
        mask = mask_of(tiling.regions) if tiling.chunk != 0 and "masks" not in job.disabled else None
        skips = mask is not None and any(tiling.range_of(row).most > 1 for row in mask.rows)
        config = skipping if skips and (skipping := replace(self, skips=True)).supports(job) else self
        return [replace(config, splits=count) for count in split_counts(job, tiling, profile(job).compute_units)]

    def _stages(self, job: Job) -> tuple[Stages, dict[Region, AnyTiling]]:
        return _stages_of(self, job)

    def check(self, job: Job) -> Verdict:
        tiling = tiling_of(job, self.tile, self.chunk, self.splits)
        if isinstance(tiling, Verdict):
            return tiling
        count = sum(map(is_product, tiling.regions.regions))
        if not len(self.column_items) == len(self.slices) == len(self.k0) == count:
            return Verdict(self.name, f"column_items, slices and k0 need one entry for each of the {count} products")
        if any(number != power_of_two(number) for number in (self.items, *self.column_items, *self.slices)):
            return Verdict(self.name, "items, column_items and slices must be powers of two")
        if any(across * slices > self.items for across, slices in zip(self.column_items, self.slices, strict=True)):
            return Verdict(self.name, "column_items times slices must be at most items")
        if self.chunk % QUAD or any(k0 % QUAD or not QUAD <= k0 <= 64 for k0 in self.k0):
            return Verdict(self.name, f"chunk and k0 must be multiples of {QUAD}, and k0 from {QUAD} to 64")
        verdict = check_tiling(tiling) and check_skipping(tiling, self.skips)
        for region, shape in self._stages(job)[1].items() if verdict else ():
            verdict = verdict and self._check_product(job, tiling, region, shape)
        return verdict

    def _check_product(self, job: Job, tiling: Tiling, region: Region, shape: AnyTiling) -> Verdict:
        columns, name = Matrix.of(region.root, tiling.box(region)).columns, region.root.output.name
        if not columns.is_aligned(unit := shape.columns if is_packed(job, region.root) else QUAD):
            return Verdict(RULE, f"a tile of {name!r} must start at a multiple of {unit} columns")
        if region.phase is Phase.CARRIED and shape.slices > 1:
            return Verdict(self.name, f"the sums of {name!r} stay in registers, so it takes one slice")
        if shape.m0 * shape.n0 > MOST_SUMS:
            return Verdict(
                RULE, f"a work-item would hold {shape.m0 * shape.n0} sums of {name!r}, and has room for {MOST_SUMS}"
            )
        return ACCEPTED

    def work_items(self) -> int:
        return self.items

    def local_bytes(self, job: Job) -> int:
        stages, tilings = self._stages(job)
        return stages.local_bytes(self.items, tilings) + bookkeeping_bytes(stages.tiling, self.items, self.skips)

    def estimate(self, job: Job) -> float:
        stages, tilings = self._stages(job)
        return stages.seconds(self.items, tilings) + (self.splits > 1) * profile(job).rates.launch_seconds

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return partial_types(self._stages(job)[0].tiling)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        stages, tilings = self._stages(job)
        packed: list[Value] = []
        for region in tiled_stages(stages.tiling.regions):
            if region not in tilings:
                packed += pack_taps(builder, Stencil.of(region.root))
            elif is_packed(job, region.root) and isinstance(shape := tilings[region], WarpTiling):
                packed.append(pack_lines(builder, [region.root], shape.columns, shape.instruction))
            elif is_packed(job, region.root):
                packed.append(pack_panels(builder, [region.root], tilings[region].columns))
        return tuple(packed)

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        (stages, tilings), views = self._stages(job), tensors.views
        weighted = [
            region
            for region in tiled_stages(stages.tiling.regions)
            if region.root.inputs[1:] and is_packed(job, region.root)
        ]
        packed = {
            region.root: Packed(tensor, tilings[region].columns if region in tilings else 0)
            for region, tensor in zip(weighted, tensors.packed, strict=True)
        }
        pending = iter(tilings.values())
        has_halves = self.on_tensor_cores and fits_halves([region.root for region in tilings], tensors)

        def configure(operation: Operation) -> Operation:
            if isinstance(operation, Dot):
                if isinstance(shape := next(pending), GroupTiling):
                    return with_tiling(operation, shape, views)
                return replace(operation, config=shape if has_halves else replace(shape, instruction=TF32))
            if isinstance(operation, Window):
                return arranged(operation, views, QUAD)
            return self._shared(operation, views) if isinstance(operation, Map | Reduce) else operation

        grids = pipeline_grids(stages.tiling, replace(STYLE, skips=self.skips), packed, tensors.temporaries)
        return tuple(configured(grid, configure, Teams(self.items)) for grid in grids)

    def _shared(self, operation: Map | Reduce, views: Views) -> Operation:
        if any(load.tile.place is Place.REGISTERS for load in operation.formula.loads):
            return operation  # It goes the way of the product whose sums it reads.
        operation = vectorised(operation, views, QUAD)
        # A reduction's lanes lie along its rows, so that what its members exchange is as the price assumed.
        axes = operation.over if isinstance(operation, Reduce) else operation.axes
        along = next((axis for axis in axes if operation.lanes and axis.variable == operation.lanes.variable), None)
        operation = replace(operation, lanes=lanes_along(along, QUAD) if along else None)
        if isinstance(operation, Map):
            return operation
        # In local memory, neighbouring rows lie in different banks. In global memory, neighbours should share a row.
        is_local = all(access.padded for access in accesses_of(operation, views) if access.size > 1)
        sharing = RowSharing(members_for(self.items, volume(operation.axes), volume(operation.over)), is_local)
        return replace(operation, config=sharing)


@dataclass(frozen=True)
class MmaPipeline(Pipeline):
    """The same with its products on tensor cores. `column_items` counts warps, and `k0` words of 4 bytes."""

    name = "mma_pipeline"
    on_tensor_cores = True

    @classmethod
    def suits(cls, job: Job) -> bool:
        if not (profile(job).compute_capability and super().suits(job)):
            return False
        assert isinstance(job.regions, Regions)
        products = [region.root for region in job.regions.regions if is_product(region)]
        return bool(products) and all(instruction_for(job, root) for root in products)

    def _variants(self, job: Job) -> list[Self]:
        return [self]

    def check(self, job: Job) -> Verdict:
        if self.splits != 1 or self.skips:
            return Verdict(self.name, "on tensor cores, a stream is neither split nor skipped")
        if any(slices != 1 for slices in self.slices) or any(WARP * warps > self.items for warps in self.column_items):
            return Verdict(self.name, f"slices must be 1, and column_items at most the warps, of {WARP} items each")
        if self.chunk % WORDS_DEEP or any(k0 % WORDS_DEEP for k0 in self.k0):
            return Verdict(self.name, f"chunk and k0 must be multiples of {WORDS_DEEP}")
        return super().check(job)


def _settings(tiling: AnyTiling) -> tuple[int, int, int]:
    """A product's `column_items`, `slices` and `k0`."""
    if isinstance(tiling, GroupTiling):
        return tiling.column_items, tiling.slices, tiling.k0
    return tiling.column_warps, 1, tiling.k0 * WORDS_DEEP


def _group_sizes(job: Job) -> Iterable[int]:
    device = profile(job)
    usual = dict.fromkeys(min(count, power_of_two(device.max_group_size)) for count in (64, 128, 256))
    return [device.stretch_items] if device.is_in_stretch else usual


@lru_cache(maxsize=64)
def _stages_of(config: Pipeline, job: Job) -> tuple[Stages, dict[Region, AnyTiling]]:
    tiling = tiling_of(job, config.tile, config.chunk, config.splits)
    assert isinstance(tiling, Tiling)
    stages = Stages(job, tiling, config.on_tensor_cores)
    settings = zip(stages.products.items(), config.column_items, config.slices, config.k0, strict=True)
    return stages, {region: shape.tiling(config.items, *own) for (region, shape), *own in settings}


def _usual_tiles(job: Job) -> Iterator[tuple[Regions, tuple[int, ...], int]]:
    """The smallest first."""
    for regions in (job.streamed_regions, job.regions):
        if isinstance(regions, Regions):
            roles = roles_of(regions)
            columns = [
                dict.fromkeys(roles.columns, size)
                for size in _blocks(max((roles.extents[axis] for axis in roles.columns), default=1))
            ]
            chunks = _blocks(index.largest(regions.stream.extent)) if regions.stream else [0]
            for rows, across, chunk in combinations(_row_boxes(roles), columns, chunks):
                yield regions, roles.sizes({**rows, **across}), chunk


def _blocks(extent: int) -> list[int]:
    return [size for size in BLOCKS if size < 2 * extent] or [BLOCKS[0]]


def _row_boxes(roles: Roles) -> list[Mapping[int, int]]:
    spatial = roles.sides
    if len(spatial) >= 2:
        # Nearly square, and nearly dividing the image.
        sides = (
            {
                ceiling_divide(roles.extents[axis], ceiling_divide(roles.extents[axis], most))
                for most in (3, 4, 7, 8, 14)
            }
            for axis in spatial[-2:]
        )
        patches = sorted(combinations(*sides))
        square = [patch for patch in patches if patch[0] <= patch[1] <= 2 * patch[0] + 1] or patches
        others = {axis: QUAD * QUAD if axis in roles.channels else 1 for axis in roles.rows}
        return [{**others, **dict(zip(spatial[-2:], patch, strict=True))} for patch in square]
    boxes = []
    for budget in (1, 4, *BLOCKS):
        box = {}
        for axis in reversed(roles.rows):
            box[axis] = min(roles.extents[axis], budget)
            budget //= box[axis]
        boxes.append(box)
    return [dict(box) for box in dict.fromkeys(tuple(box.items()) for box in boxes)]
