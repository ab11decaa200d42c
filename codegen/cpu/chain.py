"""Depth-first tiles: a task takes a band of lines through several roots, and what lies between stays in scratch.

A line is one position of the first spatial axis, or one row of a matmul. Neighbouring bands overlap where a
window looks across lines. A thread that goes on to the next band moves the overlap up and does not recompute it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.compound import Chain
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension, Index

from .. import cost
from ..kernels.stencil import Stencil, is_stencil
from ..schedule import Job, Schedule, within
from ..target.cpu import ASSUMED_CORES
from ..view import channels_last, strides_in_order
from .direct import Direct, pace
from .loops import cpu, native_lanes, span, vectors
from .multiplier import Multiplier
from .pricing import imbalance, product_seconds
from .stencil import Slider, SlidingWindow
from .tile import tile_shapes

if TYPE_CHECKING:
    from ..tir.cpu.function import CpuFunction
    from ..tir.elements import Elements
    from ..tir.memory import StridedArray

MOST_STAGES = 3


@dataclass(frozen=True, eq=False)
class _Stage:
    job: Job

    @cached_property
    def stencil(self) -> Stencil | None:
        root = self.job.sketch.roots[0]
        return Stencil.of(root) if is_stencil(root) else None

    @cached_property
    def product(self) -> Product:
        return Product.of(self.job.sketch.roots[0])

    @property
    def result(self) -> Value:
        return self.job.sketch.roots[0].output

    @property
    def is_matmul(self) -> bool:
        return isinstance(self.job.sketch.roots[0].operator, ops.MatMul)

    @property
    def lines(self) -> Dimension:
        return self.product.rows if self.is_matmul else self.result.shape[2]

    @property
    def pixels(self) -> int:
        """In one line."""
        return 1 if self.is_matmul else index.largest(index.product(self.result.shape[3:]))

    @property
    def line_elements(self) -> int:
        return self.pixels * index.largest(self.result.shape[-1 if self.is_matmul else 1])

    @property
    def window(self) -> tuple[int, int, int]:
        """The stride, the span and the padding before, across lines."""
        sliding, axis = (self.stencil.sliding, 2) if self.stencil else (self.product.sliding, 0)
        return (sliding.stride[axis], sliding.span[axis], sliding.before[axis]) if sliding else (1, 1, 0)

    @property
    def weight_bytes(self) -> int:
        return sum(value.type.largest_bytes for value in self.job.sketch.roots[0].inputs[1:])

    def can_chain(self) -> bool:
        root = self.job.sketch.roots[0]
        if self.is_matmul:
            return root.inputs[1].is_constant and self.product.groups == 1
        is_fixed = all(isinstance(extent, int) for extent in self.result.shape[1:]) and self.result.rank > 3
        if self.stencil:
            return is_fixed and min(self.stencil.moving, default=0) >= 2 and self.result.rank - 1 in self.stencil.moving
        return is_fixed

    def best_tile(self, lines: int) -> tuple[int, int]:
        if self.stencil:
            (config,) = SlidingWindow.candidates(self.job)
            return config.pixels, config.lanes
        shapes = tile_shapes(cpu(self.job), native_lanes(self.job, self.result.dtype))
        return min((shape for shape in shapes if shape[0] <= 8), key=lambda tile: self.band_seconds(tile, lines))

    def band_seconds(self, tile: tuple[int, int], lines: int) -> float:
        if self.stencil:
            return self.schedule(tile).root_seconds(self.job) * lines / index.largest(self.result.shape[0] * self.lines)
        product, width = self.product, native_lanes(self.job, self.result.dtype)
        rows = -(-lines * self.pixels // tile[0]) * tile[0]
        columns, depth, groups = map(index.largest, (product.columns, product.depth, product.groups))
        return groups * product_seconds(rows, columns, depth, tile, width) * pace(self.job)

    def schedule(self, tile: tuple[int, int]) -> Direct | SlidingWindow:
        if self.stencil:
            return SlidingWindow(*tile, 1)
        return Direct(*tile, 4, 1, 1, "rows" if self.weight_bytes <= cpu(self.job).level2_bytes // 4 else "panels")


def _stages(job: Job) -> list[_Stage]:
    assert isinstance(job.compound, Chain)
    return [_Stage(replace(job, sketch=sketch)) for sketch in job.compound.stages]


def _heights(stages: Sequence[_Stage], lines: int, with_overlap: bool) -> list[int]:
    """How many lines each stage has in hand for a band, or how many of them are new."""
    heights = [lines]
    for stage in reversed(stages[1:]):
        stride, reach, _ = stage.window
        heights.insert(0, (heights[0] - 1) * stride + (reach if with_overlap else min(stride, reach)))
    return [min(height, index.largest(stage.lines)) for height, stage in zip(heights, stages, strict=True)]


@dataclass(frozen=True)
class DepthFirst(Schedule):
    name = "depth_first"
    lines: int
    """Of the last stage, in a band."""
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    """Each stage's register tile."""

    @classmethod
    def suits(cls, job: Job) -> bool:
        if not isinstance(job.compound, Chain) or not job.may_pack or not job.leaves_tile_open:
            return False
        stages = _stages(job)
        is_uniform = len({stage.is_matmul for stage in stages}) == 1
        return len(stages) <= MOST_STAGES and is_uniform and all(stage.can_chain() for stage in stages)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        stages = _stages(job)
        extent = index.largest(stages[-1].lines)
        step = 12 if stages[0].is_matmul else 1
        if not isinstance(stages[-1].lines, int):
            # A small run needs short bands to occupy its threads, and each band reads all the weights.
            if sum(stage.weight_bytes for stage in stages) > cpu(job).level2_bytes:
                return
            extent = min(extent, 2 * step)

        heights = {-(-extent // (bands * step)) * step for bands in (2, 4, 8, 14, 28, 56, 112, 448) if bands <= extent}
        for lines in sorted(heights or {extent}):
            tiles = [stage.best_tile(new) for stage, new in zip(stages, _heights(stages, lines, False), strict=True)]
            yield cls(lines, tuple(rows for rows, _ in tiles), tuple(columns for _, columns in tiles))

    def supports(self, job: Job) -> Verdict:
        stages = _stages(job)
        if not len(self.rows) == len(self.columns) == len(stages):
            return Verdict(self.name, f"rows and columns need one entry for each of the {len(stages)} stages")
        verdicts = (stage.schedule(tile).supports(stage.job) for stage, tile in self._with_tiles(stages))
        return within(self.name, lines=(self.lines, 1 << 24)) and next(
            (each for each in verdicts if not each), ACCEPTED
        )

    def _with_tiles(self, stages: Sequence[_Stage]) -> list[tuple[_Stage, tuple[int, int]]]:
        return list(zip(stages, zip(self.rows, self.columns, strict=True), strict=True))

    def estimate(self, job: Job) -> float:
        stages, rates = _stages(job), job.target.rates
        images = 1 if stages[0].is_matmul else index.largest(stages[0].result.shape[0])
        bands = images * index.largest(index.ceiling_divide(stages[-1].lines, self.lines))
        held, new = _heights(stages, self.lines, True), _heights(stages, self.lines, False)
        links = sum(4 * lines * stage.line_elements for stage, lines in zip(stages[:-1], held, strict=False))
        weights = sum(stage.weight_bytes for stage in stages)
        working_set = ASSUMED_CORES * 2 * (links + weights)

        def band(heights: list[int]) -> float:
            return sum(
                stage.band_seconds(tile, lines)
                for (stage, tile), lines in zip(self._with_tiles(stages), heights, strict=True)
            )

        # The first band of each core computes its overlap too.
        arithmetic = bands * imbalance(bands) * band(new) + ASSUMED_CORES * (band(held) - band(new))
        spilled = (
            bands * (2 * links + weights) / rates.bandwidth(working_set) if working_set > rates.caches[0][0] else 0
        )
        traffic = 0.5 * bands * 2 * links / rates.caches[0][1] + 0.5 * spilled
        return cost.overhead_seconds(job) + arithmetic + traffic + 0.5 * ASSUMED_CORES * weights / rates.memory

    def pack(self, job: Job, builder: Builder) -> tuple[Value, ...]:
        pairs = self._with_tiles(_stages(job))
        return tuple(packed for stage, tile in pairs for packed in stage.schedule(tile).pack(stage.job, builder))

    def emit(self, job: Job, new_function: Callable[[], CpuFunction]) -> None:
        function, stages = new_function(), _stages(job)
        code = function.code
        images = 1 if stages[0].is_matmul else stages[0].result.shape[0]
        image, band = function.task(images, index.ceiling_divide(stages[-1].lines, self.lines))
        now, before = (self._ranges(function, stages, each) for each in (band, band - 1))
        follows = function.follows_previous(band)
        heights = _heights(stages, self.lines, True)
        held: dict[Value, StridedArray] = {}
        packed = 0
        for number, (stage, tile) in enumerate(self._with_tiles(stages)):
            start, end = now[number]
            if stage is not stages[-1]:
                (passed,) = stage.job.sketch.outputs
                link = function.scratch("link", passed.dtype.arithmetic, (heights[number], stage.line_elements))
                held[passed] = _as_result(link, stage, image, start)
                if heights[number] > _heights(stages, self.lines, False)[number]:
                    kept = code.in_range(
                        index.maximum(before[number][1] - start, 0) * follows, heights[number] + 1, "kept"
                    )
                    _move_up(function, link, start - before[number][0], kept, stage)
                    start = code.in_range(start + kept, stage.lines + 1, "start")
            weights = function.packed(packed) if stage.weight_bytes else None
            packed += weights is not None
            elements = function.elements.within(stage.job.sketch, held)
            with code.when(code.at_most((start + 1, end))):
                _compute(function, elements, stage, stage.schedule(tile), weights, image, (start, end, heights[number]))

    def _ranges(self, function: CpuFunction, stages: Sequence[_Stage], band: Index) -> list[tuple[Index, Index]]:
        """The lines that a band needs of each stage, from the first to one past the last."""
        ranges: list[tuple[Index, Index]] = []
        start, end = band * self.lines, (band + 1) * self.lines
        for stage in reversed(stages):
            start, end = (
                function.code.in_range(index.clamp(each, 0, stage.lines), stage.lines + 1) for each in (start, end)
            )
            ranges.insert(0, (start, end))
            stride, reach, padding = stage.window
            start, end = start * stride - padding, (end - 1) * stride - padding + reach
        return ranges


def _as_result(link: StridedArray, stage: _Stage, image: Index, start: Index) -> StridedArray:
    """The scratch as the whole tensor, channels last, of which only lines from `start` are there."""
    shape = stage.result.shape
    if stage.is_matmul:
        return replace(link, strides=index.dense_strides(shape), offset=-start * stage.line_elements)
    whole = replace(link, strides=strides_in_order(shape, channels_last(len(shape))))
    return whole.moved((image, 0, start, *(0,) * (len(shape) - 3)))


def _move_up(function: CpuFunction, link: StridedArray, distance: Index, lines: Index, stage: _Stage) -> None:
    with function.code.loop("line", lines) as line:

        def move(position: Index) -> None:
            link.store((line, position), link.load(line + distance, position))

        vectors(function.code, stage.line_elements, 4 * native_lanes(stage.job), move)


def _compute(
    function: CpuFunction,
    elements: Elements,
    stage: _Stage,
    schedule: Direct | SlidingWindow,
    weights: StridedArray | None,
    image: Index,
    lines: tuple[Index, Index, int],
) -> None:
    code, (start, end, most), shape = function.code, lines, stage.result.shape
    if isinstance(schedule, SlidingWindow):
        slider = Slider(function, elements, schedule, weights, (len(shape) - 1, 1))
        with (
            span(code, "line", start, end - start, stage.lines) as line,
            code.loop("place", index.product(shape[3:-1])) as place,
        ):
            slider.line({0: image, 2: line, **dict(enumerate(index.unravel(place, shape[3:-1]), 3))})
        return
    multiplier = Multiplier(function, elements, stage.job, schedule, weights)
    count = code.in_range(end - start, most + 1, "count") * stage.pixels
    if not multiplier.left.is_banded:
        image, start = 0, image * stage.lines + start
    with code.loop("group", stage.product.groups) as group:
        multiplier.block(
            group,
            image,
            (start * stage.pixels, count, most * stage.pixels, count % schedule.rows),
            (0, multiplier.panels),
        )
