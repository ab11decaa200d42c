"""Configs and prices for several stages in one kernel. What passes between them stays in local memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, Self

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.masks import mask_of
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
from ..kernels.pipeline import Packed, packed_stages, pipeline_grids
from ..kernels.stencil import pack_taps
from ..kernels.tilings import (
    RULE,
    Roles,
    check_skipping,
    check_tiling,
    is_pipeline,
    partial_types,
    roles_of,
    split_counts,
    tiled_stages,
    tiling_of,
)
from ..schedule import Job, Tensors
from ..tile.operations import Dot, Map, Operation, Place, Reduce, TileProgram, Window, configured, lane_axis, volume
from .configs import QUAD, AnyTiling, GroupTiling, RowSharing, Teams, WarpTiling
from .limits import DeviceSchedule, is_power_of_two, lanes_along, power_of_two, profile
from .mma import fits_halves, pack_lines
from .product import with_tiling
from .stages import STYLE, Division, Stages, members_for
from .stencil import arranged
from .tensor_cores import TF32, WARP, WORDS_DEEP, instruction_for

CONFIGS_KEPT = 4
MOST_SUMS = 128
BLOCKS = (8, 16, 32, 64, 128)
PATCH_SIDES = (3, 4, 7, 8, 14)
"""The sizes that are tried: for rows, columns and chunks; and at most, for a side of an image."""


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
        return is_pipeline(job)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        priced: list[tuple[float, Self]] = []
        refused: list[Self] = []
        for regions, sizes, chunk in _usual_tiles(job):
            stages = Stages(job, Tiling(regions, sizes, chunk), cls.on_tensor_cores)
            for items in _group_sizes(job):
                if (tilings := stages.best_tilings(items)) is not None:
                    config = cls._of(sizes, chunk, items, [Division.of(tiling) for tiling in tilings.values()])
                    priced.append((stages.seconds(items, tilings), config))
            # If none fits, the smallest says why.
            if not refused and not cls.on_tensor_cores:
                refused.append(cls._of(sizes, chunk, QUAD * QUAD, [Division(QUAD, 1, QUAD)] * len(stages.products)))
        ranked = (config for _, config in sorted(priced, key=lambda pair: pair[0]) if config.supports(job))
        kept = itertools.islice(ranked, CONFIGS_KEPT)
        return [variant for config in kept for variant in config._variants(job)] or refused

    @classmethod
    def _of(cls, tile: tuple[int, ...], chunk: int, items: int, divisions: Sequence[Division]) -> Self:
        column_items = tuple(division.column_items for division in divisions)
        slices, k0 = tuple(division.slices for division in divisions), tuple(division.k0 for division in divisions)
        return cls(tile, chunk, items, column_items, slices, k0)

    def _variants(self, job: Job) -> list[Self]:
        """With the skipping and the splits that are worth pricing."""
        tiling = self._tiling(job)
        # Looking at the mask takes barriers, which only a mask that differs from row to row is likely to repay.
        mask = mask_of(tiling.regions) if tiling.chunk != 0 and "masks" not in job.disabled else None
        skips = mask is not None and any(tiling.range_of(row).most > 1 for row in mask.rows)
        config = skipping if skips and (skipping := replace(self, skips=True)).supports(job) else self
        return [replace(config, splits=count) for count in split_counts(job, tiling, profile(job).compute_units)]

    def _tiling(self, job: Job) -> Tiling:
        stages, _ = _stages_of(self, job)
        return stages.tiling

    def check(self, job: Job) -> Verdict:
        tiling = tiling_of(job, self.tile, self.chunk, self.splits)
        if isinstance(tiling, Verdict):
            return tiling
        count = sum(map(is_product, tiling.regions.regions))
        if not len(self.column_items) == len(self.slices) == len(self.k0) == count:
            return Verdict(self.name, f"column_items, slices and k0 need one entry for each of the {count} products")
        if not all(map(is_power_of_two, (self.items, *self.column_items, *self.slices))):
            return Verdict(self.name, "items, column_items and slices must be powers of two")
        if any(across * slices > self.items for across, slices in zip(self.column_items, self.slices, strict=True)):
            return Verdict(self.name, "column_items times slices must be at most items")
        if self.chunk % QUAD or any(k0 % QUAD or not QUAD <= k0 <= 64 for k0 in self.k0):
            return Verdict(self.name, f"chunk and k0 must be multiples of {QUAD}, and k0 from {QUAD} to 64")
        if not (verdict := check_tiling(tiling) and check_skipping(tiling, self.skips)):
            return verdict
        _, tilings = _stages_of(self, job)
        for region, shape in tilings.items():
            verdict = verdict and self._check_product(job, tiling, region, shape)
        return verdict

    def _check_product(self, job: Job, tiling: Tiling, region: Region, shape: AnyTiling) -> Verdict:
        columns, name = Matrix.of(region.root, tiling.box(region)).columns, region.root.output.name
        if not columns.is_aligned(unit := shape.columns if is_packed(job, region.root) else QUAD):
            return Verdict(RULE, f"a tile of {name!r} must start at a multiple of {unit} columns")
        if region.phase is Phase.CARRIED and shape.slices > 1:
            return Verdict(self.name, f"the sums of {name!r} stay in registers, so it takes one slice")
        if (sums := shape.m0 * shape.n0) > MOST_SUMS:
            return Verdict(RULE, f"a work-item would hold {sums} sums of {name!r}, and has room for {MOST_SUMS}")
        return ACCEPTED

    def work_items(self) -> int:
        return self.items

    def local_bytes(self, job: Job) -> int:
        stages, tilings = _stages_of(self, job)
        return stages.local_bytes(self.items, tilings) + bookkeeping_bytes(stages.tiling, self.items, self.skips)

    def estimate(self, job: Job) -> float:
        stages, tilings = _stages_of(self, job)
        combining = profile(job).rates.launch_seconds if self.splits > 1 else 0
        return stages.seconds(self.items, tilings) + combining

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return partial_types(self._tiling(job))

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        stages, tilings = _stages_of(self, job)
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
        (stages, tilings), views = _stages_of(self, job), tensors.views
        packed = {
            region.root: Packed(tensor, tilings[region].columns if region in tilings else 0)
            for region, tensor in zip(packed_stages(job, stages.tiling.regions), tensors.packed, strict=True)
        }
        # Products come in the order of their stages.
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
        along = lane_axis(axes, operation.lanes)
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


def _group_sizes(job: Job) -> Iterable[int]:
    device = profile(job)
    usual = dict.fromkeys(min(count, power_of_two(device.max_group_size)) for count in (64, 128, 256))
    return [device.stretch_items] if device.is_in_stretch else usual


@lru_cache(maxsize=64)
def _stages_of(config: Pipeline, job: Job) -> tuple[Stages, dict[Region, AnyTiling]]:
    tiling = tiling_of(job, config.tile, config.chunk, config.splits)
    assert isinstance(tiling, Tiling)
    stages = Stages(job, tiling, config.on_tensor_cores)
    divisions = map(Division, config.column_items, config.slices, config.k0)
    products = zip(stages.products.items(), divisions, strict=True)
    return stages, {region: shape.tiling(config.items, division) for (region, shape), division in products}


def _usual_tiles(job: Job) -> Iterator[tuple[Regions, tuple[int, ...], int]]:
    """The smallest first."""
    for regions in (job.streamed_regions, job.regions):
        if isinstance(regions, Regions):
            roles = roles_of(regions)
            widest = max((roles.extents[axis] for axis in roles.columns), default=1)
            columns = [dict.fromkeys(roles.columns, size) for size in _blocks(widest)]
            chunks = _blocks(index.largest(regions.stream.extent)) if regions.stream else [0]
            for rows, across, chunk in itertools.product(_row_boxes(roles), columns, chunks):
                yield regions, roles.sizes({**rows, **across}), chunk


def _blocks(extent: int) -> list[int]:
    return [size for size in BLOCKS if size < 2 * extent] or [BLOCKS[0]]


def _row_boxes(roles: Roles) -> list[Mapping[int, int]]:
    if len(roles.sides) >= 2:
        return _patches(roles)
    boxes = [roles.box_of_rows(count) for count in (1, 4, *BLOCKS)]
    return [box for number, box in enumerate(boxes) if box not in boxes[:number]]


def _patches(roles: Roles) -> list[Mapping[int, int]]:
    """Of an image's last two sides: nearly square, and nearly dividing it."""
    down, across = roles.sides[-2:]

    def lengths(axis: int) -> set[int]:
        extent = roles.extents[axis]
        return {ceiling_divide(extent, ceiling_divide(extent, most)) for most in PATCH_SIDES}

    patches = sorted(itertools.product(lengths(down), lengths(across)))
    square = [(height, width) for height, width in patches if height <= width <= 2 * height + 1] or patches
    others = {axis: QUAD * QUAD if axis in roles.channels else 1 for axis in roles.rows}
    return [{**others, down: height, across: width} for height, width in square]
