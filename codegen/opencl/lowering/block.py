"""One work-group's block of a `dot`: where its operands are, and where its results go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from sketchfuse.ir import index
from sketchfuse.ir.index import Index

from ...tile.microkernel import WORD_BYTES
from ...tile.operations import Axis, Dot, Map, Panels, Read, Tile, volume
from ...tir.code import Expr
from ...tir.lowering import Cell, Point
from ...tir.opencl import words
from ...tir.opencl.function import OpenClFunction
from ...tir.scalar.vector import Vector
from ...tir.vectors import lanes
from ..configs import QUAD, GroupTiling, WarpTiling
from ..limits import divides, dividing
from .sharing import guarded
from .team import Team

Config = TypeVar("Config", GroupTiling, WarpTiling)
Tests = list[tuple[Index, Index]]
"""Each pair holds if its first is at most its second, as `Code.at_most` takes them."""


class Block(ABC, Generic[Config]):
    """Rows, vectors of columns and depths count from the block's first."""

    def __init__(self, team: Team, dot: Dot, point: Point, config: Config) -> None:
        self.team, self.code, self.function, self.dot, self.point = team, team.code, team.function, dot, point
        self.config: Config = config
        self.dtype, self.elements = dot.result.dtype, team.elements(dot.formula, point)
        self.zero = self.elements.constant(0, self.dtype)
        self.rows = [point.axis(axis) for axis in dot.rows]
        self.columns, self.depth = point.axis(dot.columns), point.axis(dot.depth)
        self.depth_count = self.depth.range.stop - self.depth.range.start

    @abstractmethod
    def own_row(self, number: Index) -> Index: ...

    @abstractmethod
    def own_vector(self, number: Index) -> Index: ...

    @property
    @abstractmethod
    def slice(self) -> Index: ...

    @contextmanager
    def own_results(self) -> Iterator[tuple[Index, Index, Index]]:
        """The row and the vector of each of this work-item's sums, and which of them it is."""
        with (
            self.code.loop("row", self.config.m0, unroll=True) as row,
            self.code.loop("vector", self.config.vectors, unroll=True) as vector,
        ):
            yield self.own_row(row), self.own_vector(vector), row * self.config.vectors + vector

    def left(self, row: Index, piece: Index, width: int) -> Expr:
        """`width` elements from `piece * width` along the depth; zeros in the padding and past the end."""
        code, (read, is_inside) = self.code, self.left_at(row, piece, width)
        fill = self.dot.convolution.fill if self.dot.convolution else 0
        vector = self.or_zeros(is_inside, width, lambda: self.elements.read(read.value, read.at), fill)
        if self.depth.variable.extent % width == 0:
            return vector
        depth = self.depth.range.start + piece * width + lanes(width)
        return code.bind(code.select(code.at_most((depth + 1, self.depth.variable.extent)), vector, self.zero))

    def left_at(self, row: Index, piece: Index, width: int) -> tuple[Read, Expr | bool]:
        """Where those elements are, and whether the first exists. Rows past the end repeat the last."""
        code, left, here = self.code, self.dot.left, at_nearest_row(self.function, self.point, self.rows, row)
        at = here.at(self.depth.variable, self.depth.range.start + piece * width + lanes(width)).subscripts(left.at)
        borders = zip(at[2:], left.value.shape[2:], strict=True) if self.dot.convolution else ()
        tests = [pair for subscript, extent in borders for pair in ((0, subscript), (subscript + 1, extent))]
        return Read(left.value, at), code.at_most(*self.within_depth(piece, width), *tests, *self.row_tests(row))

    def row_tests(self, row: Index) -> Tests:
        """Where these fail, a row of the left operand is zeros."""
        return []

    def finish(self, epilogue: Map, row: Index, vector: Index, result: Expr | None, cells: Mapping[Tile, Cell]) -> None:
        """Run a map on a vector of the block, as far as that lies within the product."""
        code, width, here = self.code, self.config.width, self.point.with_cells(cells)
        columns = self.point.axis(epilogue.axes[-1])
        extent, number = columns.variable.extent, columns.range.start // width + vector
        positions = row_positions(self.function, self.rows, row)
        tests = [(row + 1, volume(self.rows)), (0, number), (vector * width + 1, columns.range.most)]
        with code.when(code.at_most(*tests, *within_rows(self.rows, positions))):
            for axis, position in zip(self.rows, positions, strict=True):
                here = here.at(axis.variable, code.in_range(position, axis.variable.extent))
            whole, rest = extent // width, extent % width
            if whole != 0:
                with guarded(code, number, whole) as inside:
                    self._compute(epilogue, here.at(columns.variable, inside * width + lanes(width)), result)
            if rest == 0:
                return
            with code.when(code.at_most((whole, number), (number, whole))):
                for lane in range(rest if isinstance(rest, int) else width - 1):
                    with guarded(code, whole * width + lane, extent) as column:
                        single = here.with_cells({target: self._lane_of(cell, lane) for target, cell in cells.items()})
                        element = None if result is None else code.shuffle([result], [lane])
                        self._compute(epilogue, single.at(columns.variable, column), element)

    def _lane_of(self, cell: Cell, lane: int) -> Cell:
        registers, slot = cell
        return registers.lane(lane), slot

    def _compute(self, epilogue: Map, point: Point, result: Expr | None) -> None:
        self.team.compute(epilogue, point if result is None else point.with_result(self.dot.result, result))

    def within_depth(self, piece: Index, width: int) -> Tests:
        """Tests that a piece starts within the block's depth."""
        first, pieces = self.depth.range.start // width, index.ceiling_divide(self.depth.variable.extent, width)
        tests: Tests = [(first + piece + 1, pieces)]
        if not self.depth.is_whole and self.depth_count % self.config.step_elements != 0:
            tests.append((piece + 1, self.depth_count // width))
        return tests

    def columns_of(self, vector: Index, width: int) -> Index:
        """Those past the end repeat the last."""
        extent = self.columns.variable.extent
        if not divides(width, extent):
            return self.clamped_column(vector * width + lanes(width))
        own = index.minimum(vector, index.ceiling_divide(self.columns.range.most, width) - 1)
        return index.minimum(self.columns.range.start // width + own, extent // width - 1) * width + lanes(width)

    def clamped_column(self, column: Index) -> Index:
        own = index.minimum(column, self.columns.range.most - 1)
        return index.minimum(self.columns.range.start + own, self.columns.variable.extent - 1)

    def or_zeros(self, condition: Expr | bool, width: int, read: Callable[[], Expr], fill: int = 0) -> Expr:
        return self.function.read_where(condition, read, self.dtype, width, self.elements.constant(fill, self.dtype))


class ItemBlock(Block[GroupTiling]):
    """Each work-item multiplies for itself. Its results are spread out, so that neighbours touch neighbours."""

    def __init__(self, team: Team, dot: Dot, point: Point) -> None:
        config = dot.config
        assert isinstance(config, GroupTiling)
        super().__init__(team, dot, point, config)
        if config.stages_left or config.stages_right or dot.formula.held:
            # Local memory serves a vector twice as fast when neighbours ask for the same one, so rows go in pairs.
            pair = dividing(2, config.row_items)
            counts: tuple[int, ...] = (config.slices, config.row_items // pair, config.column_items, pair)
            self._slice, high, self.column_item, low = self.function.places(team.members.own, counts)
            self.row_item = high * pair + low
        else:
            counts = (config.row_items, config.slices, config.column_items)
            self.row_item, self._slice, self.column_item = self.function.places(team.members.own, counts)
        self.channels = dot.channels // config.packing
        """This many steps of depth are inside or outside the left operand together."""
        self.image = None
        if config.image and isinstance(dot.right, Panels):
            groups, depth, panels, width = map(index.largest, dot.right.tensor.shape)
            self.image = self.function.packed_image(panels * width // QUAD, groups * depth)

    @property
    def slice(self) -> Index:
        return self._slice

    def own_row(self, number: Index) -> Index:
        return number * self.config.row_items + self.row_item

    def own_vector(self, number: Index) -> Index:
        return number * self.config.column_items + self.column_item

    def multiply_add(self, left: Expr, rights: Expr, sums: Expr) -> Expr:
        return self.elements.multiply_add(self.dtype, left, rights, sums)

    def right(self, step: Index, vector: Index) -> Expr:
        """A vector of columns; zeros past the end of the depth."""
        right, width, packing = self.dot.right, self.config.width, self.config.packing
        depth = self.depth.range.start // packing + step
        is_inside = self.code.at_most(*self.within_depth(step, packing))
        if not isinstance(right, Panels):
            return self.or_zeros(is_inside, width, lambda: self._read_right(depth, self.columns_of(vector, width)))
        leading = self.point.subscripts(right.leading)
        panel = self.columns.range.start // right.width - self.point.index(right.first)
        if self.image:
            extent = self.depth.variable.extent
            x, y = panel * (right.width // QUAD) + vector, leading[0] * extent + index.minimum(depth, extent - 1)
            pixel = self.image.pixel(x, y)
            return self.code.select(is_inside, pixel, self.zero)
        packed = self.function.tensor(right.tensor)
        return self.or_zeros(
            is_inside, width, lambda: packed.load(*leading, panel, depth, vector * width + lanes(width))
        )

    def right_along_depth(self, piece: Index, column: Index) -> Expr:
        """Four steps of depth of one column."""
        depth = self.depth.range.start + piece * QUAD + lanes(QUAD)
        is_inside = self.code.at_most(*self.within_depth(piece, QUAD))
        return self.or_zeros(is_inside, QUAD, lambda: self._read_right(depth, self.clamped_column(column)))

    def _read_right(self, depth: Index, column: Index) -> Expr:
        right = self.dot.right
        assert not isinstance(right, Panels)
        here = self.point.at(self.depth.variable, depth).at(self.columns.variable, column)
        return self.elements.read(right.value, here.subscripts(right.at))


class WordBlock(ItemBlock):
    """A product of bytes as one of words, a quarter as deep. Its weights are packed as words."""

    def multiply_add(self, left: Expr, rights: Expr, sums: Expr) -> Expr:
        return words.add_products(self.code, left, rights, sums)

    def left(self, row: Index, piece: Index, width: int) -> Expr:
        quads = (ItemBlock.left(self, row, piece * width + word, WORD_BYTES) for word in range(width))
        return Vector.join([Vector.of(self.code, words.packed(self.code, quad)) for quad in quads]).expr


def item_block(team: Team, dot: Dot, point: Point) -> ItemBlock:
    assert isinstance(dot.config, GroupTiling)
    return (WordBlock if dot.config.words else ItemBlock)(team, dot, point)


def row_positions(function: OpenClFunction, rows: Sequence[Axis], row: Index) -> list[Index]:
    """Along each side of a box of rows."""
    counts = [axis.range.most for axis in rows]
    places = (row,) if len(counts) == 1 else function.places(row, counts)
    return [axis.range.start + place for axis, place in zip(rows, places, strict=True)]


def within_rows(rows: Sequence[Axis], positions: Sequence[Index]) -> Tests:
    """Tests that a row's positions lie within both its box and the tensor."""
    tests: Tests = []
    for axis, position in zip(rows, positions, strict=True):
        tests += [(0, position), (position + 1, axis.variable.extent)]
        if axis.range.stop - axis.range.start != axis.range.most:
            # Lines of an image whose width has a range take fewer rows than their bound.
            tests.append((position + 1, axis.range.stop))
    return tests


def at_nearest_row(function: OpenClFunction, point: Point, rows: Sequence[Axis], row: Index) -> Point:
    """A row beyond the box or the tensor stands for the nearest within them."""
    positions = row_positions(function, rows, index.minimum(row, volume(rows) - 1))
    for axis, position in zip(rows, positions, strict=True):
        extent = axis.variable.extent
        point = point.at(axis.variable, function.code.in_range(index.clamp(position, 0, extent - 1), extent, "row"))
    return point
