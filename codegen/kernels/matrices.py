"""A box of a product's result, seen as the rows and columns of one matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sketchfuse.ir import index
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.regions import Region
from sketchfuse.ir.fusion.stencil import is_stencil
from sketchfuse.ir.fusion.tiling import Range
from sketchfuse.ir.fusion.verdict import Refusal
from sketchfuse.ir.graph import Node
from sketchfuse.ir.index import Index, Variable
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.index_maps import Subscripts

from ..tile.operations import Axis


def is_product(region: Region) -> bool:
    """A depthwise convolution counts as a stencil."""
    root = region.stage.root
    return root is not None and isinstance(root.operator, Contraction) and not is_stencil(root)


def fixed_axes(root: Node) -> tuple[int, ...]:
    """The axes of a product's result along which a matrix has one position."""
    product = Product.of(root)
    return (0,) if product.sliding else product.group_axes


def row_axes(root: Node, box: Sequence[Range]) -> list[int]:
    """Leading axes with one position are left out. An image's stay, for the sake of its borders."""
    product, shape = Product.of(root), root.output.shape
    axes = [axis for axis in range(len(shape)) if axis not in (*fixed_axes(root), product.column_axis)]
    while not product.sliding and len(axes) > 1:
        if box[axes[0]].most > 1 or _may_overhang(box[axes[0]], shape[axes[0]]):
            break
        del axes[0]
    return axes


@dataclass(frozen=True)
class Matrix:
    group: Index
    rows: tuple[Axis, ...]
    """One axis if the rows are consecutive, and otherwise one for each side of their box."""
    columns: Axis
    at: Subscripts

    @staticmethod
    def of(root: Node, box: Sequence[Range]) -> Matrix:
        """Raises `Refusal` if the box spans several matrices."""
        product, shape = Product.of(root), root.output.shape
        column_axis, fixed = product.column_axis, fixed_axes(root)
        is_grouped = product.sliding is not None and product.groups != 1
        if any(box[axis].most > 1 for axis in fixed) or (is_grouped and not box[column_axis].is_fixed):
            raise Refusal("regions", f"a tile would need several of the matrices of {root.output.name!r}")
        at: list[Index] = [own.start for own in box]
        columns = (
            Axis.whole("column", product.columns)
            if is_grouped
            else Axis(Variable("column", product.columns), box[column_axis])
        )
        if product.sliding:
            group = index.variable("group", product.groups)
            at[column_axis] = group * product.columns + columns.position
        else:
            group = index.ravel([at[axis] for axis in fixed], [shape[axis] for axis in fixed])
            at[column_axis] = columns.position
        moving = row_axes(root, box)
        first, inner = box[moving[0]], [shape[axis] for axis in moving[1:]]
        if all(box[axis] == Range.whole(shape[axis]) for axis in moving[1:]):
            line, extents = index.product(inner), [shape[axis] for axis in moving]
            span = Range(first.start * line, first.stop * line, first.most * math.prod(map(index.largest, inner)))
            rows: tuple[Axis, ...] = (Axis(Variable("row", index.product(extents)), span),)
            places = index.unravel(rows[0].position, extents)
        else:
            rows = tuple(Axis(Variable(f"row{axis}", shape[axis]), box[axis]) for axis in moving)
            places = tuple(axis.position for axis in rows)
        for axis, place in zip(moving, places, strict=True):
            at[axis] = place
        if any(_may_overhang(box[axis], shape[axis]) for axis in fixed):
            raise Refusal("regions", f"a tile would lie outside the matrices of {root.output.name!r}")
        return Matrix(group, rows, columns, tuple(at))


def _may_overhang(position: Range, extent: Index) -> bool:
    return not (index.at_most(0, position.start) and index.at_most(position.start + 1, extent))
