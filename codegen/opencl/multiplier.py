"""What both families of convolution and matmul schedule are built from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.compound import parts
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.index import Dimension, Index

from ..kernels.panels import is_packed, panel_counts
from ..tir.vectors import lanes
from . import teams
from .limits import dividing

if TYPE_CHECKING:
    from ..tir.code import Expr
    from ..tir.memory import Registers
    from ..tir.opencl.function import OpenClFunction
    from ..tir.opencl.memory import AlignedArray


@dataclass(frozen=True)
class Tile:
    """How a work-group divides its block of the result, and the depth, among its work-items."""

    m0: int
    n0: int
    """One work-item's rows and columns."""
    row_items: int
    column_items: int
    slices: int
    """This many work-items share each element, and take a slice of the depth each."""
    width: int
    """Of the vectors along the columns."""

    @property
    def rows(self) -> int:
        return self.m0 * self.row_items

    @property
    def columns(self) -> int:
        return self.n0 * self.column_items

    @property
    def items(self) -> int:
        return self.row_items * self.column_items * self.slices

    @property
    def vectors(self) -> int:
        return self.n0 // self.width

    @property
    def partial_elements(self) -> int:
        """Of local memory, for adding the slices up."""
        return self.slices * self.rows * self.columns if self.slices > 1 else 0


