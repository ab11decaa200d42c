"""Configs and prices for streamed pipelines of matmuls and row reductions, such as attention, on tensor cores.

Each warp takes some rows through every stage, so tiles stay in its registers, in the layout of a matrix instruction's
results. Only the right operands pass through local memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import hypot
from typing import Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Phase, Region, Regions
from sketchfuse.ir.fusion.tiling import Tiling, count_of
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import ceiling_divide, round_up

from ..kernels import tilings
from ..kernels.holding import Style
from ..kernels.panels import is_packed
from ..kernels.pipeline import Packed, packed_stages, pipeline_grids
from ..schedule import Job, Tensors, within
from ..tile import operations as tile
from ..tile.operations import Place, TileProgram
from . import mma_timing, timing
from .configs import RowWarps, WarpTiling
from .lane_locality import check_lane_locality
from .limits import DeviceSchedule, profile
from .mma import MOST_BUFFERS, fits_halves, memory_seconds, pack_lines, side_of
from .mma_timing import COSTS, FLOAT_BYTES, Costs
from .tensor_cores import F16, FRAGMENT, TF32, WARP, WORDS_DEEP, instruction_for, twin_bytes
from .timing import Needs, Work

STYLE = Style(lambda length, _: length, carries_in_registers=True, place=Place.REGISTERS)
CONFIGS_KEPT = 4
CHUNKS = (32, 64, 128)
MOST_REGISTERS = 230
OTHER_REGISTERS = 44
"""For addresses, and for what rows carry."""


@dataclass(frozen=True)
class Fragments(DeviceSchedule):
    name = "fragments"
    tile: tuple[int, ...]
    """A work-group's part of the output: a size for each axis."""
    chunk: int
    """How much of the streamed reduction is in hand at a time."""
    warps: int
    buffers: int
    """How many chunks of the right operands local memory holds."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        if not (profile(job).compute_capability and job.form is Form.COMPOUND and job.may_pack):
            return False
        regions = job.streamed_regions
        products = tilings.tiled_stages(regions) if isinstance(regions, Regions) else []
        return bool(products) and all(
            isinstance(region.root.operator, ops.MatMul)
            and region.phase in (Phase.INSIDE, Phase.CARRIED)
            and instruction_for(job, region.root)
            for region in products
        )

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        """If none fits, the first says why."""
        usual = cls.usual_configs(job)
        fitting = sorted((config for config in usual if config._fits(job)), key=lambda config: config.estimate(job))
        return fitting[:CONFIGS_KEPT] or usual[:1]

    @classmethod
    def usual_configs(cls, job: Job) -> list[Self]:
        """The smallest first."""
        device, regions = profile(job), job.streamed_regions
        assert isinstance(regions, Regions) and regions.stream is not None
        roles, length = tilings.roles_of(regions), index.largest(regions.stream.extent)
        sizes = [device.stretch_items] if device.is_in_stretch else [128, 256]
        chunks = [chunk for chunk in CHUNKS if chunk < 2 * length] or CHUNKS[:1]
        # Where every group has the same size, half its warps may do without rows, so that more compute units have some.
        heights = (FRAGMENT // 2, FRAGMENT) if device.is_in_stretch else (FRAGMENT, 2 * FRAGMENT)
        configs = []
        for items, warp_rows, chunk in itertools.product(sizes, heights, chunks):
            warps, buffer_counts = items // WARP, (2, 4) if length > 2 * chunk else (2,)
            box = roles.sizes(roles.box_of_rows(warps * warp_rows))
            configs += [cls(box, chunk, warps, buffers) for buffers in buffer_counts]
        return list(dict.fromkeys(configs))

    def check(self, job: Job) -> Verdict:
        verdict = within(
            self.name, warps=(self.warps, 32), buffers=(self.buffers, MOST_BUFFERS), chunk=(self.chunk, 512)
        )
        if verdict and (self.chunk % FRAGMENT or self.buffers < 2):
            return Verdict(self.name, f"chunk must be a multiple of {FRAGMENT}, and buffers at least 2")
        return verdict and self._fits(job) and check_lane_locality(_layout_of(self, job).grid(None))

    def _fits(self, job: Job) -> Verdict:
        tiling = tilings.tiling_of(job, self.tile, self.chunk)
        if isinstance(tiling, Verdict):
            return tiling
        if not (verdict := tilings.check_tiling(tiling)):
            return verdict
        if (registers := _layout_of(self, job).registers) > MOST_REGISTERS:
            return Verdict(tilings.RULE, f"a work-item would need {registers} registers, and has {MOST_REGISTERS}")
        if (needed := self.local_bytes(job)) > profile(job).local_memory_bytes:
            return Verdict(tilings.RULE, f"its operands would take {needed} bytes of local memory")
        return ACCEPTED

    def work_items(self) -> int:
        return WARP * self.warps

    def local_bytes(self, job: Job) -> int:
        return _layout_of(self, job).needs.local_bytes + twin_bytes(profile(job), self.work_items())

    def estimate(self, job: Job) -> float:
        return self.seconds(job, COSTS)

    def seconds(self, job: Job, costs: Costs) -> float:
        return mma_timing.launch_seconds(profile(job), costs) + _layout_of(self, job).seconds(costs)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        return tuple(
            pack_lines(builder, [region.root], shape.columns, shape.instruction)
            for region, shape in _layout_of(self, job).products.items()
            if is_packed(job, region.root)
        )

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        layout = _layout_of(self, job)
        takes_halves = any(shape.instruction is F16 for shape in layout.products.values())
        if takes_halves and not fits_halves([region.root for region in layout.products], tensors):
            # TF32 takes twice the room. A narrower chunk would need the weights packed otherwise.
            layout = _Layout(replace(self, buffers=2), job, widens=True)
            if layout.needs.local_bytes > profile(job).local_memory_bytes:
                raise UserError(
                    f"the weights of {job.sketch.roots[0].name!r} or its neighbour are too large for halves, and "
                    "their kernel has no room for float32; use --precision tf32"
                )
        grid, pending = layout.grid(tensors.packed), iter(layout.products.values())

        def configure(operation: tile.Operation) -> tile.Operation:
            return replace(operation, config=next(pending)) if isinstance(operation, tile.Dot) else operation

        registers = mma_timing.most_registers(profile(job), layout.needs)
        config = RowWarps(self.warps, layout.rows, layout.needs.local_bytes // FLOAT_BYTES, registers)
        return (tile.configured(grid, configure, config),)


class _Layout:
    """What follows from a config."""

    def __init__(self, config: Fragments, job: Job, widens: bool = False) -> None:
        """`widens` puts TF32 in place of halves."""
        tiling = tilings.tiling_of(job, config.tile, config.chunk)
        assert isinstance(tiling, Tiling)
        self.job, self.tiling, self.buffers = job, tiling, config.buffers
        self.products: dict[Region, WarpTiling] = {}
        for region in tilings.tiled_stages(tiling.regions):
            self.rows, columns = tilings.rows_and_columns(region, [own.most for own in tiling.box(region)])
            instruction = TF32 if widens else instruction_for(job, region.root)
            assert instruction is not None
            is_carried = region.phase is Phase.CARRIED
            depth = tiling.range_of(region.over[0]).most if is_carried else index.largest(Product.of(region.root).depth)
            self.products[region] = WarpTiling(
                instruction,
                ceiling_divide(self.rows, FRAGMENT * config.warps) * FRAGMENT,
                round_up(columns, FRAGMENT),
                ceiling_divide(depth, instruction.depth),
                config.warps,
                buffers=config.buffers,
                left_is_small=region.repaired_for is not None,
            )
        self.first = next(iter(self.products.values()))
        # Each product has its sums, and those that read a fixed operand have all of that too.
        held = sum(
            shape.warp_rows * (shape.columns + (0 if region.phase is Phase.CARRIED else WORDS_DEEP * shape.k0)) // WARP
            for region, shape in self.products.items()
        )
        self.registers = held + OTHER_REGISTERS
        step = sum(shape.columns * shape.line_elements for shape in self.products.values())
        buffers = min(config.buffers, index.largest(count_of(tiling.chunk)))
        self.needs = Needs(self.first.items, self.registers, buffers * step * FLOAT_BYTES)

    def grid(self, packed: Sequence[Value] | None) -> tile.Grid:
        """Without `packed`, the weights as the model has them stand in for those."""
        weighted = packed_stages(self.job, self.tiling.regions)
        tensors = [region.root.inputs[1] for region in weighted] if packed is None else packed
        panels = {
            region.root: Packed(tensor, self.products[region].columns)
            for region, tensor in zip(weighted, tensors, strict=True)
        }
        (grid,) = pipeline_grids(self.tiling, STYLE, panels)
        return grid

    def seconds(self, costs: Costs) -> float:
        job, first, turns = self.job, self.first, self.tiling.likely_chunks
        # Of one turn: a work-item's instructions, and the group's matrix instructions and cells.
        instructions, products, local_cells, fetched_cells = costs.per_step, 0, 0, 0
        is_copied, once = True, Work()
        warps = min(first.row_warps, ceiling_divide(self.rows, FRAGMENT))
        for region in self.tiling.regions.regions:
            sizes, shape = tilings.sizes_of(self.tiling, region), self.products.get(region)
            operations = tilings.elementwise_operations(self.tiling, region, sizes, keeps_left=True)
            elements = sizes.elements * (1 if shape else sizes.combined) * sizes.turns
            work_of_tile = costs.per_operation * operations + costs.per_held * elements
            # Warps also go through the rows that they have room for and the tile lacks.
            instructions += work_of_tile * (first.rows / self.rows) / (turns * first.items)
            if stored := sum(value.dtype.size for value in region.stage.stored):
                once += mma_timing.ending_work(first, sizes.elements, 0, stored, costs)
            if shape:
                side = side_of(job, region.stage.sketch, region.root, 1, shape.instruction)
                fragments, pairs = shape.warp_rows // FRAGMENT, shape.columns // FRAGMENT
                cells, loads = 2 * shape.k0 * shape.columns, shape.k0 * pairs
                # Fragments of TF32 come a word or two at a time.
                instructions += loads * ((1 if shape.instruction is F16 else costs.per_tf32_fragment) + 2 * fragments)
                instructions += mma_timing.fetching(side, cells, shape, 1, costs)
                products += 2 * loads * fragments * warps
                local_cells, fetched_cells = local_cells + loads * warps * WARP + cells, fetched_cells + cells
                is_copied &= side.is_copy
        active = replace(first, row_warps=warps)
        step = mma_timing.step_work(active, instructions, products, local_cells, fetched_cells, costs)
        work = mma_timing.with_waits(step, turns, self.buffers, is_copied, costs) + once
        seconds = timing.kernel_seconds(profile(job), self.tiling.likely_tiles, self.needs, work)
        return hypot(seconds, costs.memory_share * memory_seconds(job))


@lru_cache(maxsize=128)
def _layout_of(config: Fragments, job: Job) -> _Layout:
    return _Layout(config, job)
