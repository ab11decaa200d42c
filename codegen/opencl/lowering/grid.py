"""Packs the points of a grid into work-groups, and lowers its statements with barriers between them."""

from sketchfuse.ir import index
from sketchfuse.ir.fusion.tiling import count_of
from sketchfuse.ir.types import DType

from ...tile import operations as tile
from ...tile.operations import Place, Tile
from ...tir.lowering import Point
from ...tir.memory import Registers
from ...tir.opencl.function import OpenClFunction
from ..configs import AnyTiling, RowWarps, Teams, WarpTiling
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
    if isinstance(teams, RowWarps):
        _lower_in_fragments(grid, teams, function)
        return
    assert isinstance(teams, Teams)
    # The work-groups of a stretch have one size, and shuffles need whole warps.
    count = teams.count if function.profile.compute_capability else min(teams.count, index.largest(points))
    groups, enters_later = index.ceiling_divide(points, count), _fetches_before_entering(grid)
    (group,), item = function.grid([groups], count * teams.size, teams.most_registers, enters_later)
    if teams.interleaved:
        member, team = function.places(item, (teams.size, count))
        members = Members(member, teams.size, team, count)
    else:
        team, member = function.places(item, (count, teams.size))
        members = Members(member, teams.size, team * teams.size, 1)
    number = group * count + team
    # A team past the last point repeats that one, so as to meet every barrier. Lone work-items have no barriers.
    is_needed, is_alone = code.at_most((number + 1, points)), teams.size == 1
    with code.when(is_needed if is_alone else True):
        number = number if is_alone else index.minimum(number, points - 1)
        places = function.places(code.in_range(number, points), [counter.extent for counter in grid.variables])
        layout = lay_out(demands_of(grid.body, teams))
        statements = _Statements(Team(function, teams, members, is_alone or is_needed, layout))
        statements.lower(grid.body, Point(dict(zip(grid.variables, places, strict=True))))


def _fetches_before_entering(grid: tile.Grid) -> bool:
    """In a stretch, a kernel *enters* when it waits for the earlier steps. Most do so at once, but on tensor cores
    they first start to copy their weights."""
    match grid.body:
        case [tile.Dot(config=WarpTiling())]:
            return True
    return False


def _lower_in_fragments(grid: tile.Grid, config: RowWarps, function: OpenClFunction) -> None:
    teams, counts = Teams(WARP * config.warps), [counter.extent for counter in grid.variables]
    places, item = function.grid(counts, teams.size, config.most_registers, enters_later=True)
    # The products share one ring of buffers.
    layout = Layout(dict.fromkeys(tile.operations(grid.body), 0), {DType.F32: config.local_elements})
    team = RowTeam(function, teams, Members(item, teams.size, 0, 1), True, layout)
    Fragments(team, grid).lower(grid.body, Point(dict(zip(grid.variables, places, strict=True))))


class _Statements:
    def __init__(self, team: Team) -> None:
        self.team, self.code = team, team.code
        self.needs_barrier = False
        """Whether local memory has been touched since the last one."""
        self.carried: dict[Tile, Registers] = {}
        self.carriers: dict[Tile, tile.Dot] = {}
        """For each tile that a loop carries in registers: those, and the product whose sums they hold."""

    def lower(self, body: tuple[tile.Statement, ...], point: Point) -> None:
        team = self.team
        for number, statement in enumerate(body):
            if isinstance(statement, tile.For):
                self._loop(statement, point)
                continue
            if self._touches_local_memory(statement):
                self._synchronise()
                self.needs_barrier = True
            match statement:
                case tile.Skip():
                    with self.code.when(team.goes_on(statement, point)):
                        self.lower(body[number + 1 :], point)
                    self.needs_barrier = True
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
            cells = {target: (registers, slot) for target, registers in self.carried.items()}
            block.finish(operation, row, vector, None, cells)

    def _loop(self, loop: tile.For, point: Point) -> None:
        if any(carried.tile.place is Place.SCRATCH for carried in loop.carried):
            self._synchronise()
            self.needs_barrier = True
        for carried in loop.carried:
            self._start(carried, loop)
        self._synchronise()
        with self.code.loop("turn", count_of(loop.counter)) as turn:
            self.lower(loop.body, point.at(loop.variable, turn) if loop.variable else point)
            self._synchronise()

    def _start(self, carried: tile.Carried, loop: tile.For) -> None:
        target, members = carried.tile, self.team.members
        initial = self.team.function.elements.constant(carried.initial, target.dtype)
        if target.place is Place.SCRATCH:
            with shared_loop(self.code, target.elements, members.own, members.count) as number:
                self.team.memory_of(target).flat().store((number,), initial)
            return
        (dot,) = (statement for statement in tile.operations(loop.body) if target in tile.tiles_written(statement))
        assert isinstance(dot, tile.Dot) and isinstance(dot.config, AnyTiling)
        config = dot.config
        registers = self.team.function.registers("carried", target.dtype, config.m0 * config.vectors, config.width)
        with self.code.loop("slot", registers.count, unroll=True) as slot:
            registers[slot] = initial
        self.carried[target], self.carriers[target] = registers, dot

    def _synchronise(self) -> None:
        if self.needs_barrier and self.team.teams.size > 1:
            self.code.barrier()
        self.needs_barrier = False

    def _touches_local_memory(self, operation: tile.Operation) -> bool:
        touched = (*tile.tiles_read(operation), *tile.tiles_written(operation))
        if any(target.place is Place.SCRATCH for target in touched):
            return True
        if isinstance(operation, tile.Reduce):
            return members_of(operation, self.team.teams) > 1
        return (
            isinstance(operation, tile.Dot)
            and isinstance(operation.config, AnyTiling)
            and operation.config.local_elements > 0
        )
