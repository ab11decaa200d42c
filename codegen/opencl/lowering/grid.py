"""Packs the points of a grid into work-groups, and lowers its statements with barriers between them."""

from sketchfuse.ir import index
from sketchfuse.ir.fusion.tiling import count_of
from sketchfuse.ir.index import Variable
from sketchfuse.ir.types import DType

from ...tile import operations as tile
from ...tile.operations import Place, Tile
from ...tir.lowering import Point
from ...tir.memory import Registers
from ...tir.opencl.function import OpenClFunction
from ..configs import AnyTiling, RowWarps, Teams, WarpTiling
from ..limits import profile
from ..local_memory import Layout, demands_of, lay_out, members_of
from ..tensor_cores import WARP
from .block import item_block
from .dot import multiply
from .fragments import Fragments, RowTeam
from .mma import multiply_on_tensor_cores
from .sharing import shared_loop
from .team import Members, Team
from .transform import transform
from .warps import WarpBlock
from .window import slide


def lower_grid(grid: tile.Grid, function: OpenClFunction) -> None:
    teams, code, points = grid.config, function.code, grid.points
    function.has_entered = not profile(function.step.job).is_in_stretch
    if isinstance(teams, RowWarps):
        _lower_in_fragments(grid, teams, function)
        return
    assert isinstance(teams, Teams)
    function.most_registers = teams.most_registers
    # Only a lone product on tensor cores has something to do before it enters.
    function.has_entered |= not (len(grid.body) == 1 and isinstance(getattr(grid.body[0], "config", None), WarpTiling))
    # The work-groups of a stretch have one size, and shuffles need whole warps.
    count = teams.count if function.profile.compute_capability else min(teams.count, index.largest(points))
    (group,), item = function.grid([index.ceiling_divide(points, count)], count * teams.size)
    if teams.interleaved:
        member, team = function.places(item, (teams.size, count))
        members = Members(member, teams.size, team, count)
    else:
        team, member = function.places(item, (count, teams.size))
        members = Members(member, teams.size, team * teams.size, 1)
    number = group * count + team
    is_needed, is_alone = code.at_most((number + 1, points)), teams.size == 1
    with code.when(is_needed if is_alone else True):
        number = number if is_alone else index.minimum(number, points - 1)
        places = function.places(code.in_range(number, points), [counter.extent for counter in grid.variables])
        lowering = _Statements(
            Team(function, teams, members, is_alone or is_needed, lay_out(demands_of(grid.body, teams)))
        )
        lowering.lower(grid.body, Point(dict(zip(grid.variables, places, strict=True))))


def _lower_in_fragments(grid: tile.Grid, config: RowWarps, function: OpenClFunction) -> None:
    teams, function.most_registers = Teams(WARP * config.warps), config.most_registers
    places, item = function.grid([counter.extent for counter in grid.variables], teams.size)
    # The products share one ring of buffers.
    layout = Layout(dict.fromkeys(tile.operations(grid.body), 0), {DType.F32: config.local_elements})
    team = RowTeam(function, teams, Members(item, teams.size, 0, 1), True, layout)
    Fragments(team, grid).lower(grid.body, Point(dict(zip(grid.variables, places, strict=True))))


class _Statements:
    def __init__(self, team: Team) -> None:
        self.team, self.code = team, team.code
        self.is_settled = True
        """Whether a barrier has passed since local memory was last touched."""
        self.carried: dict[Tile, Registers] = {}
        self.carriers: dict[Tile, tile.Dot] = {}

    def lower(self, body: tuple[tile.Statement, ...], point: Point) -> None:
        team = self.team
        for number, statement in enumerate(body):
            if isinstance(statement, tile.For):
                self._loop(statement, point)
                continue
            if self._touches_local_memory(statement):
                self._settle()
                self.is_settled = False
            match statement:
                case tile.Skip():
                    with self.code.when(team.goes_on(statement, point)):
                        self.lower(body[number + 1 :], point)
                    self.is_settled = False
                    return
                case tile.Part():
                    with team.part(statement, point) as here:
                        self._map(statement.map, here)
                case tile.Map():
                    self._map(statement, point)
                case tile.Reduce():
                    team.reduce(statement, point)
                case tile.Scan(axes=axes, lanes=along):
                    with team.share(axes, along, point, team.members) as here:
                        team.scan(statement, here, along.width if along else 1)
                case tile.Dot(config=WarpTiling()):
                    multiply_on_tensor_cores(WarpBlock(team, statement, point), self.carried)
                case tile.Dot():
                    multiply(item_block(team, statement, point), self.carried)
                case tile.Window():
                    slide(team, statement, point)
                case tile.Transform():
                    transform(team, statement, point)
                case _:
                    raise AssertionError("work-groups keep nothing from one point to the next")

    def _map(self, operation: tile.Map, point: Point) -> None:
        """One that reads a product's sums from registers must go the way that the product did."""
        dots = [self.carriers[load.tile] for load in operation.formula.loads if load.tile in self.carriers]
        if not dots:
            self.team.map(operation, point)
            return
        block = (WarpBlock if isinstance(dots[0].config, WarpTiling) else item_block)(self.team, dots[0], point)
        with block.own_results() as (row, vector, slot):
            block.finish(
                operation, row, vector, None, {target: (cells, slot) for target, cells in self.carried.items()}
            )

    def _loop(self, loop: tile.For, point: Point) -> None:
        if any(carried.tile.place is Place.SCRATCH for carried in loop.carried):
            self._settle()
            self.is_settled = False
        for carried in loop.carried:
            self._start(carried, loop)
        self._settle()
        counters = [leaf for leaf in index.leaves(loop.counter) if isinstance(leaf, Variable)]
        with self.code.loop("turn", count_of(loop.counter)) as turn:
            self.lower(loop.body, point.at(counters[0], turn) if counters else point)
            self._settle()

    def _start(self, carried: tile.Carried, loop: tile.For) -> None:
        target, members = carried.tile, self.team.members
        initial = self.team.function.elements.constant(carried.initial, target.dtype)
        if target.place is Place.SCRATCH:
            with shared_loop(self.code, target.elements, members.own, members.count) as number:
                self.team.memory_of(target).flat().store((number,), initial)
            return
        (dot,) = (statement for statement in tile.operations(loop.body) if target in tile.tiles_written(statement))
        assert isinstance(dot, tile.Dot) and isinstance(dot.config, AnyTiling)
        registers = self.team.function.registers(
            "carried", target.dtype, dot.config.m0 * dot.config.vectors, dot.config.width
        )
        with self.code.loop("slot", registers.count, unroll=True) as slot:
            registers[slot] = initial
        self.carried[target], self.carriers[target] = registers, dot

    def _settle(self) -> None:
        if not self.is_settled and self.team.teams.size > 1:
            self.code.barrier()
        self.is_settled = True

    def _touches_local_memory(self, operation: tile.Operation) -> bool:
        if any(
            target.place is Place.SCRATCH for target in (*tile.tiles_read(operation), *tile.tiles_written(operation))
        ):
            return True
        if isinstance(operation, tile.Reduce):
            return members_of(operation, self.team.teams) > 1
        return (
            isinstance(operation, tile.Dot)
            and isinstance(operation.config, AnyTiling)
            and operation.config.local_elements > 0
        )
