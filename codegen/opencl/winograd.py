"""Configs and prices for Winograd convolution in three launches."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.types import DType, TensorType

from ..kernels.winograd import Blocks, in_three_grids, pack_points, point_types
from ..schedule import Job, Tensors
from ..tile.operations import TileProgram
from ..tile.transforms import Transforms
from . import timing
from .configs import QUAD, Teams
from .limits import dividing, overhead_seconds, profile, usual_group_size
from .product import Staged, with_item_tiling
from .tiles import best_staged
from .timing import Problem

TAPS = 3
OUTPUTS = (2, 4)
FEWEST_CHANNELS = 16
CONFIGS_KEPT = 2


@dataclass(frozen=True)
class Winograd(Staged):
    name = "winograd"
    outputs: int
    """The side of an output tile. The other fields are for the products."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        if job.form is not Form.PRODUCT or not (profile(job).fast_local_memory and job.leaves_tile_open):
            return False
        product = _convolution(job)
        return (
            product.sliding is not None
            and (product.window, product.sliding.stride, product.sliding.dilation) == ((TAPS, TAPS), (1, 1), (1, 1))
            and product.groups == 1
            and index.largest(product.channels) >= FEWEST_CHANNELS
            # The transforms magnify the rounding of weights to 16 bits, and are too dear to repeat at each call.
            and product.dtype == job.precision == DType.F32
            and not profile(job).allows_tf32
            and job.sketch.roots[0].inputs[1].is_constant
        )

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [
            cls(best.m0, best.n0, best.k0, best.row_items, best.column_items, best.slices, best.buffers, outputs)
            for outputs in OUTPUTS
            for best, _ in best_staged(profile(job), _at_points(job, outputs), 1)[:CONFIGS_KEPT]
        ]

    def check(self, job: Job) -> Verdict:
        if self.outputs not in OUTPUTS:
            return Verdict(self.name, f"outputs must be one of {OUTPUTS}, not {self.outputs}")
        return super().check(job)

    def estimate(self, job: Job) -> float:
        problem, rates = _at_points(job, self.outputs), profile(job).rates
        moved = sum(index.likely(points.elements) * problem.element_bytes for points in self.temporaries(job))
        weights = problem.groups * problem.depth * problem.columns[0] * problem.element_bytes
        transforms = timing.TRANSFORM_LAUNCHES * rates.launch_seconds + 1.5 * moved / rates.bandwidth(moved)
        products = timing.tiled_seconds(profile(job), problem, self.tiling(job), 1) + weights / rates.memory / 2
        return overhead_seconds(job, (Transforms(self.outputs, TAPS).size / self.outputs) ** 2) + products + transforms

    @property
    def _sizes(self) -> Blocks:
        return Blocks(self.outputs, self.m0 * self.row_items, self.n0 * self.column_items, 1)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        return (pack_points(builder, job.sketch.roots[0], self._sizes),)

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        return point_types(_convolution(job), self.outputs)

    def program(self, job: Job, tensors: Tensors) -> TileProgram:
        inputs, products, results = in_three_grids(job.sketch, self._sizes, *tensors.packed, *tensors.temporaries)
        alone = Teams(1, usual_group_size(job))
        products = with_item_tiling(products, self.tiling(job), tensors.views)
        return replace(inputs, config=alone), products, replace(results, config=alone)


def _convolution(job: Job) -> Product:
    return Product.of(job.sketch.roots[0])


def _at_points(job: Job, outputs: int) -> Problem:
    """A product of tiles and weights for each point of a transformed tile."""
    inputs, products = point_types(_convolution(job), outputs)
    points, tiles, channels = map(index.likely, inputs.shape)
    return Problem(
        points, tiles, (index.likely(products.shape[2]),), channels, 1, dividing(QUAD, channels), DType.F32.size
    )
