"""Winograd's transforms, a tile and a vector of channels at a time."""

from collections.abc import Callable
from functools import partial

from sketchfuse.ir import index
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import DType

from ...tile.operations import Lanes, Transform
from ...tile.transforms import Transforms, tile_grid
from ...tir.code import Expr
from ...tir.lowering import Point
from ...tir.transforms import transform_input, transform_output
from ..loops import span
from .task import Task


def transform(task: Task, operation: Transform, point: Point) -> None:
    code, tiles, grid = task.code, operation.tiles, tile_grid(operation.convolution, operation.outputs)
    is_needed = operation.epilogue is not None or task.is_stale((operation.group, tiles.range.start), point)
    with code.when(is_needed), span(code, "tile", *task.bounds(tiles, point), tiles.variable.extent) as number:
        image, down, across = map(code.in_range, index.unravel(number, grid), grid)
        step = _Tile(task, operation, point, number, (image, down * operation.outputs, across * operation.outputs))
        (step.transform_output if operation.epilogue else step.transform_input)()


class _Tile:
    def __init__(self, task: Task, operation: Transform, point: Point, number: Index, corner: Subscripts) -> None:
        """`corner` is the image, and the first output's row and column."""
        self.task, self.code, self.operation, self.point = task, task.code, operation, point
        self.number, self.corner, self.product = number, corner, operation.convolution
        self.transforms = Transforms(operation.outputs, self.product.window[0])
        self.points = task.array(operation.points, point)

    def transform_input(self) -> None:
        code, size, source, sliding = self.code, self.transforms.size, self.operation.operand, self.product.sliding
        assert sliding is not None and source is not None
        elements = self.task.elements(self.operation.formula, self.point)
        image, top, left = self.corner[0], self.corner[1] - sliding.before[0], self.corner[2] - sliding.before[1]
        first_channel = self.point.index(self.operation.group) * self.product.channels

        def transform(read: Callable[[Subscripts], Expr], top: Index, left: Index, channel: Index) -> None:
            half = self.task.function.registers("half", DType.F32, size * size, code.width(channel))
            with code.loop("column", size) as column:
                line = [read((image, first_channel + channel, top + row, left + column)) for row in range(size)]
                for row, value in enumerate(transform_input(code, self.transforms, line)):
                    half[row * size + column] = value
            with code.loop("row", size) as down:
                line = [code.bind(half[down * size + across]) for across in range(size)]
                for across, value in enumerate(transform_input(code, self.transforms, line)):
                    self.points.store((down * size + across, self.number, channel), value)

        def interior() -> None:
            corner = map(code.in_range, (top, left), (extent - size + 1 for extent in source.shape[2:]))
            self._each_vector(partial(transform, partial(elements.read, source), *corner))

        def border() -> None:
            zero = elements.constant(0, DType.F32)
            self._each_vector(partial(transform, lambda at: elements.read_padded(source, at, zero), top, left))

        is_inside = code.at_most((0, top), (top + size, source.shape[2]), (0, left), (left + size, source.shape[3]))
        code.branch(is_inside, interior, border)

    def transform_output(self) -> None:
        code, operation, size, outputs = self.code, self.operation, self.transforms.size, self.transforms.outputs
        epilogue, result, (image, top, left) = operation.epilogue, operation.result, self.corner
        assert epilogue is not None and result is not None
        images, rows, columns, channels = (axis.variable for axis in epilogue.axes)

        def transform(channel: Index) -> None:
            half = self.task.function.registers("half", DType.F32, outputs * size, code.width(channel))
            with code.loop("column", size) as column:
                line = [self.points.load(row * size + column, self.number, channel) for row in range(size)]
                for row, value in enumerate(transform_output(code, self.transforms, line)):
                    half[row * size + column] = value
            with code.loop("row", index.minimum(outputs, rows.extent - top), below=outputs) as down:
                line = [code.bind(half[down * size + across]) for across in range(size)]
                y = code.in_range(top + down, rows.extent)
                here = self.point.at(images, image).at(channels, channel).at(rows, y)
                for across, value in enumerate(transform_output(code, self.transforms, line)):
                    with code.when(code.at_most((left + across + 1, columns.extent))):
                        self.task.compute(epilogue, here.at(columns, left + across).with_result(result, value))

        self._each_vector(transform)

    def _each_vector(self, body: Callable[[Index], None]) -> None:
        channels = self.operation.channels
        along = Lanes(channels.variable, self.task.function.target.lanes(DType.F32))
        self.task.vectors(channels, along, self.point, body)
