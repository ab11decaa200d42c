"""Winograd's transforms: a work-item takes one tile of one channel."""

from collections.abc import Callable, Sequence
from functools import partial

from sketchfuse.ir.types import DType

from ...tile.operations import Transform
from ...tile.transforms import Transforms, tile_grid
from ...tir.code import Expr
from ...tir.lowering import Point
from ...tir.transforms import transform_input, transform_output
from .sharing import guarded
from .team import Team


def transform(team: Team, operation: Transform, point: Point) -> None:
    with team.share((operation.tiles, operation.channels), None, point, team.members) as here:
        (_transform_results if operation.epilogue else _transform_tile)(team, operation, here)


def _transform_tile(team: Team, operation: Transform, point: Point) -> None:
    product, operand, outputs = operation.convolution, operation.operand, operation.outputs
    transforms, elements = Transforms(outputs, product.window[0]), team.elements(operation.formula, point)
    number, channel = point.subscripts((operation.tiles.position, operation.channels.position))
    image, *place = team.function.places(number, tile_grid(product, outputs))

    def read(*offsets: int) -> Expr:
        assert product.sliding is not None and operand is not None
        at = (image, channel, *map(product.sliding.position, (0, 1), [block * outputs for block in place], offsets))
        load, zero = partial(elements.read, operand, at), elements.constant(0, DType.F32)
        return team.function.read_where(elements.inside(operand, at), load, DType.F32, 1, zero)

    square = [[read(row, column) for column in range(transforms.size)] for row in range(transforms.size)]
    for at, element in enumerate(_both_ways(partial(transform_input, team.code, transforms), square)):
        team.array(operation.points, point).store((at, number, channel), element)


def _transform_results(team: Team, operation: Transform, point: Point) -> None:
    code, epilogue, outputs = team.code, operation.epilogue, operation.outputs
    assert epilogue is not None and operation.result is not None
    transforms, points = Transforms(outputs, operation.convolution.window[0]), team.array(operation.points, point)
    number, channel = point.subscripts((operation.tiles.position, operation.channels.position))
    image, down, across = team.function.places(number, tile_grid(operation.convolution, outputs))
    images, rows, columns, _ = (axis.variable for axis in epilogue.axes)
    sides = range(transforms.size)
    square = [[points.load(row * len(sides) + column, number, channel) for column in sides] for row in sides]
    results = team.function.registers("result", DType.F32, outputs**2)
    for place, element in enumerate(_both_ways(partial(transform_output, code, transforms), square)):
        results[place] = element
    with (
        code.loop("row", outputs, unroll=True) as row,
        code.loop("column", outputs, unroll=True) as column,
        guarded(code, down * outputs + row, rows.extent) as y,
        guarded(code, across * outputs + column, columns.extent) as x,
    ):
        here = point.at(images, image).at(rows, y).at(columns, x)
        team.compute(epilogue, here.with_result(operation.result, results[row * outputs + column]))


def _both_ways(transform: Callable[[Sequence[Expr]], list[Expr]], square: list[list[Expr]]) -> list[Expr]:
    """Transform the columns and then the rows. The result is row-major."""
    columns = [transform(column) for column in zip(*square, strict=True)]
    return [element for row in zip(*columns, strict=True) for element in transform(row)]
