"""A pipeline whose tiles all stay in registers. Each warp takes some rows through every stage.

Every tile is laid out as the results of a matrix instruction are. `opencl/lane_locality.py` has checked that each
operation touches only the elements of a tile that lie at its own row and column, which the same lane holds.
"""

from dataclasses import dataclass, replace
from functools import partial

from sketchfuse.ir.fusion.tiling import count_of
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ...tile import operations as tile
from ...tile.operations import Place, Tile
from ...tir.code import Expr, widen
from ...tir.lowering import Point
from ...tir.memory import Registers, StridedArray
from ...tir.opencl import nvidia
from ..configs import QUAD, RowWarps, WarpTiling
from ..lane_locality import row_and_column_axes
from ..tensor_cores import FRAGMENT, TF32_ROUNDING
from .mma import add_pair, as_rows, right_fragments, zeroed_sums
from .operands import Operand
from .ring import Ring, Source
from .team import Team
from .warps import Box, Lane, Slot, Slots, WarpBlock


@dataclass(frozen=True, eq=False)
class _Held(StridedArray):
    """A tile in registers, as a formula reads it: any subscripts mean the element in hand."""

    element: Expr = None

    def load(self, *at: Index) -> Expr:
        return self.code.bind(self.element)


class RowTeam(Team):
    def array(self, target: Tile, point: Point) -> StridedArray:
        if target.place is not Place.REGISTERS:
            return super().array(target, point)
        # While a right operand is fetched, no element is in hand, and none is read.
        cell = point.cells.get(target)
        return _Held(self.code, None, target.dtype, (), element=cell and cell[0][cell[1]])


