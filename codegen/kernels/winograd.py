"""Winograd convolution: transform tiles of the image, multiply at each point of a tile, and transform back.

A NaN or an infinity in the input reaches its whole tile of outputs, not only those whose window holds it.
"""

from dataclasses import dataclass

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.tiling import Range, blocks
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Dimension, Index, Variable
from sketchfuse.ir.types import DType, TensorType

from ..tile import operations as tile
from ..tile.operations import Axis, Element, Formula, Grid, Place, Tile, in_registers
from ..tile.transforms import Transforms, tile_count
from .map import epilogue
from .panels import as_matrices, pad_axis

LINE = 16
"""Elements in a cache line."""


@dataclass(frozen=True)
class Blocks:
    outputs: int
    """The side of an output tile."""
    tiles: int
    panel: int
    panels: int
    """A point of the grid multiplies this many tiles by this many panels, each of `panel` columns."""

    @property
    def columns(self) -> int:
        return self.panel * self.panels


def pack_points(builder: Builder, root: Node, sizes: Blocks) -> Value:
    """`[groups, column blocks, points, panels, channels, columns]`."""
    product = Product.of(root)
    transforms = Transforms(sizes.outputs, product.window[0])
    count = index.ceiling_divide(product.columns, sizes.columns)
    padded = pad_axis(builder, as_matrices(builder, root), 1, 0, count * sizes.columns)
    split = ops.Reshape((product.groups, count, sizes.panels, sizes.panel, product.taps, product.channels))
    ordered = builder.add(ops.Transpose((0, 1, 4, 2, 5, 3)), builder.add(split, padded))
    flat = builder.add(ops.Reshape((product.groups, count, product.taps, -1)), ordered)
    shape = (product.groups, count, transforms.size**2, sizes.panels, product.channels, sizes.panel)
    return builder.add(ops.Reshape(shape), transforms.transform_weights(builder, flat))


def point_types(product: Product, outputs: int) -> tuple[TensorType, TensorType]:
    """The transformed input, and the products."""
    leading = (Transforms(outputs, product.window[0]).size ** 2, tile_count(product, outputs))
    return TensorType(DType.F32, (*leading, product.channels)), TensorType(DType.F32, (*leading, product.columns))


def in_one_grid(sketch: Sketch, sizes: Blocks, packed: Value) -> Grid:
    """The transformed tensors never leave scratch."""
    product = Product.of(sketch.roots[0])
    steps = _Steps(sketch, sizes, packed, index.variable("group", product.groups))
    input_type, product_type = point_types(product, sizes.outputs)
    inputs, products = Value("inputs", input_type), Value("products", product_type)
    channels = Axis.whole("channel", product.channels)
    input_tile, product_tile = _scratch(inputs, steps.tiles, channels), _scratch(products, steps.tiles, steps.columns)
    body = (
        steps.transform_input(steps.tiles, channels, input_tile),
        tile.For(steps.point, (steps.multiply(inputs, input_tile, product_tile),)),
        steps.transform_output(steps.tiles, steps.columns, product_tile),
    )
    return Grid((steps.group, steps.tile_block, steps.column_block), body)


def in_three_grids(sketch: Sketch, sizes: Blocks, packed: Value, inputs: Value, products: Value) -> tuple[Grid, ...]:
    """The transformed tensors, of `point_types`, are stored. A point of a transform takes one tile of one channel."""
    steps = _Steps(sketch, sizes, packed, 0)
    number, tiles = _single("tile", inputs.shape[1])
    channel, channels = _single("channel", inputs.shape[2])
    column, columns = _single("column", products.shape[2])
    multiplying = steps.multiply(inputs, None, Tile.stored(products))
    return (
        Grid((number, channel), (steps.transform_input(tiles, channels, Tile.stored(inputs)),)),
        Grid((steps.point, steps.tile_block, steps.column_block), (multiplying,)),
        Grid((number, column), (steps.transform_output(tiles, columns, Tile.stored(products)),)),
    )


class _Steps:
    def __init__(self, sketch: Sketch, sizes: Blocks, packed: Value, group: Index) -> None:
        self.sketch, self.sizes, self.packed, self.group = sketch, sizes, packed, group
        (self.root,) = sketch.roots
        self.product = product = Product.of(self.root)
        points, count, _ = point_types(product, sizes.outputs)[0].shape
        self.point = index.variable("point", points)
        self.tile_block, tiles = blocks("tile_block", count, sizes.tiles)
        self.column_block, columns = blocks("column_block", product.columns, sizes.columns)
        self.tiles = Axis(Variable("tile", count), tiles)
        self.columns = Axis(Variable("column", product.columns), columns)

    def transform_input(self, tiles: Axis, channels: Axis, points: Tile) -> tile.Transform:
        operand = self.root.inputs[0]
        formula = Formula(self.sketch.part([operand]))
        return tile.Transform(self.product, self.sizes.outputs, self.group, tiles, channels, points, formula, operand)

    def multiply(self, inputs: Value, held: Tile | None, products: Tile) -> tile.Dot:
        axes, depth = (self.tiles, self.columns), Axis.whole("depth", self.product.channels)
        total, result = Value("product", TensorType(DType.F32, ())), in_registers("product", DType.F32, axes)
        formula = Formula.reading({total: ()}, [Element(total, result, ())])
        keep = tile.Map(axes, formula, (Element(total, products, (self.point, *(axis.position for axis in axes))),))
        left = tile.Read(inputs, (self.point, self.tiles.position, depth.position))
        leading, first = (self.group, self.column_block, self.point), self.column_block * self.sizes.panels
        right = tile.Panels(self.packed, leading, self.sizes.panel, first)
        operands = Formula(Sketch((), ()), held={inputs: held} if held else {})
        return tile.Dot((self.tiles,), self.columns, depth, operands, left, right, result, (keep,))

    def transform_output(self, tiles: Axis, columns: Axis, points: Tile) -> tile.Transform:
        product, (images, _, height, width) = self.product, self.product.shape
        axes = Axis.whole("image", images), Axis.whole("y", height), Axis.whole("x", width), columns
        image, y, x, column = (axis.position for axis in axes)
        placed = placement.place(self.sketch, (image, self.group * product.columns + column, y, x))
        extents = (tiles.range.most, self.sizes.outputs, self.sizes.outputs, columns.range.most)
        result = Tile(self.root.output.name, DType.F32, extents, Place.REGISTERS)
        after = epilogue(self.sketch, self.root.output, result, axes, placed)
        nothing = Formula.reading({})
        return tile.Transform(
            product, self.sizes.outputs, self.group, tiles, columns, points, nothing, None, result, after
        )


def _single(name: str, extent: Dimension) -> tuple[Index, Axis]:
    counter = index.variable(f"{name}_number", extent)
    return counter, Axis(Variable(name, extent), Range.of_length(counter, 1))


def _scratch(value: Value, tiles: Axis, channels: Axis) -> Tile:
    """Points lie an odd number of lines apart, so that they share no cache set."""
    length = index.round_up(channels.range.most, LINE) if channels.is_whole else channels.range.most
    lines = index.largest(index.ceiling_divide(tiles.range.most * length, LINE)) | 1
    extents = (index.largest(value.shape[0]), tiles.range.most, channels.range.most)
    origin = (0, tiles.range.start, channels.range.start)
    return Tile(value.name, DType.F32, extents, Place.SCRATCH, (lines * LINE, index.largest(length), 1), origin)
