"""Winograd convolution in three launches: transform the tiles, multiply at each point, and transform back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.types import DType, TensorType

from .. import cost
from ..kernels.panels import as_matrices, pad_axis
from ..kernels.winograd import Transforms, tile_grid
from ..schedule import Job
from ..tir.vectors import lanes
from . import teams, timing
from .limits import profile, usual_group_size
from .multiplier import Block
from .products import Problem
from .tiled import QUAD, Staged, best_configs, local_elements, multiply

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.opencl.function import OpenClFunction

TAPS = 3
OUTPUTS = (2, 4)
FEWEST_CHANNELS = 16
CONFIGS_KEPT = 2


def _convolution(job: Job) -> Product:
    return Product.of(job.sketch.roots[0])


def _at_points(job: Job, outputs: int) -> Product:
    """A product of tiles and weights for each point of a transformed tile."""
    convolution, points = _convolution(job), Transforms(outputs, TAPS).size ** 2
    tiles, channels = index.product(tile_grid(_convolution(job), outputs)), convolution.channels
    shapes = (points, tiles, channels), (points, channels, convolution.columns)
    return Product(ops.MatMul(), *(TensorType(DType.F32, shape) for shape in shapes))


@dataclass(frozen=True)
class Winograd(Staged):
    name = "winograd"
    outputs: int
    """The side of an output tile. The other fields are for the products."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        if job.form is not placement.Form.PRODUCT or not (profile(job).fast_local_memory and job.leaves_tile_open):
            return False
        product = _convolution(job)
        return (
            product.sliding is not None
            and (product.window, product.sliding.stride, product.sliding.dilation) == ((TAPS, TAPS), (1, 1), (1, 1))
            and product.groups == 1
            and index.largest(product.channels) >= FEWEST_CHANNELS
            # The transforms magnify the rounding of weights to 16 bits, and are too dear to repeat at each call.
            and product.dtype == job.precision == DType.F32
            and job.sketch.roots[0].inputs[1].is_constant
        )

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        for outputs in OUTPUTS:
            problem = Problem.of_products([_at_points(job, outputs)])
            for config in best_configs(profile(job), problem, 1)[:CONFIGS_KEPT]:
                yield cls(*config[:-1], outputs)  # type: ignore[call-arg]

    def check(self, job: Job) -> Verdict:
        if self.outputs not in OUTPUTS:
            return Verdict(self.name, f"outputs must be one of {OUTPUTS}, not {self.outputs}")
        return super().check(job)

    def left_readers(self, job: Job) -> int:
        return 1

    def root_seconds(self, job: Job) -> float:
        problem, rates = Problem.of_products([_at_points(job, self.outputs)]), job.target.rates
        products = timing.tiled_seconds(profile(job), problem, self.tile(job), self.k0, self.local_bytes(job), 1)
        moved = sum(each.largest_bytes for each in self.temporaries(job))
        weights = problem.groups * problem.depth * problem.columns[0] * problem.element_bytes
        transforms = timing.TRANSFORM_LAUNCHES * rates.launch_seconds + 1.5 * moved / rates.bandwidth(moved)
        return products + transforms + weights / rates.memory / 2

    def estimate(self, job: Job) -> float:
        overlap = (Transforms(self.outputs, TAPS).size / self.outputs) ** 2
        return cost.overhead_seconds(job, overlap) + self.root_seconds(job)

    def _panels(self, job: Job) -> Dimension:
        return index.ceiling_divide(_convolution(job).columns, self.tile(job).columns)

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        """`[points, panels, channels, columns]`."""
        transforms, channels = Transforms(self.outputs, TAPS), _convolution(job).channels
        panels, columns = self._panels(job), self.tile(job).columns
        padded = pad_axis(builder, as_matrices(builder, job.sketch.roots[0]), 1, 0, panels * columns)
        split = builder.add(ops.Reshape((panels, columns, TAPS**2, channels)), padded)
        flat = builder.add(ops.Reshape((TAPS**2, -1)), builder.add(ops.Transpose((2, 0, 3, 1)), split))
        shape = (transforms.size**2, panels, channels, columns)
        return (builder.add(ops.Reshape(shape), transforms.transform_weights(builder, flat)),)

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        product = _at_points(job, self.outputs)
        results = (product.groups, product.rows, self._panels(job) * self.tile(job).columns)
        return product.left_type, TensorType(DType.F32, results)

    def emit(self, job: Job, new_function: Callable[[], OpenClFunction]) -> None:
        self._transform_tiles(job, new_function())
        self._multiply(job, new_function())
        self._transform_results(job, new_function())

    def _transform_tiles(self, job: Job, function: OpenClFunction) -> None:
        code, elements, transforms = function.code, function.elements, Transforms(self.outputs, TAPS)
        convolution, operand = _convolution(job), job.sketch.roots[0].inputs[0]
        counts = (*tile_grid(_convolution(job), self.outputs), convolution.channels)
        number, is_needed = function.items(index.product(counts), usual_group_size(job))
        with code.when(is_needed):
            image, *place, channel = function.places(number, counts)

            def read(*offsets: int) -> Expr:
                assert convolution.sliding is not None
                pixel = map(convolution.sliding.position, (0, 1), [each * self.outputs for each in place], offsets)
                at, zero = (image, channel, *pixel), elements.constant(0, DType.F32)
                load = partial(elements.read, operand, at)
                return function.read_where(elements.inside(operand, at), load, DType.F32, 1, zero)

            square = [[read(row, column) for column in range(transforms.size)] for row in range(transforms.size)]
            tile = index.ravel((image, *place), counts[:-1])
            for point, element in enumerate(_both_ways(partial(transforms.transform_input, elements), square)):
                function.temporary(0).store((point, tile, channel), element)

    def _multiply(self, job: Job, function: OpenClFunction) -> None:
        product, tile = _at_points(job, self.outputs), self.tile(job)
        counts = (product.groups, index.ceiling_divide(product.rows, tile.rows), self._panels(job))
        (point, row_block, panel), item = function.grid(counts, tile.items)
        block = _Transformed(function, tile, point, row_block, panel, product)
        memory = function.local("blocks", DType.F32, local_elements(tile, self.k0, self.buffers))

        def keep(row: Index, vector: Index, total: Expr) -> None:
            with teams.guarded(function.code, block.first_row + row, product.rows) as inside:
                column = panel * tile.columns + vector * QUAD + lanes(QUAD)
                function.temporary(1).store((point, inside, column), total)

        multiply(block, item, memory, self.k0, self.buffers).deliver(item, memory, keep)

    def _transform_results(self, job: Job, function: OpenClFunction) -> None:
        code, elements, transforms = function.code, function.elements, Transforms(self.outputs, TAPS)
        _, channels, height, width = _convolution(job).shape
        counts, sides = (*tile_grid(_convolution(job), self.outputs), channels), range(transforms.size)
        number, is_needed = function.items(index.product(counts), usual_group_size(job))
        with code.when(is_needed):
            image, down, across, channel = function.places(number, counts)
            tile, memory = index.ravel((image, down, across), counts[:-1]), function.temporary(1)
            square = [[memory.load(row * len(sides) + column, tile, channel) for column in sides] for row in sides]
            results = function.registers("result", DType.F32, self.outputs**2)
            for place, element in enumerate(_both_ways(partial(transforms.transform_output, elements), square)):
                results[place] = element
            with (
                code.loop("row", self.outputs, unroll=True) as row,
                code.loop("column", self.outputs, unroll=True) as column,
                teams.guarded(code, down * self.outputs + row, height) as y,
                teams.guarded(code, across * self.outputs + column, width) as x,
            ):
                elements.finish((image, channel, y, x), results[row * self.outputs + column])


class _Transformed(Block):
    def left(self, row: Index, piece: Index, width: int) -> Expr:
        read = partial(self.function.temporary(0).load, self.group, row, piece * width + lanes(width))
        return self.or_zeros(self.code.at_most((piece + 1, self.product.depth // width)), width, read)


def _both_ways(transform: Callable[[Sequence[Expr]], list[Expr]], square: list[list[Expr]]) -> list[Expr]:
    """Transform the columns and then the rows. The result is row-major."""
    columns = [transform(column) for column in zip(*square, strict=True)]
    return [element for row in zip(*columns, strict=True) for element in transform(row)]
