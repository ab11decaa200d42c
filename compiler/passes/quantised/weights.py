"""Quantises a float model's matmul weights and embedding tables, for `--quantize-weights`."""

import warnings

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.types import Array, DType

from ..constants import fold_constants, resolve_empty_tensors
from ..decompose import decompose
from ..rewriting import Rewriter, remove_dead_code, rewrite
from ..scales import fold_scales

SCHEMES = {"int8": DType.I8, "int4": DType.I4}
BLOCK = 32
FEWEST_WEIGHTS = 4096
"""A smaller matrix would save little, and is often one whose digits matter, such as a rotary table."""


def quantize_weights(graph: Graph, scheme: str) -> Graph:
    """The graph as components, in which those weights are dequantised from blocks."""
    made: dict[tuple[Value, int], Value] = {}

    def quantise(rewriter: Rewriter, node: Node) -> Value | None:
        position = 1 if isinstance(node.operator, ops.MatMul) else 0
        axis = _block_axis(node)
        if axis is None or not _is_worthwhile(weights := node.inputs[position], axis):
            return None
        if (weights, axis) not in made:
            parts = in_blocks(np.asarray(weights.data), axis, SCHEMES[scheme])
            operands = (
                rewriter.constant(part, name=weights.name + end)
                for part, end in zip(parts, ("", ".scale"), strict=True)
            )
            made[weights, axis] = rewriter.add(ops.DequantizeLinear(axis, BLOCK, weights.dtype), *operands)
        return rewriter.add(node.operator, *node.inputs[:position], made[weights, axis], *node.inputs[position + 1 :])

    # Only after these is a layer's weight the constant operand of its matmul, with any scale folded in.
    for step in (remove_dead_code, decompose, resolve_empty_tensors, fold_constants, fold_scales):
        graph = step(graph)
    graph = rewrite(graph, quantise)
    if not made:
        warnings.warn(
            "--quantize-weights has no effect: no float matmul weights or tables are large enough", stacklevel=2
        )
    return decompose(graph)


def in_blocks(weights: Array, axis: int, dtype: DType) -> tuple[Array, Array]:
    """Codes, and a bfloat16 scale for each block. A block's largest weight gets the code of the greatest size.

    For 4 bits that is -8, so the scale takes whichever sign is needed. For 8 bits, -128 would gain next to nothing.
    """
    rows = np.moveaxis(weights.astype(np.float32), axis, -1)
    length = rows.shape[-1]
    blocks = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -length % BLOCK)]).reshape(*rows.shape[:-1], -1, BLOCK)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = (largest / -8 if dtype == DType.I4 else np.abs(largest) / 127).astype(DType.BF16.numpy)
    divisors = np.where(scales.astype(np.float32) == 0, np.float32(1), scales.astype(np.float32))
    codes = np.clip(np.rint(blocks / divisors), *dtype.limits).astype(np.int8).astype(dtype.numpy)
    parts = codes.reshape(*rows.shape[:-1], -1)[..., :length], scales[..., 0]
    first, second = (np.ascontiguousarray(np.moveaxis(part, -1, axis)) for part in parts)
    return first, second


def _block_axis(node: Node) -> int | None:
    """Blocks lie along a matmul's depth, and along a table's rows."""
    if isinstance(node.operator, ops.MatMul):
        return node.inputs[1].rank - 2
    is_table = isinstance(node.operator, ops.Gather) and node.inputs[0].rank == 2 and node.operator.axis % 2 == 0
    return 1 if is_table else None


def _is_worthwhile(weights: Value, axis: int) -> bool:
    if weights.data is None or weights.dtype.arithmetic != DType.F32:
        return False
    is_large = weights.data.size >= FEWEST_WEIGHTS and weights.data.shape[axis] >= BLOCK
    return is_large and 0 not in weights.data.strides and bool(np.isfinite(weights.data).all())
