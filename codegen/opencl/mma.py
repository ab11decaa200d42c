"""Configs and prices for convolution and matmul on tensor cores, alone or as siblings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from itertools import product as combinations
from typing import Self

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.fusion.tiling import blocks
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.fusion.work import operations_in
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import ceiling_divide
from sketchfuse.ir.types import DType, TensorType

from .. import cost
from ..kernels.panels import is_packed, pack_panels, pad_axis
from ..kernels.product import Blocking, partial_types, product_grid, split_depth
from ..schedule import Job, Tensors, within
from ..target.device import DeviceProfile
from ..tile.operations import Dot, TileProgram
from . import mma_timing
from .configs import QUAD, Teams, WarpTiling
from .limits import DeviceSchedule, dividing, power_of_two, profile, usual_group_size
from .mma_timing import COSTS, FLOAT_BYTES, Costs, Side, Task
from .tensor_cores import (
    BYTES,
    F16,
    FRAGMENT,
    TF32,
    TF32_ROUNDING,
    WARP,
    WARP_GROUP,
    MatrixInstruction,
    instruction_for,
)
from .timing import Problem

CONFIGS_KEPT = 6
SHAPES_REFINED = 16
MOST_SUMS = 128
MOST_CELLS = 16
"""That one work-item fetches at each step."""
MOST_BUFFERS = 8
SPLITS = (1, 2, 3, 4, 6, 8)
WARP_TILES = ((16, 16), (16, 32), (32, 16), (16, 48), (32, 32), (16, 64), (32, 48), (32, 64), (64, 32), (64, 64))
WGMMA_TILES = (
    (16, 16),
    (16, 32),
    (16, 48),
    (16, 64),
    (16, 96),
    (16, 128),
    (16, 192),
    (16, 256),
    (32, 64),
    (32, 96),
    (32, 128),
)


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
        return [cls.of(*config) for config in best_configs(profile(job), task_of(job))[:CONFIGS_KEPT]]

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
        if self.slices != power_of_two(self.slices):
            return Verdict(self.name, f"slices must be a power of two, not {self.slices}")
        if self.wgmma and not (profile(job).has_wgmma and self.row_warps % WARP_GROUP == 0):
            return Verdict(self.name, f"wgmma needs the profile hopper, and row_warps in multiples of {WARP_GROUP}")
        if self.wgmma and _instruction(job) is BYTES:
            return Verdict(self.name, "wgmma is only for floats")
        # Weights that halves cannot hold take twice the steps.
        if (
            self.buffers == 1
            and index.largest(Product.of(job.sketch.roots[0]).depth) > self.k0 * self.slices * TF32.depth
        ):
            return Verdict(self.name, "with one buffer, one step must cover the depth")
        return verdict

    def work_items(self) -> int:
        return WARP * self.row_warps * self.column_warps * self.slices

    def local_bytes(self, job: Job) -> int:
        return self.tiling(job).local_elements * FLOAT_BYTES + twin_bytes(job, self.work_items())

    def estimate(self, job: Job) -> float:
        return self.seconds(job, COSTS)

    def seconds(self, job: Job, costs: Costs) -> float:
        seconds = mma_timing.product_seconds(profile(job), task_of(job), self.tiling(job), self.splits, costs)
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
        blocking = Blocking(partial(blocks, size=tiling.rows), partial(blocks, size=tiling.columns), tiling.columns)
        teams = Teams(
            tiling.items, most_registers=mma_timing.most_registers(profile(job), mma_timing.product_needs(tiling))
        )
        grid = product_grid(job.sketch, job.stages, blocking, next(iter(tensors.packed), None))
        (dot,) = grid.body
        assert isinstance(dot, Dot)
        grid = replace(grid, body=(replace(dot, config=tiling),), config=teams)
        if self.splits == 1:
            return (grid,)
        first, *adding = split_depth(grid, job.stages, tensors.temporaries, tiling.depth, partial(dividing, QUAD))
        return first, *(replace(later, config=Teams(1, usual_group_size(job))) for later in adding)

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
    return pad_axis(builder, lines, 3, 0, ceiling_divide(lines.shape[3], step) * step)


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


def twin_bytes(job: Job, items: int) -> int:
    """Twins pass registers from lane to lane through local memory."""
    return 32 * items if profile(job).twins else 0


def side_of(job: Job, sketch: Sketch, root: Node, number: int, instruction: MatrixInstruction) -> Side:
    """As far as is known before tensors have their layouts."""
    if number == 1 and is_packed(job, root):
        return Side(True)
    product, nodes = Product.of(root), sketch.part([root.inputs[number]])
    may_turn = number == 1 and instruction is not BYTES
    runs = (product.channels, product.columns) if may_turn else (product.channels,)
    piece = max(dividing(instruction.cell, extent) for extent in runs)
    is_as_stored = all(map(is_floating, nodes.nodes)) and not (number == 0 and product.fill)
    return Side(piece == instruction.cell and is_as_stored, piece, operations_in(nodes))


def memory_seconds(job: Job) -> float:
    moved = sum(cost.touched_bytes(job, value) for value in (*job.sketch.inputs, *job.sketch.outputs))
    return moved / job.target.rates.bandwidth(moved)


@lru_cache(maxsize=64)
def task_of(job: Job) -> Task:
    sketch, instruction = job.sketch, _instruction(job)
    elements = sum(index.likely(root.output.type.elements) for root in sketch.roots)
    read_after = {value for stage in job.stages for value in stage.epilogue.inputs if value in sketch.inputs}
    result_bytes = sum(cost.touched_bytes(job, value) for value in (*read_after, *sketch.outputs))
    return Task(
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


@lru_cache(maxsize=1024)
def best_configs(device: DeviceProfile, task: Task) -> list[tuple[WarpTiling, int]]:
    """Each with the number of work-groups that share the depth, the cheapest first.

    Each shape is first priced with one depth of step and one number of buffers, and only the best few with others.
    """

    def price(config: tuple[WarpTiling, int]) -> float:
        return mma_timing.product_seconds(device, task, *config)

    firsts = sorted(_first_configs(device, task.problem, task.instruction, task.right.is_copy), key=price)
    others = (each for config in firsts[:SHAPES_REFINED] for each in _steps(device, task.problem, *config))
    return [*sorted(others, key=price), *firsts[SHAPES_REFINED:]]


@lru_cache(maxsize=256)
def _first_configs(
    device: DeviceProfile, problem: Problem, instruction: MatrixInstruction, has_lines: bool
) -> list[tuple[WarpTiling, int]]:
    return [
        config
        for shape in _usual_shapes(device, problem, instruction, has_lines)
        for splits in SPLITS
        if splits == 1
        or device.compute_units / 2 < problem.blocks(shape.rows, shape.columns) * splits <= device.compute_units
        for config in islice(_steps(device, problem, shape, splits), 1)
    ]


def _steps(device: DeviceProfile, problem: Problem, shape: WarpTiling, splits: int) -> Iterator[tuple[WarpTiling, int]]:
    """The shape with each useful depth of step and number of buffers."""
    for k0 in (4, 2, 1):
        depth = k0 * shape.slices * shape.instruction.depth
        steps = ceiling_divide(problem.depth, splits * depth)
        is_too_deep = (k0 > 1 and depth >= 2 * problem.depth) or (splits > 1 and steps < 2)
        if not is_too_deep and 2 * k0 * shape.slices * (shape.rows + shape.columns) <= MOST_CELLS * shape.items:
            tiling = replace(shape, k0=k0)
            yield from ((replace(tiling, buffers=count), splits) for count in _buffer_counts(device, tiling, steps))


def _usual_shapes(
    device: DeviceProfile, problem: Problem, instruction: MatrixInstruction, has_lines: bool
) -> Iterator[WarpTiling]:
    sizes = [device.stretch_items] if device.is_in_stretch else [128, 256]
    tiles = [(*tile, False) for tile in WARP_TILES]
    tiles += [(*tile, True) for tile in WGMMA_TILES if device.has_wgmma and has_lines and instruction is not BYTES]
    most_rows, most_columns = max(2 * problem.rows, 17), max(2 * max(problem.columns), 17)
    for (rows, columns, wgmma), row_warps, column_warps, items in combinations(
        tiles, (1, 2, 4, 8), (1, 2, 4, 8), sizes
    ):
        slices = items // (WARP * row_warps * column_warps)
        if slices == 0 or items > device.max_group_size or (wgmma and row_warps % WARP_GROUP):
            continue
        shape = WarpTiling(instruction, rows, columns, 1, row_warps, column_warps, slices, wgmma=wgmma)
        groups = problem.blocks(shape.rows, shape.columns)
        is_smallest = rows == columns == FRAGMENT and groups <= device.compute_units
        is_too_large = shape.rows >= most_rows or shape.columns >= most_columns
        # Slices are for products that could not otherwise fill the device.
        is_too_fine = slices > 1 and (groups > 4 * device.compute_units or shape.depth >= 2 * problem.depth)
        if not is_too_fine and (is_smallest or not is_too_large):
            yield shape


def _buffer_counts(device: DeviceProfile, tiling: WarpTiling, steps: int) -> list[int]:
    """As many as are useful and fit: beside another group on a compute unit, alone there, or beside more."""
    step_bytes = (tiling.rows + tiling.columns) * tiling.line_elements * FLOAT_BYTES
    limit = device.local_memory_bytes - (32 * tiling.items if device.twins else 0)
    rooms = [limit] if device.is_in_stretch else [min(limit, room << 10) for room in (112, 224, 74, 55)]
    counts = (min(room // step_bytes, max(steps, 2), 6 if device.is_in_stretch else 4) for room in rooms)
    return [count for count in dict.fromkeys(counts) if count >= 2 and tiling.partial_elements * FLOAT_BYTES <= limit]
