"""A convolution or matmul, or several of one left operand with their columns side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.stages import Stage
from sketchfuse.ir.fusion.tiling import Range, blocks
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension, Index, Variable
from sketchfuse.ir.types import TensorType

from ..tile.operations import Axis, Dot, Element, Formula, Grid, Lanes, Map, Panels, Read, Reduce, Tile, in_registers
from .map import epilogue
from .panels import panel_counts

Cut = Callable[[str, Dimension], tuple[Index, Range]]
"""Given a name and an extent, gives a counter and the block that it stands at."""


@dataclass(frozen=True)
class Blocking:
    rows: Cut
    columns: Cut
    panel: int
    """How many columns are packed together. Blocks of columns, and siblings, start at a panel."""
    by_image: bool = False
    """Whether a block of a convolution's rows must keep within one image."""
    columns_outermost: bool = False


def shares(name: str, extent: Dimension, count: int, unit: int) -> tuple[Index, Range]:
    """Cuts an axis into nearly equal shares of whole units."""
    units = index.ceiling_divide(extent, unit)
    count = min(count, index.largest(units))
    if count == 1:
        return 0, Range.whole(extent)
    share = index.variable(name, count)
    most = index.ceiling_divide(index.largest(units), count) * unit
    return share, Range(share * units // count * unit, (share + 1) * units // count * unit, most)


def split_part(axis: Axis, split: Index, splits: int, unit: int) -> Axis:
    """The part of a summed axis that one split takes: a multiple of `unit`, the same for all of them."""
    length = index.ceiling_divide(axis.variable.extent, splits * unit) * unit
    return Axis(axis.variable, Range(split * length, (split + 1) * length, index.largest(length)))


def product_grid(sketch: Sketch, stages: Sequence[Stage], blocking: Blocking, packed: Value | None) -> Grid:
    root = sketch.roots[0]
    product = Product.of(root)
    group = index.variable("group", product.groups)
    images = product.shape[0] if blocking.by_image else 1
    image = index.variable("image", images)
    row_block, rows = _cut(blocking.rows, "row", product.rows // images)
    row = image * rows.variable.extent + rows.position
    firsts = [
        sum(panel_counts(sketch.roots[:number], blocking.panel)) * blocking.panel for number in range(len(stages))
    ]
    column_block, columns = _cut(blocking.columns, "column", firsts[-1] + Product.of(sketch.roots[-1]).columns)
    depth = Axis.whole("depth", product.depth)
    *tap, channel = index.unravel(depth.position, (*product.window, product.channels))
    left = Read(root.inputs[0], product.left(group, row, tuple(tap), channel))
    right: Read | Panels = Read(root.inputs[1], product.right(group, tuple(tap), channel, columns.position))
    right = Panels(packed, (group,), blocking.panel) if packed else right
    result = in_registers(root.output.name, product.dtype, (rows, columns))
    epilogues = []
    for stage, first in zip(stages, firsts, strict=True):
        (own,) = stage.sketch.roots
        block = Range(columns.range.start - first, columns.range.stop - first, columns.range.most)
        own_columns = Axis(Variable("column", Product.of(own).columns), block)
        placed = stage.place(Product.of(own).result(group, row, own_columns.position))
        epilogues.append(epilogue(stage.sketch, own.output, result, (rows, own_columns), placed))
    formula = Formula(sketch.part([read.value for read in (left, right) if isinstance(read, Read)]))
    convolution = product if product.sliding else None
    dot = Dot((rows,), columns, depth, formula, left, right, result, tuple(epilogues), convolution)
    counters = (column_block, image, row_block) if blocking.columns_outermost else (image, row_block, column_block)
    return Grid((group, *counters), (dot,))


def only_dot(grid: Grid) -> Dot:
    """Of a grid that does nothing else."""
    (dot,) = grid.body
    assert isinstance(dot, Dot)
    return dot


def partial_types(sketch: Sketch, splits: int) -> tuple[TensorType, ...]:
    products = [Product.of(root) for root in sketch.roots if splits > 1]
    return tuple(
        TensorType(product.dtype.arithmetic, (splits, product.groups, product.rows, product.columns))
        for product in products
    )


def split_depth(
    grid: Grid, stages: Sequence[Stage], partials: Sequence[Value], unit: int, width: Callable[[Dimension], int]
) -> tuple[Grid, ...]:
    """Shares a product's depth among points, in multiples of `unit`. A further grid adds up each product's parts.

    `partials` are of `partial_types`, and `width` gives the lanes for a number of columns.
    """
    dot, splits = only_dot(grid), index.largest(partials[0].shape[0])
    split = index.variable("split", splits)
    depth = split_part(dot.depth, split, splits, unit)
    group, keeping = grid.counters[0], []
    for after, partial in zip(dot.epilogues, partials, strict=True):
        (load,) = after.formula.loads
        store = Element(load.value, Tile.stored(partial), (split, group, *(axis.position for axis in after.axes)))
        keeping.append(Map(after.axes, replace(after.formula, sketch=Sketch((), ())), (store,)))
    first = replace(grid, counters=(split, *grid.counters), body=(replace(dot, depth=depth, epilogues=tuple(keeping)),))
    return first, *(_add_parts(stage, partial, width) for stage, partial in zip(stages, partials, strict=True))


def _add_parts(stage: Stage, partial: Value, width: Callable[[Dimension], int]) -> Grid:
    (root,) = stage.sketch.roots
    product, parts = Product.of(root), Axis.whole("part", partial.shape[0])
    group, row = index.variable("group", product.groups), index.variable("row", product.rows)
    block, span = blocks("block", product.columns, width(product.columns))
    columns = Axis(Variable("column", product.columns), span)
    at = (parts.position, group, row, columns.position)
    result = in_registers(root.output.name, product.dtype, (columns,))
    after = epilogue(stage.sketch, root.output, result, (columns,), stage.place(product.result(*at[1:])))
    formula = Formula.reading({partial: at})
    lanes = Lanes(columns.variable, span.most)
    adding = Reduce(ops.Reduce("sum", (0,)), (columns,), (parts,), formula, partial, result, after, lanes=lanes)
    return Grid((group, row, block), (adding,))


def _cut(cut: Cut, name: str, extent: Dimension) -> tuple[Index, Axis]:
    counter, block = cut(f"{name}_block", extent)
    return counter, Axis(Variable(name, extent), block)
