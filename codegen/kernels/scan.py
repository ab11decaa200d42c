"""The loop of a cumulative sum, which both targets run for one row or one vector of rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from sketchfuse.ir import index, ops
from sketchfuse.ir.index import Index

from . import axes

if TYPE_CHECKING:
    from ..tir.function import Function


def scan_row(function: Function, nest: axes.Nest, row: Mapping[axes.Loop, Index]) -> None:
    code, elements = function.code, function.elements
    (operand,) = elements.sketch.roots[0].inputs
    along = [loop for loop in nest.loops if loop.is_reduced]
    length, zero = index.product(loop.extent for loop in along), elements.constant(0, operand.dtype)
    width = max(map(code.width, row.values()), default=1)
    block, earlier = (function.registers(name, operand.dtype, lanes=width) for name in ("total", "earlier"))
    block[0] = earlier[0] = zero
    pairwise = function.pairwise_sum(block, length)

    def add_up_blocks() -> None:
        earlier[0] = zero
        pairwise.add_blocks_to(earlier)

    with code.loop("step", length) as step:
        at = nest.subscripts({**row, **axes.spread(step, along)})
        block[0] = elements.apply(ops.Add(), operand.dtype, block[0], elements.read(operand, at))
        elements.finish(at, earlier[0] + block[0] if pairwise.is_long else block[0])
        pairwise.advance(after_block=add_up_blocks)
