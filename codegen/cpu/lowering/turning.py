"""A map that reads along one axis and writes along another, a square of vectors at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from sketchfuse.ir import index
from sketchfuse.ir.index import Index

from ...tile.operations import Axis, Map
from ...tir.code import Code, Expr
from ...tir.lowering import Point
from ...tir.vectors import lanes
from .task import Task


def turned_map(task: Task, operation: Map, point: Point) -> None:
    code, read, side = task.code, operation.lanes, task.function.target.lanes()
    assert read is not None
    axes = {axis.variable: axis for axis in operation.axes}
    along, across = axes.pop(read.variable), axes.pop(read.turned_to or read.variable)
    squares = [
        task.function.tile("square", store.tile.dtype.arithmetic, (side, read.width)) for store in operation.stores
    ]

    def turn(here: Point, line: Index, start: Index) -> None:
        width = math.gcd(2 * side, read.width)
        with code.loop("line", side) as step, code.loop("vector", read.width // width) as vector:
            offsets = vector * width + lanes(width)
            place = here.at(across.variable, line + step).at(along.variable, start + offsets)
            evaluate = task.evaluator(operation.formula, place)
            for store, square in zip(operation.stores, squares, strict=True):
                square.store((step, offsets), evaluate(store.value))
        for store, square in zip(operation.stores, squares, strict=True):
            with code.loop("square", read.width // side) as number:
                rows = [square.load(row, number * side + lanes(side)) for row in range(side)]
                for offset, column in enumerate(_transposed(code, rows)):
                    place = here.at(across.variable, line + lanes(side))
                    task.store(store, place.at(along.variable, start + number * side + offset), column)

    def by_squares(here: Point, _: int) -> None:
        with _blocks(task, across, side, here) as line, _blocks(task, along, read.width, here) as start:
            turn(here, line, start)

    code.branch(
        code.at_most((side, task.bounds(across, point)[1]), (read.width, task.bounds(along, point)[1])),
        lambda: task.cover(list(axes.values()), None, point, by_squares),
        lambda: task.cover(operation.axes, None, point, lambda here, _: task.compute(operation, here)),
    )


@contextmanager
def _blocks(task: Task, axis: Axis, length: int, point: Point) -> Iterator[Index]:
    """The start of each block. The last is whole too, and so overlaps the one before it."""
    start, count = task.bounds(axis, point)
    with task.code.loop("block", index.ceiling_divide(count, length), below=axis.range.most) as number:
        room = index.largest(axis.variable.extent) - length + 1
        yield task.code.in_range(start + index.minimum(number * length, count - length), room)


def _transposed(code: Code, rows: list[Expr]) -> list[Expr]:
    """Each round interleaves the first half of the vectors with the second."""
    side, half = len(rows), len(rows) // 2
    zips = [[first + lane // 2 + side * (lane % 2) for lane in range(side)] for first in (0, half)]
    for _ in range(side.bit_length() - 1):
        rows = [code.bind(code.shuffle([rows[n], rows[n + half]], picks)) for n in range(half) for picks in zips]
    return rows
