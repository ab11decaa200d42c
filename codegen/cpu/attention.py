"""Attention with a running softmax. A task holds a few queries and meets the keys a block at a time.

The lanes lie along the queries. Keys and values are then read where they are, a scalar at a time, and the
softmax's maxima and sums are plain vector operations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.compound import Attention
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.fusion.work import count_work
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.types import broadcast_subscripts

from .. import cost
from ..schedule import Job, Schedule, within
from ..tir.vectors import lanes
from .loops import by_width, cpu, native_lanes, vectors
from .pricing import product_seconds
from .tile import Tile, real_rows, row_tiles, tile_shapes

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.cpu.function import CpuFunction
    from ..tir.memory import StridedArray

UNROLL = 4


@dataclass(frozen=True)
class RunningSoftmax(Schedule):
    name = "attention"
    rows: int
    queries: int
    """The register tile. Its rows are keys in the first product, and features of the values in the second."""
    keys: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        return isinstance(job.compound, Attention) and job.sketch.roots[0].output.dtype.is_float

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        shapes = tile_shapes(cpu(job), native_lanes(job, job.sketch.roots[0].output.dtype))
        # A block of scores takes a quarter of the first-level cache.
        return [
            cls(rows, queries, max(cpu(job).level1_bytes // (16 * queries * rows), 1) * rows)
            for rows, queries in shapes
            if rows <= 8
        ]

    def supports(self, job: Job) -> Verdict:
        width = native_lanes(job, job.sketch.roots[0].output.dtype)
        return within(self.name, rows=(self.rows, 32), queries=(self.queries, 256), keys=(self.keys, 1 << 14)) and (
            Verdict(self.name, f"queries must be a multiple of {width}, and keys of rows")
            if self.queries % width or self.keys % self.rows
            else Verdict()
        )

    def estimate(self, job: Job) -> float:
        first, second = job.sketch.roots[0], job.sketch.roots[-1]
        *leading, queries, keys = map(index.largest, first.output.shape)
        depth, features = index.largest(first.inputs[0].shape[-1]), index.largest(second.output.shape[-1])
        blocks = -(-queries // self.queries)
        tile, width = (self.rows, self.queries), native_lanes(job, first.output.dtype)
        products = product_seconds(keys, self.queries, depth, tile, width) + product_seconds(
            features, self.queries, keys, tile, width
        )
        # Queries and results change direction lane by lane.
        others = self.queries * (6 * keys + 2 * width * (depth + features)) / job.target.rates.operations
        # Each block of queries works out the keys' and values' prologues again, a scalar at a time.
        again = count_work(job.sketch.part([first.inputs[1], second.inputs[1]])).other * (blocks * width - 1)
        heads = index.largest(index.product(leading))
        return cost.overhead_seconds(job) + again / job.target.rates.operations + heads * blocks * (products + others)

    def emit(self, job: Job, new_function: Callable[[], CpuFunction]) -> None:
        _Block(new_function(), job, self).emit()


class _Block:
    def __init__(self, function: CpuFunction, job: Job, config: RunningSoftmax) -> None:
        assert isinstance(job.compound, Attention)
        self.function, self.code, self.config = function, function.code, config
        self.first, self.second = job.sketch.roots[0], job.sketch.roots[-1]
        self.zeroes_nan = job.compound.zeroes_nan
        self.dtype = self.first.output.dtype.arithmetic
        self.width = native_lanes(job, self.dtype)
        *leading, self.queries, self.keys = self.first.output.shape
        self.depth, self.features = self.first.inputs[0].shape[-1], self.second.output.shape[-1]
        *self.leading, self.block = function.task(*leading, index.ceiling_divide(self.queries, config.queries))
        self.scoring = function.elements.within(job.compound.scores, {})
        self.ending = function.elements.within(job.compound.context, {})
        self.asked, self.scores, state = (
            function.scratch(name, self.dtype, (rows, config.queries))
            for name, rows in (("queries", self.depth), ("scores", config.keys), ("state", 2))
        )
        self.largest, self.rescale = state.slice(0), state.slice(1)
        # The softmax's sum follows the features, as if each value had one more that is 1.
        self.last_row = index.largest(self.features)
        sums = function.scratch_vectors("totals", self.dtype, self.last_row + 1, config.queries)
        self.totals, self.sum = sums.tensor, sums.tensor.slice(self.last_row)
        self.blocks = index.ceiling_divide(self.keys, config.keys)
        self.pairwise = function.pairwise_sum(sums, self.blocks)

    def emit(self) -> None:
        code, config = self.code, self.config
        self._start()
        with code.loop("block", self.blocks) as block:
            first = block * config.keys
            count = code.in_range(index.minimum(config.keys, self.keys - first), config.keys + 1, "count")
            self._score(first, count)
            self._exponentiate(count)
            self._weigh_values(first, count)
            if self.pairwise.is_long:
                with code.loop("row", self.last_row + 1) as row:
                    self.pairwise.scale([row], self.rescale.load(lanes(config.queries)))
                self.pairwise.advance()
        self.pairwise.finish()
        self._over_real_queries(self._finish)

    def _apply(self, operator: Elementwise, *operands: Expr) -> Expr:
        return self.scoring.apply(operator, self.dtype, *operands)

    def _columns(self) -> Iterator[Index]:
        return (start + lanes(self.width) for start in range(0, self.config.queries, self.width))

    def _over_real_queries(self, body: Callable[[Index, Index], None]) -> None:
        by_width(self.code, self.queries, self.config.queries, self.block, body)

    def _operand(self, value: Value, row: Index, column: Index) -> Expr:
        at = (*broadcast_subscripts(self.leading, value.shape[:-2]), row, column)
        return self.function.elements.read(value, at)

    def _fill(self, tensor: StridedArray, rows: Index, number: float) -> None:
        with self.code.loop("row", rows) as row:
            for columns in self._columns():
                tensor.store((row, columns), self.scoring.constant(number, self.dtype))

    def _start(self) -> None:
        code = self.code
        self._fill(self.totals, self.last_row + 1, 0)
        for columns in self._columns():
            # Starting from the lowest finite number keeps a block that is wholly masked from giving inf - inf.
            self.largest.store((columns,), self.scoring.constant(float(np.finfo(self.dtype.numpy).min), self.dtype))

        def copy_queries(first: Index, count: Index) -> None:
            if count != self.config.queries:
                self._fill(self.asked, self.depth, 0)
            with code.loop("depth", self.depth) as depth:

                def copy(column: Index) -> None:
                    self.asked.store((depth, column), self._operand(self.first.inputs[0], first + column, depth))

                vectors(code, count, self.width, copy)

        self._over_real_queries(copy_queries)

    def _score(self, first_key: Index, keys: Index) -> None:
        code, config = self.code, self.config

        def multiply(_: Index, first: Index, height: int, real: Index) -> None:
            rows = real_rows(first, height, real)
            tile = Tile(self.function, self.dtype, height, config.queries, self.width, self.depth)

            def step(depth: Index) -> None:
                key = lambda row: self._operand(self.first.inputs[1], depth, first_key + rows[row])  # noqa: E731
                tile.add(key, lambda columns: self.asked.load(depth, columns))

            tile.accumulate(self.depth, UNROLL, step)
            for row, columns, total in tile.each():
                self.scores.store((rows[row], columns), total)

        def scale_and_mask(first_query: Index, queries: Index) -> None:
            (logits,) = self.scoring.sketch.outputs
            with code.loop("key", keys, below=config.keys) as key:

                def rewrite(column: Index) -> None:
                    at = (*self.leading, first_query + column, first_key + key)
                    self.scores.store((key, column), self.scoring.result(logits, at, self.scores.load(key, column)))

                vectors(code, queries, self.width, rewrite, unroll=True)

        row_tiles(self.function, 0, keys, config.rows, [self.keys % config.rows], multiply)
        if self.scoring.sketch.outputs != (self.first.output,):
            self._over_real_queries(scale_and_mask)

    def _exponentiate(self, keys: Index) -> None:
        """Turn the scores into weights relative to the largest so far, and note how earlier ones shrink."""
        columns = list(self._columns())
        running = self.function.registers("running", self.dtype, len(columns), self.width)
        for number, each in enumerate(columns):
            running[number] = self.largest.load(each)
        with self.code.loop("key", keys, below=self.config.keys) as key:
            for number, each in enumerate(columns):
                running[number] = self._apply(ops.Maximum(), running[number], self.scores.load(key, each))
        largest = [self.code.bind(running[number]) for number in range(len(columns))]
        for number, each in enumerate(columns):
            rescale = self._apply(ops.Exp(), self._apply(ops.Sub(), self.largest.load(each), largest[number]))
            self.rescale.store((each,), rescale)
            self.largest.store((each,), largest[number])
            running[number] = self.scoring.constant(0, self.dtype)
        with self.code.loop("key", keys, below=self.config.keys) as key:
            for number, each in enumerate(columns):
                weight = self._apply(ops.Exp(), self._apply(ops.Sub(), self.scores.load(key, each), largest[number]))
                self.scores.store((key, each), weight)
                running[number] += weight
        for number, each in enumerate(columns):
            self.sum.store((each,), self.sum.load(each) * self.rescale.load(each) + running[number])

    def _weigh_values(self, first_key: Index, keys: Index) -> None:
        def multiply(_: Index, first: Index, height: int, real: Index) -> None:
            rows = real_rows(first, height, real)
            tile = Tile(self.function, self.dtype, height, self.config.queries, self.width, self.config.keys)

            def step(key: Index) -> None:
                value = lambda row: self._operand(self.second.inputs[1], first_key + key, rows[row])  # noqa: E731
                tile.add(value, lambda columns: self.scores.load(key, columns))

            tile.accumulate(keys, UNROLL, step)
            # All are read before any is written, since rows past the last real one repeat it.
            updated = [
                (
                    (rows[row], columns),
                    self.code.bind(self.totals.load(rows[row], columns) * self.rescale.load(columns) + total),
                )
                for row, columns, total in tile.each()
            ]
            for at, total in updated:
                self.totals.store(at, total)

        row_tiles(self.function, 0, self.features, self.config.rows, [self.features % self.config.rows], multiply)

    def _finish(self, first_query: Index, queries: Index) -> None:
        with self.code.loop("query", queries, below=self.config.queries) as query:
            total, zero = self.sum.load(query), self.scoring.constant(0, self.dtype)
            scale = self._apply(ops.Div(), self.scoring.constant(1, self.dtype), total)

            def store(feature: Index) -> None:
                result = self.totals.load(feature, query) * scale
                if self.zeroes_nan:
                    # The softmax is NaN just where its sum is 0 or NaN.
                    result = self._apply(ops.Where(), self._apply(ops.Less(), zero, total), result, zero)
                self.ending.finish((*self.leading, first_query + query, feature), result)

            vectors(self.code, self.features, self.width, store)
