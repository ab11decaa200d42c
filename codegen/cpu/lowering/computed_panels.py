"""Brings a right operand that is not packed to where a register tile can read it as a panel."""

from dataclasses import replace
from functools import partial

from sketchfuse.ir import index
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts

from ...tile.operations import Read
from ...tir.code import Expr
from ...tir.cpu import words
from ...tir.memory import StridedArray
from ...tir.vectors import lanes
from ..loops import by_width, vectors
from .staging import LeftOperand, is_stale


def computed_panel(left: LeftOperand, right: Read, panel: Index) -> StridedArray:
    """As `[steps, columns]`, from the first step of the operation's depth."""
    return _in_place(left, right, panel) if left.config.right_in_place else _copied(left, right, panel)


def _subscripts(left: LeftOperand, right: Read, step: Index, column: Index) -> Subscripts:
    here = left.point.at(left.dot.depth.variable, left.first_channel + step)
    return here.at(left.dot.columns.variable, column).subscripts(right.at)


def _in_place(left: LeftOperand, right: Read, panel: Index) -> StridedArray:
    probe = index.variable("probe", left.dot.depth.range.most)
    located = left.elements.locate(right.value, _subscripts(left, right, probe, panel * left.config.columns))
    assert located is not None
    array, address = located
    stride = index.stride(address, probe)
    assert stride is not None
    return replace(array, strides=(stride, 1), offset=address - stride * probe)


def _copied(left: LeftOperand, right: Read, panel: Index) -> StridedArray:
    dot, code, kernel, size = left.dot, left.code, left.kernel, left.config.columns
    length, depth = index.product(left.window) * left.channels, kernel.depth
    width, at = min(left.task.function.target.lanes(dot.result.dtype), size), partial(_subscripts, left, right)
    most = index.ceiling_divide(dot.depth.range.most, depth)
    staged = left.task.function.scratch("panel", kernel.right, (most, size * depth))
    zero = left.elements.constant(0, kernel.right)

    def copy_step(step: Index, first: Index, count: Index, parts: Index) -> None:
        """`count` columns from `first`, at one step of the micro-kernel. Only `parts` of its depth exist."""

        def read(part: int, column: Index) -> Expr:
            element = left.elements.read(right.value, at(step * depth + index.minimum(part, parts - 1), column))
            return code.select(code.at_most((part + 1, parts)), element, zero)

        def copy(column: Index) -> None:
            count = code.width(column)
            if parts == depth and left.config.right_along_depth:
                # Each column's word is in one piece.
                for own in (column - lanes(count) + lane for lane in range(count)):
                    word = left.elements.read(right.value, at(step * depth + lanes(depth), first + own))
                    staged.store((step, own * depth + lanes(depth)), word)
                return
            vector = words.interleaved(code, [read(part, first + column) for part in range(depth)], count, kernel.right)
            staged.store((step, (column - lanes(count)) * depth + lanes(count * depth)), vector)

        if count != size:
            vectors(code, size * depth, width, lambda column: staged.store((step, column), zero))
        vectors(code, count, width, copy)

    def stage(first: Index, count: Index) -> None:
        whole, rest = length // depth, length % depth
        if index.largest(whole) > 0:
            with code.loop("depth", whole) as step:
                copy_step(step, first, count, depth)
        if rest != 0:
            with code.when(code.differ(rest, 0)):
                copy_step(whole, first, count, rest)

    with code.when(dot.columns.range.most > size or is_stale(left.task, dot, right, left.point)):
        by_width(code, dot.columns.variable.extent, size, panel, stage)
    return staged
