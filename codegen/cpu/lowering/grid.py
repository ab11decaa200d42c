"""Shares a grid among tasks, and lowers its statements in order."""

from sketchfuse.ir import index
from sketchfuse.ir.fusion.tiling import count_of
from sketchfuse.ir.index import Variable

from ...tile import operations as tile
from ...tir.cpu.function import CpuFunction
from ...tir.lowering import Point
from ..configs import Tasks
from ..loops import share_loop, shares_of, vectors
from .dot import Multiplier
from .reduce import reduce_rows
from .task import Task
from .transform import transform
from .turning import turned_map
from .window import Slider


def lower_grid(grid: tile.Grid, function: CpuFunction) -> None:
    code, counters = function.code, grid.variables
    extents = [counter.extent for counter in counters]
    if not isinstance(grid.config, Tasks) or index.largest(grid.points) <= grid.config.count:
        places = function.task(*extents)
        point = Point(dict(zip(counters, places, strict=True)))
        if grid.follows:
            point = point.at(grid.follows, function.follows_previous(places[-1]))
        _lower(Task(function, counters, may_reuse=not grid.has_idle_operations), grid.body, point)
        return
    shares = shares_of(grid.points, grid.config.count)
    (share,) = function.task(shares)
    with share_loop(code, "point", grid.points, share, shares) as number:
        places = tuple(map(code.in_range, index.unravel(number, extents), extents))
        _lower(Task(function, ()), grid.body, Point(dict(zip(counters, places, strict=True))))


def _lower(task: Task, body: tuple[tile.Statement, ...], point: Point) -> None:
    for number, statement in enumerate(body):
        match statement:
            case tile.Skip():
                with task.unless_skipped(statement, point):
                    _lower(task, body[number + 1 :], point)
                return
            case tile.For():
                _loop(task, statement, point)
            case tile.Part():
                with task.part(statement, point) as here:
                    _lower(task, (statement.map,), here)
            case tile.Map(lanes=tile.Lanes(turned_to=Variable())):
                turned_map(task, statement, point)
            case tile.Map():
                task.map(statement, point)
            case tile.Reduce():
                reduce_rows(task, statement, point)
            case tile.Scan() as scan:
                task.cover(scan.axes, scan.lanes, point, lambda here, width: task.scan(scan, here, width))
            case tile.Dot():
                Multiplier(task, statement, point).multiply()
            case tile.Window():
                Slider(task, statement).slide(point)
            case tile.Transform():
                transform(task, statement, point)
            case tile.Shift():
                _shift(task, statement, point)


def _loop(task: Task, loop: tile.For, point: Point) -> None:
    for carried in loop.carried:
        _fill(task, carried)
    with task.within_loop(loop), task.code.loop("turn", count_of(loop.counter)) as turn:
        _lower(task, loop.body, point.at(loop.variable, turn) if loop.variable else point)


def _fill(task: Task, carried: tile.Carried) -> None:
    flat = task.memory_of(carried.tile).flat()
    initial = task.function.elements.constant(carried.initial, carried.tile.dtype)
    vectors(task.code, carried.tile.elements, _lanes(task, carried.tile), lambda at: flat.store((at,), initial))


def _shift(task: Task, shift: tile.Shift, point: Point) -> None:
    flat, count = task.memory_of(shift.tile).flat(), point.index(shift.count)
    with task.code.when(task.code.differ(count, 0)):
        width = 4 * _lanes(task, shift.tile)
        vectors(task.code, index.largest(count), width, lambda at: flat.store((at,), flat.load(at + shift.distance)))


def _lanes(task: Task, target: tile.Tile) -> int:
    return task.function.target.lanes(target.dtype)
