"""Configs and prices for convolution and matmul, alone or as siblings."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.tiling import blocks
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import ceiling_divide
from sketchfuse.ir.types import DType, TensorType

from ..kernels.accesses import Views, main_address
from ..kernels.panels import is_packed, pack_panels, panel_counts
from ..kernels.product import Blocking, only_dot, partial_types, product_grid, split_depth
from ..schedule import Job, Tensors, within
from ..tile.microkernel import WORD_BYTES
from ..tile.operations import Dot, Grid, Read, TileProgram
from . import timing
from .configs import QUAD, AnyTiling, GroupTiling, Teams, in_quads
from .limits import (
    DeviceSchedule,
    dividing,
    is_power_of_two,
    profile,
    usual_group_size,
    vector_width,
    with_overhead,
)
from .tensor_cores import instruction_for
from .tiles import SPLITS, best_direct, best_staged, direct_width
from .timing import Problem
from .words import as_words, takes_words

SHORTEST_HALF_STEP = 16
"""Over fewer products, widening their sum costs what half arithmetic saved."""


@dataclass(frozen=True)
class ProductSchedule(DeviceSchedule):
    m0: int
    n0: int
    k0: int
    row_items: int
    column_items: int
    slices: int
    """These are as in `GroupTiling`."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return job.is_one_product

    @abstractmethod
    def tiling(self, job: Job) -> GroupTiling: ...

    def check(self, job: Job) -> Verdict:
        items = {name: (getattr(self, name), 1024) for name in ("row_items", "column_items", "slices")}
        if not is_power_of_two(self.slices):
            return Verdict(self.name, f"slices must be a power of two, not {self.slices}")
        return within(self.name, m0=(self.m0, 32), k0=(self.k0, 64), **items) and vector_width(self.name, "n0", self.n0)

    def work_items(self) -> int:
        return self.row_items * self.column_items * self.slices

    def local_bytes(self, job: Job) -> int:
        return in_quads(self.tiling(job).local_elements) * job.sketch.roots[0].output.dtype.arithmetic.size

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        roots = job.sketch.roots
        if not is_packed(job, roots[0]):
            return ()
        panels = pack_panels(builder, roots, self.n0 * self.column_items)
        return (as_words(builder, panels) if takes_words(job) else panels,)

    def _panels(self, job: Job) -> int:
        return index.likely(sum(panel_counts(job.sketch.roots, self.n0 * self.column_items)))

    def _with_overhead(self, job: Job, root_seconds: float, left_readers: int) -> float:
        """`left_readers` is how many times each element of the left matrix is fetched."""
        root, problem = job.sketch.roots[0], Problem.of(job)
        fetched = left_readers * problem.groups * problem.rows * problem.depth
        rereads = fetched / index.likely(root.inputs[0].type.elements)
        if not is_packed(job, root):
            rereads = max(rereads, ceiling_divide(problem.rows, self.m0 * self.row_items))
        return with_overhead(job, root_seconds, rereads)

    def _grid(self, job: Job, tensors: Tensors, tiling: GroupTiling) -> Grid:
        return with_item_tiling(blocked_product(job, tensors, tiling), tiling, tensors.views)


@dataclass(frozen=True)
class Direct(ProductSchedule):
    """ACL's style: register tiles whose operands come straight from memory. With one slice it needs no local memory."""

    name = "direct"

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        problem = _problem(job)
        is_half = _offers_halves(job) and not job.descriptor and problem.depth >= 4 * SHORTEST_HALF_STEP
        found = best_direct(profile(job), problem, job.descriptor, job.uses_image)
        configs = [cls(best.m0, best.n0, best.k0, best.row_items, best.column_items, best.slices) for best in found]
        return [replace(config, k0=SHORTEST_HALF_STEP) for config in configs] if is_half else configs

    def tiling(self, job: Job) -> GroupTiling:
        width = direct_width(profile(job), self.n0, job.uses_image)
        return GroupTiling(
            self.m0, self.n0, self.k0, self.row_items, self.column_items, self.slices, width, image=job.uses_image
        )

    def check(self, job: Job) -> Verdict:
        verdict = job.allows_tile((self.m0, self.n0, self.k0)) and super().check(job)
        return verdict and (self._check_image(job) if job.uses_image else ACCEPTED)

    def _check_image(self, job: Job) -> Verdict:
        device, weights, product = profile(job), job.sketch.roots[0].inputs[1], Product.of(job.sketch.roots[0])
        size = self._panels(job) * self.n0 * self.column_items // QUAD, index.largest(product.groups * product.depth)
        if device.max_image_size == (0, 0):
            problem = f"the device profile {device.name} has no images"
        elif weights.dtype not in (DType.F32, DType.F16):
            problem = f"an image holds f32 or f16, not {weights.dtype}"
        elif not weights.is_constant:
            problem = "an image is filled once, so the weights must be constant"
        elif self.n0 % QUAD:
            problem = f"a pixel holds four output channels, so n0 must be 4, 8 or 16, not {self.n0}"
        elif any(side > most for side, most in zip(size, device.max_image_size, strict=True)):
            sizes = (" by ".join(map(str, sides)) for sides in (size, device.max_image_size))
            problem = "the weights need an image of {} pixels, but the device profile allows {}".format(*sizes)
        else:
            return ACCEPTED
        return Verdict("export_to_cl_image", f"export_to_cl_image: {problem}")

    def estimate(self, job: Job) -> float:
        seconds = timing.direct_seconds(profile(job), _problem(job), self.tiling(job))
        return self._with_overhead(job, seconds, self._panels(job) * self.column_items)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        packed = super().pack(job, builder)
        # An image has a row for each step of the depth.
        return (builder.add(ops.Transpose((0, 2, 1, 3)), *packed),) if job.uses_image else packed

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        # Halves are multiplied only if both operands are stored as halves, so that both are known to be in range.
        operand = job.sketch.roots[0].inputs[0]
        is_stored = operand in job.sketch.inputs and tensors.weights is not None
        are_halves = is_stored and all(tensors.views[value].dtype == DType.F16 for value in (operand, *tensors.packed))
        halves = _offers_halves(job) and self.k0 >= SHORTEST_HALF_STEP and are_halves
        return (self._grid(job, tensors, replace(self.tiling(job), halves=halves, words=takes_words(job))),)


