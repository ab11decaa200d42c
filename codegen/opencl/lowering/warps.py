"""A work-group's block of a `dot` on tensor cores: which lane holds which result, and how maps run on those."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from sketchfuse.ir import index
from sketchfuse.ir.index import Index

from ...tile.operations import Axis, Dot, Element, Map, Panels, Place, Read, Tile, volume
from ...tir.code import Expr, widen
from ...tir.lowering import Cell, Point
from ...tir.memory import Registers
from ...tir.opencl import nvidia
from ...tir.vectors import lanes
from ..configs import WarpTiling
from ..limits import divides
from ..tensor_cores import COLUMN_LANES, FRAGMENT, ROW_LANES
from .block import Block, Tests, at_nearest_row, row_positions, within_rows
from .team import Team

RESULTS_IN_FLIGHT = 32
"""A work-item reads all that this many results need before it stores any, so that their loads wait together."""


@dataclass(frozen=True)
class Lane:
    """Where a work-item stands in its group, and so which rows and vectors of a block are its own."""

    config: WarpTiling
    slice: Index
    column_warp: Index
    row_warp: Index
    down: Index
    across: Index

    @staticmethod
    def of(team: Team, config: WarpTiling) -> Lane:
        counts = (config.slices, config.column_warps, config.row_warps, ROW_LANES, COLUMN_LANES)
        return Lane(config, *team.function.places(team.members.own, counts))

    @property
    def number(self) -> Index:
        """Within its warp."""
        return self.down * COLUMN_LANES + self.across

    def first_row(self, fragment: Index) -> Index:
        """Warps take turns, so that four of them have the 64 neighbouring rows of a `wgmma`."""
        return (fragment * self.config.row_warps + self.row_warp) * FRAGMENT

    def row(self, number: Index) -> Index:
        return self.first_row(number // 2) + (number - number // 2 * 2) * ROW_LANES + self.down

    def vector(self, number: Index) -> Index:
        return (self.column_warp * self.config.vectors + number) * COLUMN_LANES + self.across


class WarpBlock(Block[WarpTiling]):
    def __init__(self, team: Team, dot: Dot, point: Point) -> None:
        assert isinstance(dot.config, WarpTiling)
        super().__init__(team, dot, point, dot.config)

    @cached_property
    def lane(self) -> Lane:
        return Lane.of(self.team, self.config)

    @property
    def slice(self) -> Index:
        return self.lane.slice

    def own_row(self, number: Index) -> Index:
        return self.lane.row(number)

    def own_vector(self, number: Index) -> Index:
        return self.lane.vector(number)

    def row_tests(self, row: Index) -> Tests:
        """Copies pass by the nearest cache, so thousands that repeated the last row would queue for its one line."""
        return _row_tests(self.team, self.rows, row)

    def column_of(self, line: Index) -> Index:
        """An instruction gives a lane two neighbouring columns of eight. Lines are dealt out so that the lane's
        columns of successive instructions are neighbours too, and make one wide vector."""
        pairs = self.config.width // 2
        if pairs == 1:
            return line
        span, pair, across, place = index.unravel(line, (self.config.columns // (8 * pairs), pairs, COLUMN_LANES, 2))
        return self.code.in_range(((span * COLUMN_LANES + across) * pairs + pair) * 2 + place, self.config.columns)

    @property
    def right_read(self) -> Read:
        """Packed weights are `[groups, panels, columns, depth]`."""
        right, columns = self.dot.right, self.dot.columns
        if not isinstance(right, Panels):
            return right
        panel, column = columns.range.start // right.width - right.first, columns.position - columns.range.start
        return Read(right.tensor, (*right.leading, panel, column, self.dot.depth.position))

    def right_at(self, column: Index, piece: Index, width: int) -> tuple[Read, Expr | bool]:
        """`width` steps of depth of one column, and whether they exist."""
        is_packed = isinstance(self.dot.right, Panels)
        position = self.columns.range.start + column if is_packed else self.clamped_column(column)
        depth = self.depth.range.start + piece * width + lanes(width)
        tests = [] if is_packed else [(self.columns.range.start + column + 1, self.columns.variable.extent)]
        return self._right(depth, position), self.code.at_most(*self.within_depth(piece, width), *tests)

    def right_across_at(self, step: Index, piece: Index, width: int) -> tuple[Read, Expr | bool]:
        """`width` columns at one step of depth, and whether that exists."""
        columns = self.columns_of(piece, width)
        return self._right(self.depth.range.start + step, columns), self.code.at_most(*self.within_depth(step, 1))

    def _right(self, depth: Index, column: Index) -> Read:
        read = self.right_read
        here = self.point.at(self.depth.variable, depth).at(self.columns.variable, column)
        return Read(read.value, here.subscripts(read.at))


@dataclass(frozen=True)
class Slot:
    """One of a lane's vectors, and its elements of the tiles in registers. It is stored only if the tests hold."""

    row: Index
    vector: Index
    cells: Mapping[Tile, Cell]
    tests: tuple[tuple[Index, Index], ...] = ()


@dataclass(frozen=True)
class Slots:
    count: int
    locate: Callable[[Index], Slot]