class Block:
    """One work-group's block of one product, or of several siblings whose columns lie side by side."""

    def __init__(
        self,
        function: OpenClFunction,
        tile: Tile,
        group: Index,
        row_block: Index,
        panel: Index,
        product: Product | None = None,
    ) -> None:
        """`product` is the first root's, unless an algorithm has put another in its place."""
        self.function, self.code, self.elements, self.tile = function, function.code, function.elements, tile
        self.job = function.step.job
        self.root = self.job.sketch.roots[0]
        self.product = product or Product.of(self.root)
        self.dtype = self.product.dtype
        self.zero = self.elements.constant(0, self.dtype)
        self.group, self.first_row, self.panel = group, row_block * tile.rows, panel

    def row(self, row: Index) -> Index:
        """A row of the block, in the whole product. Those past the end repeat the last."""
        rows = self.product.rows
        return self.code.in_range(index.minimum(self.first_row + row, rows - 1), rows, "row")

    def left(self, row: Index, piece: Index, width: int) -> Expr:
        """`width` elements from `piece * width` along the depth; zeros in the padding and past the end."""
        product, operand = self.product, self.root.inputs[0]
        tap, channel = self._tap_and_channel(piece, width)
        at = product.left(self.group, row, tap, channel * width + lanes(width))
        borders = zip(at[2:], operand.shape[2:], strict=True) if product.sliding else ()
        tests = [pair for each, extent in borders for pair in ((0, each), (each + 1, extent))]
        inside = self.code.at_most((piece + 1, product.depth // width), *tests)
        return self.or_zeros(inside, width, lambda: self.elements.read(operand, at))

    def right(self, depth: Index, vector: Index) -> Expr:
        """A vector of the block's columns; zeros past the end of the depth."""
        product, width = self.product, self.tile.width

        def read() -> Expr:
            if is_packed(self.job, self.root):
                return self.function.packed().load(self.group, self.panel, depth, vector * width + lanes(width))
            first = self.panel * self.tile.columns + vector * width
            if dividing(width, product.columns) == width:
                column = index.minimum(first // width, product.columns // width - 1) * width + lanes(width)
            else:
                column = index.minimum(first + lanes(width), product.columns - 1)
            at = product.right(self.group, *self._tap_and_channel(depth, 1), column)
            return self.elements.read(self.root.inputs[1], at)

        return self.or_zeros(self.code.at_most((depth + 1, product.depth)), width, read)

    def finish(self, row: Index, vector: Index, result: Expr) -> None:
        """Run the epilogue on a vector of the block, as far as it lies within the product."""
        code, branches = self.code, parts(self.job.sketch)
        first: Dimension = 0
        with teams.guarded(code, self.first_row + row, self.product.rows) as row:
            for branch, count in zip(branches, panel_counts(self.job.sketch.roots, self.tile.columns), strict=True):
                with code.when(
                    len(branches) == 1 or code.at_most((first, self.panel), (self.panel + 1, first + count))
                ):
                    panel = code.in_range(self.panel - first, count)
                    self.finish_part(branch, row, panel * (self.tile.columns // self.tile.width) + vector, result)
                first += count

    def finish_part(self, branch: Sketch, row: Index, vector: Index, result: Expr) -> None:
        code, width = self.code, self.tile.width
        elements, product = self.elements.within(branch, {}), Product.of(branch.roots[0])
        whole, rest = product.columns // width, product.columns % width
        if whole != 0:
            with teams.guarded(code, vector, whole) as inside:
                elements.finish(product.result(self.group, row, inside * width + lanes(width)), result)
        if rest == 0:
            return
        with code.when(code.at_most((whole, vector), (vector, whole))):
            for lane in range(rest if isinstance(rest, int) else width - 1):
                with teams.guarded(code, whole * width + lane, product.columns) as column:
                    elements.finish(product.result(self.group, row, column), code.shuffle([result], [lane]))

    def _tap_and_channel(self, piece: Index, width: int) -> tuple[tuple[Index, ...], Index]:
        *tap, channel = index.unravel(piece, (*self.product.window, self.product.channels // width))
        return tuple(tap), channel

    def or_zeros(self, condition: Expr | bool, width: int, read: Callable[[], Expr]) -> Expr:
        return self.function.read_where(condition, read, self.dtype, width, self.zero)


class Sums:
    """One work-item's accumulators. Its rows and vectors are spread out, so that neighbours touch neighbours.

    Each takes at most `terms` products, of which the schedule tells `pairwise`.
    """

    def __init__(self, block: Block, slice: Index, row_item: Index, column_item: Index, terms: Dimension) -> None:
        self.block, self.code, self.tile = block, block.code, block.tile
        self.slice, self.row_item, self.column_item = slice, row_item, column_item
        self.totals = block.function.registers("total", block.dtype, self.tile.m0 * self.tile.vectors, self.tile.width)
        self._halves: Registers | None = None
        with self._each() as (row, vector):
            self.totals[row * self.tile.vectors + vector] = block.zero
        self.pairwise = block.function.pairwise_sum(self.totals, terms, of_products=True)

    def row(self, number: Index) -> Index:
        return number * self.tile.row_items + self.row_item

    def vector(self, number: Index) -> Index:
        return number * self.tile.column_items + self.column_item

    def add_products(self, left: Callable[[Index], Expr], right: Callable[[int, Index], Expr], depth: int) -> None:
        """`left` gives `depth` lanes for one of the item's rows, and `right` a vector for one of those lanes."""
        block, code, tile, totals = self.block, self.code, self.tile, self._halves or self.totals
        narrowed = block.function.halves if self._halves else code.bind
        lefts = self._gather("left", tile.m0, depth, left)
        for lane in range(depth):
            rights = self._gather("right", tile.vectors, tile.width, partial(right, lane))
            with self._each() as (row, vector):
                factors = narrowed(code.shuffle([code.bind(lefts[row])], [lane])), narrowed(rights[vector])
                number = row * tile.vectors + vector
                totals[number] = block.elements.multiply_add(block.dtype, *factors, totals[number])

    @contextmanager
    def in_half_precision(self) -> Iterator[None]:
        """The products within are formed and summed as halves. Only their sum joins the float32 total."""
        function, tile = self.block.function, self.tile
        self._halves = halves = function.half_registers("partial", tile.m0 * tile.vectors, tile.width)
        with self._each() as (row, vector):
            halves[row * tile.vectors + vector] = function.halves(self.block.zero)
        yield
        self._halves = None
        with self._each() as (row, vector):
            number = row * tile.vectors + vector
            self.totals[number] = self.totals[number] + function.floats(halves[number])

    def deliver(self, item: Index, memory: AlignedArray | None, finish: Callable[[Index, Index, Expr], None]) -> None:
        """Give each vector of the block to `finish` once. Slices are first added up in `memory`."""
        code, tile, width = self.code, self.tile, self.tile.width
        self.pairwise.finish()
        if tile.slices == 1:
            with self._each() as (row, vector):
                finish(self.row(row), self.vector(vector), code.bind(self.totals[row * tile.vectors + vector]))
            return
        assert memory is not None
        per_row = tile.columns // width
        count = tile.rows * per_row
        add = partial(self.block.elements.apply, ops.Add(), self.block.dtype)
        partials = memory.carve(lanes(width), width)
        with self._each() as (row, vector):
            slot = self.slice * count + self.row(row) * per_row + self.vector(vector)
            partials.store([slot], self.totals[row * tile.vectors + vector])
        code.barrier()
        for left, gathered in teams.narrowings(tile.slices):
            with teams.shared_loop(code, left * count, item, tile.items, unroll=True) as slot:
                parts = partials.carve(partials.address([slot]), left * count * width)
                partials.store([slot], teams.fold(code, gathered, parts.load, add))
            code.barrier()
        with teams.shared_loop(code, count, item, tile.items, unroll=True) as slot:
            parts = partials.carve(partials.address([slot]), count * width)
            finish(slot // per_row, slot % per_row, teams.fold(code, teams.remaining(tile.slices), parts.load, add))

    def _gather(self, name: str, count: int, width: int, read: Callable[[Index], Expr]) -> Registers:
        registers = self.block.function.registers(name, self.block.dtype, count, width)
        with self.code.loop(name, count, unroll=True) as number:
            registers[number] = read(number)
        return registers

    @contextmanager
    def _each(self) -> Iterator[tuple[Index, Index]]:
        with (
            self.code.loop("row", self.tile.m0, unroll=True) as row,
            self.code.loop("vector", self.tile.vectors, unroll=True) as vector,
        ):
            yield row, vector