class Fragments:
    def __init__(self, team: RowTeam, grid: tile.Grid) -> None:
        assert isinstance(grid.config, RowWarps)
        self.team, self.code, self.function, self.rows = team, team.code, team.function, grid.config.rows
        self.dots = [operation for operation in tile.operations(grid.body) if isinstance(operation, tile.Dot)]
        assert isinstance(self.dots[0].config, WarpTiling)
        self.lane = Lane.of(team, self.dots[0].config)
        written = tile.tiles_written_in(grid.body)
        self.tiles = {target: self._registers(target) for target in written if target.place is Place.REGISTERS}

    def lower(self, body: tuple[tile.Statement, ...], point: Point) -> None:
        for statement in body:
            if isinstance(statement, tile.For):
                self._loop(statement, point)
            else:
                self.function.enter()
                self._without_operands(statement, point)

    def _registers(self, target: Tile) -> Registers:
        config, columns = self.lane.config, target.elements // self.rows
        if columns == 1:
            return self.function.registers("held", target.dtype, config.m0)
        return self.function.registers("held", target.dtype, config.m0 * config.vectors_for(columns), config.width)

    def _without_operands(self, operation: tile.Statement, point: Point) -> None:
        if isinstance(operation, tile.Map):
            box = Box(self.team, self.lane, point, *row_and_column_axes(operation.axes, self.rows))
            box.compute(operation, box.slots(self.tiles))
        else:
            assert isinstance(operation, tile.Reduce)
            self._reduce(operation, point)

    def _loop(self, loop: tile.For, point: Point) -> None:
        code = self.code
        for carried in loop.carried:
            registers = self.tiles[carried.tile]
            with code.loop("slot", registers.count, unroll=True) as slot:
                registers[slot] = self.function.elements.constant(carried.initial, carried.tile.dtype)

        def at_turn(turn: Index) -> Point:
            return point.at(loop.variable, turn) if loop.variable else point

        def block_at(dot: tile.Dot, turn: Index) -> tuple[WarpBlock, Index]:
            return WarpBlock(self.team, dot, at_turn(turn)), 0

        rights: dict[tile.Dot, Operand] = {}
        for dot in self.dots:
            offset = sum(operand.size for operand in rights.values())
            rights[dot] = Operand(WarpBlock(self.team, dot, point), is_left=False, offset=offset)
        turns = count_of(loop.counter)
        ring = Ring([Source(rights[dot], partial(block_at, dot)) for dot in self.dots], turns)
        ring.fill()
        # A left operand that is the same at every turn is read once, while the first chunks are on their way.
        written = set(tile.tiles_written_in(loop.body))
        fixed = (dot for dot in self.dots if dot.depth.is_whole and written.isdisjoint(dot.formula.tiles))
        lefts = {dot: self._left(WarpBlock(self.team, dot, point)) for dot in fixed}

        def run(turn: Index, start: Index) -> None:
            with code.when(self._has_rows(point)):
                for operation in loop.body:
                    if isinstance(operation, tile.Dot):
                        block = WarpBlock(self.team, operation, at_turn(turn))
                        left = lefts[operation] if operation in lefts else self._left(block)
                        self._multiply(block, left, rights[operation], start)
                    else:
                        self._without_operands(operation, at_turn(turn))

        # Apart from the others, a short last chunk leaves them free of tests.
        ring.run(run, peels_last=isinstance(turns, int) and turns > 1 and self._has_short_chunk())

    def _has_short_chunk(self) -> bool:
        axes = (axis for dot in self.dots for axis in (dot.columns, dot.depth))
        return any(isinstance(axis.variable.extent, int) and axis.variable.extent % axis.range.most for axis in axes)

    def _has_rows(self, point: Point) -> Expr | bool:
        """A warp with none only helps to fetch. Twins need every warp to make the same calls."""
        first, (outer, *inner) = self.lane.first_row(0), map(point.axis, self.dots[0].rows)
        position = outer.range.start + first // tile.volume(inner)
        return self.function.profile.twins or self.code.at_most(
            (first + 1, self.rows), (position + 1, outer.variable.extent)
        )

    def _left(self, block: WarpBlock) -> Registers:
        """The fragments of a product's left operand, with zeros past the end of the depth."""
        code, dot, config = self.code, block.dot, block.config
        box, fragments = Box(self.team, self.lane, block.point, dot.rows, dot.depth), config.warp_rows // FRAGMENT
        values = self.function.registers("operand", DType.F32, config.m0 * box.vectors, config.width)
        with code.loop("row", config.m0, unroll=True) as row, code.loop("vector", box.vectors, unroll=True) as vector:
            here = box.at(box.slot(self.tiles, row, vector))
            element = self.team.elements(dot.formula, here).read(dot.left.value, here.subscripts(dot.left.at))
            values[row * box.vectors + vector] = code.select(box.is_inside(vector), element, block.zero)
        lefts = self.function.registers("left", DType.U32, fragments * config.k0, QUAD)
        with (
            code.loop("fragment", fragments, unroll=True) as fragment,
            code.loop("deep", config.k0, unroll=True) as deep,
        ):

            def own(row: int, vector: Index) -> Expr:
                return code.bind(values[(2 * fragment + row) * box.vectors + vector])

            if config.instruction.operand == DType.F16:
                pairs = nvidia.joined(code, *(own(row, 2 * deep + half) for half in range(2) for row in range(2)))
                words = nvidia.to_halves(code, pairs, saturates=not config.left_is_small)
            else:
                pairs = nvidia.picked(code, nvidia.joined(code, own(0, deep), own(1, deep)), 0, 2, 1, 3)
                words = nvidia.viewed(code, nvidia.scaled(code, pairs, TF32_ROUNDING), DType.U32)
            lefts[fragment * config.k0 + deep] = words
        return lefts

    def _multiply(self, block: WarpBlock, lefts: Registers, right: Operand, start: Index) -> None:
        """Sixteen columns at a time go through the epilogue, so that a carried product needs no second set of sums."""
        code, dot, config = self.code, block.dot, block.config
        fragments, (epilogue,) = config.warp_rows // FRAGMENT, dot.epilogues
        box = Box(self.team, self.lane, block.point, dot.rows, dot.columns)
        with code.loop("pair", config.columns // FRAGMENT, unroll=True) as pair:
            sums = zeroed_sums(block, 2 * fragments)
            with code.loop("deep", config.k0, unroll=True) as deep:
                rights = right_fragments(right, self.lane, start, pair * FRAGMENT, deep, by_pairs=True)
                with code.loop("fragment", fragments, unroll=True) as fragment:
                    add_pair(block, sums, fragment, lefts[fragment * config.k0 + deep], rights)
            totals = as_rows(block, sums, fragments)

            def locate(number: Index) -> Slot:
                row, half = self.function.places(number, (config.m0, 2))
                slot = box.slot(self.tiles, row, 2 * pair + half)
                return replace(slot, cells={**slot.cells, dot.result: (totals, number)})

            box.compute(epilogue, Slots(totals.count, locate))

    def _reduce(self, operation: tile.Reduce, point: Point) -> None:
        code, function, operator, dtype = self.code, self.function, operation.operator, operation.result.dtype
        (over,) = operation.over
        box, m0 = Box(self.team, self.lane, point, operation.axes, over), self.lane.config.m0
        combine = partial(function.elements.apply, operator.combiner, dtype)
        identity = function.elements.constant(operator.identity(dtype), dtype)
        partial_results = function.registers("total", dtype, lanes=box.width)
        results = function.registers("row", dtype, m0)
        with code.loop("row", m0, unroll=True) as row:
            partial_results[0] = identity
            with code.loop("vector", box.vectors, unroll=True) as vector:
                here = box.at(box.slot(self.tiles, row, vector))
                element = widen(self.team.evaluator(operation.formula, here)(operation.operand), box.width)
                partial_results[0] = combine(partial_results[0], code.select(box.is_inside(vector), element, identity))
            total = code.fold_lanes(partial_results[0], combine)
            # Four neighbouring lanes share a row.
            for distance in (1, 2):
                total = combine(total, function.nvidia.shuffle(total, distance))
            results[row] = total
        rows = Box(self.team, self.lane, point, operation.axes, None)
        rows.compute(operation.epilogue, rows.slots({**self.tiles, operation.result: results}))
