"""Attention with a running softmax. A work-group holds a block of queries, and meets the keys a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product as combinations
from math import inf
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.compound import Attention, parts
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.fusion.work import count_work
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.types import broadcast_subscripts

from .. import cost
from ..schedule import Job, within
from ..tir.vectors import lanes
from . import teams, timing
from .limits import DeviceSchedule, dividing, profile
from .tiled import QUAD, paired_places, pitch_of

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.memory import Registers, StridedArray
    from ..tir.opencl.function import OpenClFunction

CONFIGS_KEPT = 4
MOST_SUMS = 128


class _Sizes(NamedTuple):
    heads: int
    queries: int
    keys: int
    depth: int
    features: int

    @staticmethod
    def of(job: Job) -> _Sizes:
        first, second = job.sketch.roots[0], job.sketch.roots[-1]
        *leading, queries, keys = first.output.shape
        extents = (index.product(leading), queries, keys, first.inputs[0].shape[-1], second.output.shape[-1])
        return _Sizes(*map(index.largest, extents))


@dataclass(frozen=True)
class RunningSoftmax(DeviceSchedule):
    name = "attention"
    m0: int
    n0: int
    """A work-item's queries and keys. It has the same queries in the second product, and a share of the features."""
    row_items: int
    column_items: int

    @classmethod
    def suits(cls, job: Job) -> bool:
        return isinstance(job.compound, Attention) and job.sketch.roots[0].output.dtype.is_float

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        device, sizes, size = profile(job), _Sizes.of(job), job.sketch.roots[0].output.dtype.arithmetic.size
        found = [cls(*each) for each in combinations((1, 2, 4), (2, 4, 8), (4, 8, 16), (4, 8, 16))]
        fitting = [
            each
            for each in found
            if each.work_items() <= device.max_group_size
            and sum(each.layout(sizes)) * size <= device.local_memory_bytes
            and each.m0 * (each.n0 + QUAD * each.vectors(sizes)) <= 1.5 * device.accumulators
        ]
        return sorted(fitting, key=lambda each: each.root_seconds(job, sizes))[:CONFIGS_KEPT] or found[:1]

    @property
    def queries(self) -> int:
        return self.m0 * self.row_items

    @property
    def keys(self) -> int:
        return self.n0 * self.column_items

    def vectors(self, sizes: _Sizes) -> int:
        """Of features, for one work-item."""
        return -(-sizes.features // (QUAD * self.column_items))

    def layout(self, sizes: _Sizes) -> tuple[int, int, int, int]:
        """The local memory for the queries, the keys or values, the weights, and each work-item's part of a row."""
        pitch, features = pitch_of(sizes.depth + QUAD - 1), QUAD * self.vectors(sizes) * self.column_items
        rows = self.queries
        return rows * pitch, self.keys * max(pitch, features), rows * pitch_of(self.keys), rows * self.column_items

    def check(self, job: Job) -> Verdict:
        items = {name: (getattr(self, name), 256) for name in ("row_items", "column_items")}
        if self.column_items % QUAD:
            return Verdict(self.name, f"column_items must be a multiple of {QUAD}")
        return within(self.name, m0=(self.m0, 8), n0=(self.n0, 16), **items) and within(
            self.name, sums_per_item=(self.m0 * QUAD * self.vectors(_Sizes.of(job)), MOST_SUMS)
        )

    def work_items(self) -> int:
        return self.row_items * self.column_items

    def local_bytes(self, job: Job) -> int:
        return sum(self.layout(_Sizes.of(job))) * job.sketch.roots[0].output.dtype.arithmetic.size

    def root_seconds(self, job: Job, sizes: _Sizes) -> float:
        m0, n0, vectors = self.m0, self.n0, self.vectors(sizes)
        step = timing.Step(
            arithmetic=m0 * n0 * (sizes.depth + 25) + m0 * QUAD * vectors * self.keys + m0 * (self.column_items + 25),
            local_reads=(m0 + n0) * sizes.depth / QUAD + self.keys * (m0 / QUAD + vectors) + m0 * (n0 + 3),
            loads=self.keys * (sizes.depth + sizes.features) / QUAD / self.work_items(),
            fetched_bytes=self.keys * (sizes.depth + sizes.features) * 4,
            waits=3,
        )
        groups = sizes.heads * -(-sizes.queries // self.queries)
        needs = timing.Needs(self.work_items(), m0 * (n0 + QUAD * vectors) + 64, 4 * sum(self.layout(sizes)))
        return timing.staged_seconds(profile(job), groups, needs, -(-sizes.keys // self.keys), step)

    def estimate(self, job: Job) -> float:
        sizes = _Sizes.of(job)
        # Each block of queries works out the keys' and values' prologues again.
        refetching = sum(count_work(part).prologue for part in parts(job.sketch)) * (sizes.queries // self.queries)
        return cost.overhead_seconds(job) + refetching / job.target.rates.operations + self.root_seconds(job, sizes)

    def emit(self, job: Job, new_function: Callable[[], OpenClFunction]) -> None:
        _Group(new_function(), job, self).emit()


class _Group:
    def __init__(self, function: OpenClFunction, job: Job, config: RunningSoftmax) -> None:
        self.function, self.code, self.config, sizes = function, function.code, config, _Sizes.of(job)
        self.first, self.second = job.sketch.roots[0], job.sketch.roots[-1]
        self.zeroes_nan = isinstance(job.compound, Attention) and job.compound.zeroes_nan
        self.scoring, self.ending = (function.elements.within(part, {}) for part in parts(job.sketch))
        self.dtype = self.first.output.dtype.arithmetic
        self.zero = self.scoring.constant(0, self.dtype)
        *leading, self.queries, self.keys = self.first.output.shape
        counts = (*leading, index.ceiling_divide(self.queries, config.queries))
        (*self.leading, block), self.item = function.grid(counts, config.work_items())
        self.first_query = block * config.queries
        _, self.row_item, self.column_item = paired_places(
            function, self.item, 1, config.row_items, config.column_items
        )
        self.quads, self.vectors = -(-sizes.depth // QUAD), config.vectors(sizes)
        asked, met, weights, shares = (
            function.local(name, self.dtype, count)
            for name, count in zip(("queries", "met", "weights", "shares"), config.layout(sizes), strict=True)
        )
        pitch = pitch_of(QUAD * self.quads)
        self.asked, self.key_block = asked.carve(0, pitch, 1), met.carve(0, pitch, 1)
        self.value_block = met.carve(0, QUAD * self.vectors * config.column_items, 1)
        self.weights, self.shares = weights.carve(0, pitch_of(config.keys), 1), shares.carve(0, config.column_items, 1)
        # A finite start keeps a block that is all masked from giving NaN.
        self.largest = self._filled("largest", config.m0, number=float(np.finfo(self.dtype.numpy).min))
        self.sums = self._filled("sum", config.m0)
        self.totals = self._filled("total", config.m0 * self.vectors, QUAD)
        self.blocks = index.ceiling_divide(self.keys, config.keys)
        self.pairwise_sums = function.pairwise_sum(self.sums, self.blocks * config.n0, of_products=True)
        self.pairwise_totals = function.pairwise_sum(self.totals, self.blocks * config.keys, of_products=True)

    def emit(self) -> None:
        code, config, depth = self.code, self.config, QUAD * self.quads
        self._stage(self.asked, self.first.inputs[0], self.first_query, config.queries, depth)
        with code.loop("block", self.blocks) as block:
            first_key = block * config.keys
            self._stage(self.key_block, self.first.inputs[1], first_key, config.keys, depth, transposed=True)
            code.barrier()
            scores = self._score(first_key)
            code.barrier()
            features = QUAD * self.vectors * config.column_items
            self._stage(self.value_block, self.second.inputs[1], first_key, config.keys, features)
            self._exponentiate(scores)
            code.barrier()
            self._weigh_values()
            self.pairwise_sums.advance(config.n0)
            self.pairwise_totals.advance(config.keys)
            code.barrier()
        self.pairwise_sums.finish()
        self.pairwise_totals.finish()
        with self._rows() as (number, row):
            self.shares.store((row, self.column_item), self.sums[number])
        code.barrier()
        self._finish()

    def _stage(
        self, block: StridedArray, operand: Value, first: Index, height: int, breadth: int, transposed: bool = False
    ) -> None:
        """Copy rows of an operand, with zeros past its ends."""
        code, order = self.code, -1 if transposed else 1
        rows, columns = operand.shape[-2:][::order]
        width, items = dividing(QUAD, columns), self.config.work_items()
        leading = broadcast_subscripts(self.leading, operand.shape[:-2])
        count = height * breadth // width
        with teams.shared_loop(code, count, self.item, items, unroll=count <= 8 * items) as slot:
            row, piece = self.function.places(slot, (height, breadth // width))
            column = piece * width + lanes(width)
            inside = code.at_most((first + row + 1, rows), (piece + 1, columns // width))
            read = partial(self.function.elements.read, operand, (*leading, *(first + row, column)[::order]))
            block.store((row, column), self.function.read_where(inside, read, self.dtype, width, self.zero))

    def _score(self, first_key: Index) -> Registers:
        """The work-item's scores, scaled and masked. The largest of each row goes to `shares`."""
        code, n0 = self.code, self.config.n0
        scores = self._filled("score", self.config.m0 * n0)
        with code.loop("quad", self.quads, unroll=self.quads <= 8) as quad, self._rows() as (number, row):
            query = self.asked.load(row, quad * QUAD + lanes(QUAD))
            with self._keys() as (other, key):
                both = code.bind(query), self.key_block.load(key, quad * QUAD + lanes(QUAD))
                for lane in range(QUAD):
                    left, right = (code.shuffle([each], [lane]) for each in both)
                    scores[number * n0 + other] = left * right + scores[number * n0 + other]
        with self._rows() as (number, row):
            query = code.in_range(index.minimum(self.first_query + row, self.queries - 1), self.queries)
            with self._keys() as (other, key):

                def logit() -> Expr:
                    at = (*self.leading, query, code.in_range(first_key + key, self.keys))
                    self.scoring.give(self.first.output, at, scores[number * n0 + other])
                    return self.scoring.placed(self.scoring.sketch.outputs[0], placement.place(self.scoring.sketch, at))

                is_real, masked = (
                    code.at_most((first_key + key + 1, self.keys)),
                    self.scoring.constant(-inf, self.dtype),
                )
                scores[number * n0 + other] = self.function.read_where(is_real, logit, self.dtype, 1, masked)
            own = teams.fold(code, n0, lambda other: scores[number * n0 + other], partial(self._apply, ops.Maximum()))
            self.shares.store((row, self.column_item), own)
        return scores

    def _exponentiate(self, scores: Registers) -> None:
        """Turn scores into weights, and rescale what was summed under the earlier maximum."""
        with self._rows() as (number, row):
            largest = self._apply(ops.Maximum(), self.largest[number], self._across_row(row, ops.Maximum()))
            rescale = self._apply(ops.Exp(), self._apply(ops.Sub(), self.largest[number], largest))
            self.largest[number] = largest
            self.sums[number] = self.sums[number] * rescale
            with self.code.loop("vector", self.vectors, unroll=True) as vector:
                self.totals[number * self.vectors + vector] = self.totals[number * self.vectors + vector] * rescale
            self.pairwise_sums.scale([number], rescale)
            self.pairwise_totals.scale([number * self.vectors + vector for vector in range(self.vectors)], rescale)
            with self._keys() as (other, key):
                weight = self._apply(
                    ops.Exp(), self._apply(ops.Sub(), scores[number * self.config.n0 + other], largest)
                )
                self.sums[number] = self.sums[number] + weight
                self.weights.store((row, key), weight)

    def _weigh_values(self) -> None:
        code, quads = self.code, self.config.keys // QUAD
        with code.loop("quad", quads, unroll=quads <= 8) as quad, self._rows() as (number, row):
            weights = self.weights.load(row, quad * QUAD + lanes(QUAD))
            with code.loop("vector", self.vectors, unroll=True) as vector:
                total = number * self.vectors + vector
                for lane in range(QUAD):
                    value = self.value_block.load(quad * QUAD + lane, self._feature(vector) + lanes(QUAD))
                    self.totals[total] = code.bind(code.shuffle([weights], [lane])) * value + self.totals[total]

    def _finish(self) -> None:
        code = self.code
        features: Dimension = self.second.output.shape[-1]
        width = QUAD if dividing(QUAD, features) == QUAD else 1
        with (
            self._rows() as (number, row),
            teams.guarded(code, self.first_query + row, self.queries) as query,
        ):
            divisor = self._across_row(row, ops.Add())
            with code.loop("vector", self.vectors, unroll=True) as vector:
                result = self._apply(ops.Div(), self.totals[number * self.vectors + vector], divisor)
                if self.zeroes_nan:
                    # The softmax is NaN just where its sum is 0 or NaN.
                    result = self._apply(ops.Where(), self._apply(ops.Less(), self.zero, divisor), result, self.zero)
                for lane in range(0, QUAD, width):
                    with teams.guarded(code, (self._feature(vector) + lane) // width, features // width) as piece:
                        at = (*self.leading, query, piece * width + lanes(width))
                        self.ending.finish(at, result if width == QUAD else code.shuffle([result], [lane]))

    def _across_row(self, row: Index, operator: Elementwise) -> Expr:
        combine, quads = partial(self._apply, operator), self.config.column_items // QUAD
        shares = teams.fold(self.code, quads, lambda quad: self.shares.load(row, quad * QUAD + lanes(QUAD)), combine)
        return self.code.fold_lanes(shares, combine)

    def _feature(self, vector: Index) -> Index:
        return (vector * self.config.column_items + self.column_item) * QUAD

    def _apply(self, operator: Elementwise, *operands: Expr) -> Expr:
        return self.scoring.apply(operator, self.dtype, *operands)

    def _filled(self, name: str, count: int, width: int = 1, number: float = 0) -> Registers:
        registers = self.function.registers(name, self.dtype, count, width)
        with self.code.loop(name, count, unroll=True) as each:
            registers[each] = self.scoring.constant(number, self.dtype)
        return registers

    @contextmanager
    def _rows(self) -> Iterator[tuple[Index, Index]]:
        """Each of the work-item's queries: which of its own it is, and which of the block's."""
        with self.code.loop("row", self.config.m0, unroll=True) as number:
            yield number, number * self.config.row_items + self.row_item

    @contextmanager
    def _keys(self) -> Iterator[tuple[Index, Index]]:
        with self.code.loop("key", self.config.n0, unroll=True) as number:
            yield number, number * self.config.column_items + self.column_item