class Box:
    """The elements of an operation's box that one lane holds: `m0` rows of `vectors` vectors, or of one element.

    Those beyond the box or the tensor repeat the nearest within it, and are never stored. So reads need no test.
    """

    def __init__(self, team: Team, lane: Lane, point: Point, rows: Sequence[Axis], columns: Axis | None) -> None:
        self.team, self.code, self.lane, self.point = team, team.code, lane, point
        self.rows, self.columns = [point.axis(axis) for axis in rows], columns and point.axis(columns)
        self.width = lane.config.width if columns else 1
        self.vectors = lane.config.vectors_for(columns.range.most) if columns else 1

    def at_row(self, number: Index) -> Point:
        return at_nearest_row(self.team.function, self.point, self.rows, self.lane.row(number))

    def at_vector(self, here: Point, number: Index) -> Point:
        if self.columns is None:
            return here
        width, extent, own = self.width, self.columns.variable.extent, self.columns.range
        if self._has_whole_vectors(number):
            vector = index.minimum(self.lane.vector(number), index.ceiling_divide(own.most, width) - 1)
            count = extent // width
            first = self.code.in_range(index.clamp(own.start // width + vector, 0, count - 1), count, "vector")
            return here.at(self.columns.variable, first * width + lanes(width))
        column = index.minimum(self.lane.vector(number) * width + lanes(width), own.most - 1)
        return here.at(self.columns.variable, index.clamp(own.start + column, 0, extent - 1))

    def is_inside(self, number: Index) -> Expr | bool:
        """Whether each lane of a vector is a column of the box."""
        place = 0 if self._has_whole_vectors(number) else lanes(self.width)
        return self.code.at_most(*self._column_tests(number, place))

    def slot(self, tiles: Mapping[Tile, Registers], row: Index, vector: Index) -> Slot:
        """A tile with one element for each row has the same for every vector."""
        m0 = self.lane.config.m0
        cells = {
            target: (registers, row if registers.count == m0 else row * (registers.count // m0) + vector)
            for target, registers in tiles.items()
        }
        return Slot(row, vector, cells)

    def slots(self, tiles: Mapping[Tile, Registers]) -> Slots:
        """All that the lane holds, a vector of every row at a time."""
        counts = (self.vectors, self.lane.config.m0)

        def locate(number: Index) -> Slot:
            vector, row = self.team.function.places(number, counts)
            return self.slot(tiles, row, vector)

        return Slots(math.prod(counts), locate)

    def at(self, slot: Slot) -> Point:
        return self.at_vector(self.at_row(slot.row), slot.vector).with_cells(slot.cells)

    def compute(self, operation: Map, slots: Slots) -> None:
        code, sizes = self.code, range(1, max(RESULTS_IN_FLIGHT // self.width, 1) + 1)
        together = max(size for size in sizes if slots.count % size == 0)
        in_memory = [store for store in operation.stores if store.tile.place is not Place.REGISTERS]
        kept = {
            store: self.team.function.registers("result", store.value.dtype, together, self.width)
            for store in in_memory
        }
        with code.loop("batch", slots.count // together, unroll=True) as batch:
            with code.loop("result", together, unroll=True) as number:
                here = self.at(slots.locate(batch * together + number))
                evaluate = self.team.evaluator(operation.formula, here)
                for store, element in [(store, evaluate(store.value)) for store in operation.stores]:
                    if store in kept:
                        kept[store][number] = element
                    else:
                        self.team.store(store, here, element)
            if kept:
                with code.loop("result", together, unroll=True) as number:
                    elements = [(store, code.bind(registers[number])) for store, registers in kept.items()]
                    self._store(elements, slots.locate(batch * together + number))

    def _store(self, stores: Sequence[tuple[Element, Expr]], slot: Slot) -> None:
        code, team, here, number = self.code, self.team, self.at_row(slot.row), slot.vector
        tests = [*slot.tests, *_row_tests(team, self.rows, self.lane.row(slot.row))]
        if self.columns is None or self._has_whole_vectors(number):
            # The lanes of a row all have its one element, and the first stores it.
            tests += self._column_tests(number, 0) if self.columns else [(self.lane.across, 0)]
            here = self.at_vector(here, number)
            with code.when(code.at_most(*tests)):
                for store, element in stores:
                    team.store(store, here, element)
            return
        for place in range(self.width):
            with code.when(code.at_most(*tests, *self._column_tests(number, place))):
                column = self.columns.range.start + self.lane.vector(number) * self.width + place
                single = here.at(self.columns.variable, code.in_range(column, self.columns.variable.extent))
                for store, element in stores:
                    team.store(store, single, nvidia.picked(code, widen(element, self.width), place))

    def _column_tests(self, number: Index, place: Index) -> Tests:
        assert self.columns is not None
        own, column = self.columns.range, self.lane.vector(number) * self.width + place
        return [(column + 1, own.most), (0, own.start + column), (own.start + column + 1, self.columns.variable.extent)]

    def _has_whole_vectors(self, number: Index) -> bool:
        """Whether the vector is either all within the box or all beyond it."""
        assert self.columns is not None
        if divides(self.width, self.columns.variable.extent):
            return True
        return all(index.at_most(*test) for test in self._column_tests(number, self.width - 1))


def _row_tests(team: Team, rows: Sequence[Axis], row: Index) -> Tests:
    return [(row + 1, volume(rows)), *within_rows(rows, row_positions(team.function, rows, row))]
