"""Configs and prices for convolution and matmul on tensor cores, alone or as siblings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.fusion.work import operations_in
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import round_up
from sketchfuse.ir.types import DType, TensorType

from .. import cost
from ..kernels.panels import is_packed, pack_panels, pad_axis
from ..kernels.product import only_dot, partial_types
from ..schedule import Job, Tensors, within
from ..tile.operations import TileProgram
from . import mma_timing
from .configs import QUAD, Teams, WarpTiling
from .limits import DeviceSchedule, dividing, is_power_of_two, profile
from .mma_tiles import best_configs
from .mma_timing import COSTS, FLOAT_BYTES, Costs, MmaProblem, Side
from .product import blocked_product, with_splits
from .tensor_cores import (
    F16,
    FRAGMENT,
    TF32,
    TF32_ROUNDING,
    WARP,
    WARP_GROUP,
    MatrixInstruction,
    instruction_for,
    twin_bytes,
)
from .timing import Problem

CONFIGS_KEPT = 6
MOST_SUMS = 128
MOST_BUFFERS = 8


@dataclass(frozen=True)
class Mma(DeviceSchedule):
    name = "mma"
    warp_rows: int
    warp_columns: int
    k0: int
    row_warps: int
    column_warps: int
    slices: int
    buffers: int
    """These are as in `WarpTiling`."""
    splits: int = 1
    """This many work-groups share the depth. A further launch then adds up their results."""
    wgmma: bool = False

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.is_one_product and job.leaves_tile_open and instruction_for(job, job.sketch.roots[0]) is not None

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls.of(*config) for config in best_configs(profile(job), problem_of(job))[:CONFIGS_KEPT]]

    @classmethod
    def of(cls, tiling: WarpTiling, splits: int) -> Self:
        shape = (tiling.warp_rows, tiling.warp_columns, tiling.k0, tiling.row_warps, tiling.column_warps)
        return cls(*shape, tiling.slices, tiling.buffers, splits, tiling.wgmma)

    def tiling(self, job: Job) -> WarpTiling:
        shape = (self.warp_rows, self.warp_columns, self.k0, self.row_warps, self.column_warps)
        return WarpTiling(_instruction(job), *shape, self.slices, self.buffers, wgmma=self.wgmma)

    def check(self, job: Job) -> Verdict:
        counts = {name: (getattr(self, name), 32) for name in ("k0", "row_warps", "column_warps", "slices")}
        sides = {"warp_rows": (self.warp_rows, 256), "warp_columns": (self.warp_columns, 256)}
        verdict = within(self.name, **sides, **counts, buffers=(self.buffers, MOST_BUFFERS), splits=(self.splits, 64))
        if not verdict:
            return verdict
        if self.warp_rows % FRAGMENT or self.warp_columns % FRAGMENT:
            return Verdict(self.name, f"warp_rows and warp_columns must be multiples of {FRAGMENT}")
        if (sums := self.warp_rows * self.warp_columns // WARP) > MOST_SUMS:
            return Verdict(self.name, f"a work-item would hold {sums} sums, and has room for {MOST_SUMS}")
        if not is_power_of_two(self.slices):
            return Verdict(self.name, f"slices must be a power of two, not {self.slices}")
        if self.wgmma and not (profile(job).has_wgmma and self.row_warps % WARP_GROUP == 0):
            return Verdict(self.name, f"wgmma needs the profile hopper, and row_warps in multiples of {WARP_GROUP}")
        if self.wgmma and not _instruction(job).has_wgmma:
            return Verdict(self.name, "wgmma is only for floats")
        # Weights that halves cannot hold take twice the steps.
        depth = index.largest(Product.of(job.sketch.roots[0]).depth)
        if self.buffers == 1 and depth > self.k0 * self.slices * TF32.depth:
            return Verdict(self.name, "with one buffer, one step must cover the depth")
        return verdict

    def work_items(self) -> int:
        return WARP * self.row_warps * self.column_warps * self.slices

    def local_bytes(self, job: Job) -> int:
        return self.tiling(job).local_elements * FLOAT_BYTES + twin_bytes(profile(job), self.work_items())

    def estimate(self, job: Job) -> float:
        return self.seconds(job, COSTS)

    def seconds(self, job: Job, costs: Costs) -> float:
        seconds = mma_timing.product_seconds(profile(job), problem_of(job), self.tiling(job), self.splits, costs)
        return mma_timing.launch_seconds(profile(job), costs) + seconds

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return partial_types(job.sketch, self.splits)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        roots, columns = job.sketch.roots, self.warp_columns * self.column_warps
        return (pack_lines(builder, roots, columns, _instruction(job)),) if is_packed(job, roots[0]) else ()

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        tiling = self.tiling(job)
        if tiling.instruction is F16 and not fits_halves(job.sketch.roots, tensors):
            tiling = replace(tiling, instruction=TF32)
        tiling = replace(tiling, width=self._width(job, tensors))
        registers = mma_timing.most_registers(profile(job), mma_timing.product_needs(tiling))
        grid = blocked_product(job, tensors, tiling)
        dot = replace(only_dot(grid), config=tiling)
        grid = replace(grid, body=(dot,), config=Teams(tiling.items, most_registers=registers))
        return with_splits(job, tensors, grid, tiling)

    def _width(self, job: Job, tensors: Tensors) -> int:
        """Of the vectors of results: 16 bytes if possible. Only packed weights surely have a line for each column."""
        stores_halves = all(tensors.views[value].dtype == DType.F16 for value in job.sketch.outputs)
        width = 8 if stores_halves and self.slices == self.splits == 1 and self.warp_columns % 32 == 0 else QUAD
        for root in job.sketch.roots:
            width = dividing(width, Product.of(root).columns)
        return max(width, 2) if tensors.packed else 2


def pack_lines(builder: Builder, roots: Sequence[Node], columns: int, instruction: MatrixInstruction) -> Value:
    """`[groups, panels, columns, depth]`, with whole instructions of depth."""
    lines = builder.add(ops.Transpose((0, 1, 3, 2)), pack_panels(builder, roots, columns))
    if instruction is TF32 and lines.dtype == DType.F32:
        lines = builder.add(ops.Mul(), lines, builder.constant(TF32_ROUNDING, DType.F32))
    step = max(instruction.depth, F16.depth)
    return pad_axis(builder, lines, 3, 0, round_up(lines.shape[3], step))


def fits_halves(roots: Iterable[Node], tensors: Tensors) -> bool:
    """The plan leaves a constant in float32 if it is too large for halves. Its product must then use TF32."""
    constants = (
        value.data
        for root in roots
        for value in root.inputs
        if value.data is not None and value in tensors.views and tensors.views[value].dtype == DType.F32
    )
    is_wide = any(tensors.views[value].dtype == DType.F32 for value in tensors.packed)
    return not is_wide and all(np.abs(data).max() <= np.finfo(np.float16).max for data in constants)


def side_of(job: Job, sketch: Sketch, root: Node, number: int, instruction: MatrixInstruction) -> Side:
    """For the root's operand of that number, as far as is known before tensors have their layouts."""
    if number == 1 and is_packed(job, root):
        return Side(True)
    product, nodes = Product.of(root), sketch.part([root.inputs[number]])
    may_turn = number == 1 and instruction.can_transpose
    runs = (product.channels, product.columns) if may_turn else (product.channels,)
    piece = max(dividing(instruction.cell, extent) for extent in runs)
    is_as_stored = all(map(is_floating, nodes.nodes)) and not (number == 0 and product.fill)
    return Side(piece == instruction.cell and is_as_stored, piece, operations_in(nodes))


def memory_seconds(job: Job) -> float:
    moved = cost.moved_bytes(job)
    return moved / job.target.rates.bandwidth(moved)


@lru_cache(maxsize=64)
def problem_of(job: Job) -> MmaProblem:
    sketch, instruction = job.sketch, _instruction(job)
    elements = sum(index.likely(root.output.type.elements) for root in sketch.roots)
    read_after = {value for stage in job.stages for value in stage.epilogue.inputs if value in sketch.inputs}
    result_bytes = sum(cost.touched_bytes(job, value) for value in (*read_after, *sketch.outputs))
    return MmaProblem(
        Problem.of(job),
        instruction,
        side_of(job, sketch, sketch.roots[0], 0, instruction),
        side_of(job, sketch, sketch.roots[0], 1, instruction),
        round(job.work.other / elements),
        round(result_bytes / elements),
        memory_seconds(job),
    )


def _instruction(job: Job) -> MatrixInstruction:
    instruction = instruction_for(job, job.sketch.roots[0])
    assert instruction is not None
    return instruction
