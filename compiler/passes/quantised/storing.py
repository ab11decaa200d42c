"""Settles how the quantised constants that are left will be stored."""

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.interpreter import evaluate
from sketchfuse.ir.types import Array, DType

from ..rewriting import Rewriter, rewrite
from .codes import dequantiser

LONGEST_FOLDED_VECTOR = 1 << 14


def store_small(graph: Graph) -> Graph:
    """A bias or a norm's gain becomes floats, since it costs little. Other 4-bit codes go two to a byte."""
    return rewrite(graph, _store)


def _store(rewriter: Rewriter, node: Node) -> Value | None:
    arrays = [value.data for value in node.inputs if value.data is not None]
    if not dequantiser(node) or len(arrays) < len(node.inputs):
        return None
    codes = arrays[0]
    if codes.size == max(codes.shape, default=1) <= LONGEST_FOLDED_VECTOR:
        return rewriter.constant(evaluate(node.operator, arrays)[0], name=node.output.name)
    return _in_nibbles(rewriter, node, *arrays) if node.inputs[0].dtype.is_nibble else None


def _in_nibbles(rewriter: Rewriter, node: Node, codes: Array, scale: Array, zero: Array) -> Value | None:
    """An axis with one scale is cut in two. Its halves share bytes, so a vector of neighbours needs one shift."""
    assert isinstance(node.operator, ops.Dequantize)
    scale, zero = (part.reshape((1,) * (codes.ndim - part.ndim) + part.shape) for part in (scale, zero))
    axes = [axis for axis, extent in enumerate(codes.shape) if extent % 2 == 0]
    axis = next((axis for axis in axes if scale.shape[axis] == zero.shape[axis] == 1), None)
    if axis is None:
        return None
    lowest = DType.of(codes.dtype).limits[0]
    codes, zero = ((part.astype(np.int8) - lowest).astype(np.uint8) for part in (codes, zero))
    low, high = np.split(codes, 2, axis)
    parts = (np.expand_dims(part, axis) for part in (low | high << 4, scale, zero))
    operands = [rewriter.constant(part, name=old.name) for part, old in zip(parts, node.inputs, strict=True)]
    shifts = rewriter.constant(np.reshape([0, 4], (2, *(1,) * (codes.ndim - axis))), DType.U8, "shifts")
    return rewriter.add(
        ops.Reshape(codes.shape), rewriter.add(ops.DequantizeNibbles(node.operator.to), *operands, shifts)
    )