@dataclass(frozen=True)
class Staged(ProductSchedule):
    """For desktop GPUs: a work-group shares blocks of both operands through local memory."""

    buffers: int

    def tiling(self, job: Job) -> GroupTiling:
        shape = self.m0, self.n0, self.k0, self.row_items, self.column_items, self.slices
        return GroupTiling(*shape, stages_left=True, stages_right=True, buffers=self.buffers)

    def check(self, job: Job) -> Verdict:
        if self.n0 % QUAD or self.k0 % QUAD:
            return Verdict(self.name, f"n0 and k0 must be multiples of {QUAD}")
        return super().check(job) and within(self.name, buffers=(self.buffers, 2))


@dataclass(frozen=True)
class Tiled(Staged):
    name = "tiled"
    splits: int
    """This many work-groups share the depth. A further launch then adds up their results."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        return super().suits(job) and profile(job).fast_local_memory and job.leaves_tile_open

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        if instruction_for(job, job.sketch.roots[0]):
            return []
        return [
            cls(best.m0, best.n0, best.k0, best.row_items, best.column_items, best.slices, best.buffers, splits)
            for best, splits in best_staged(profile(job), _problem(job), SPLITS[-1])
        ]

    def check(self, job: Job) -> Verdict:
        return super().check(job) and within(self.name, splits=(self.splits, 64))

    def estimate(self, job: Job) -> float:
        seconds = timing.tiled_seconds(profile(job), _problem(job), self.tiling(job), self.splits)
        return self._with_overhead(job, seconds, self._panels(job))

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return partial_types(job.sketch, self.splits)

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        tiling = replace(self.tiling(job), words=takes_words(job))
        return with_splits(job, tensors, self._grid(job, tensors, tiling), tiling)


def blocked_product(job: Job, tensors: Tensors, tiling: AnyTiling) -> Grid:
    """A point takes one work-group's block."""
    blocking = Blocking(partial(blocks, size=tiling.rows), partial(blocks, size=tiling.columns), tiling.columns)
    return product_grid(job.sketch, job.stages, blocking, tensors.weights)


def with_splits(job: Job, tensors: Tensors, grid: Grid, tiling: AnyTiling) -> TileProgram:
    """Shares the depth among as many work-groups as the temporaries have room for, if there are any."""
    if not tensors.temporaries:
        return (grid,)
    first, *adding = split_depth(grid, job.stages, tensors.temporaries, tiling.step_elements, partial(dividing, QUAD))
    return first, *(replace(later, config=Teams(1, usual_group_size(job))) for later in adding)


def with_item_tiling(grid: Grid, tiling: GroupTiling, views: Views) -> Grid:
    """For a grid that is one `dot`."""
    return replace(grid, body=(with_tiling(only_dot(grid), tiling, views),), config=Teams(tiling.items))


def with_tiling(dot: Dot, tiling: GroupTiling, views: Views) -> Dot:
    """The operation under a tiling, to which this adds the direction in which the right operand is fetched."""
    if isinstance(dot.right, Read) and tiling.stages_right and dot.depth.variable.extent % QUAD == 0:
        address = main_address(dot.formula, dot.right, views)
        along_depth = address is not None and index.stride(address, dot.depth.position) == 1
        tiling = replace(tiling, right_along_depth=along_depth)
    return replace(dot, config=tiling)


def _problem(job: Job) -> Problem:
    problem = Problem.of(job)
    return problem._replace(depth=problem.depth // WORD_BYTES, piece=1) if takes_words(job) else problem


def _offers_halves(job: Job) -> bool:
    return job.precision == DType.F16 and profile(job).half_arithmetic
