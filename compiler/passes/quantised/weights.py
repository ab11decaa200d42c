"""Quantises a float model's matmul weights and embedding tables, for `--quantize-weights`."""

import warnings
from dataclasses import replace

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.ops.control import with_constants_in_bodies
from sketchfuse.ir.types import Array, DType

from ..constants import fold_constants, resolve_empty_tensors
from ..decompose import decompose
from ..rewriting import Rewriter, remove_dead_code, rewrite
from ..scales import fold_scales

SCHEMES = {"int8": DType.I8, "int4": DType.I4}
BLOCK = 32
FEWEST_WEIGHTS = 4096
"""A smaller matrix would save little, and is often one whose digits matter, such as a rotary table."""
_CODES_OF_THE_LARGEST = (-8, -7, -7.5, -8.5, -9)
"""The values that a block's largest weight is scaled to, in turn, before the block is rounded."""
_LARGEST_ERROR = 1 / 8
"""Of a 4-bit weight, over its block's largest. Taking that to exactly -8 always keeps within it."""
_BLOCKS_AT_A_TIME = 1024
"""So many fit the cache."""


def quantize_weights(graph: Graph, scheme: str) -> Graph:
    """The graph as components, in which those weights are dequantised from blocks. So are those of its bodies."""
    graph, count = _quantised(graph, SCHEMES[scheme])
    if not count:
        warnings.warn(
            "--quantize-weights has no effect: no float matmul weights or tables are large enough", stacklevel=2
        )
    return graph


def _quantised(graph: Graph, dtype: DType) -> tuple[Graph, int]:
    """With the number of weights that were quantised."""
    made: dict[tuple[Value, int], Value] = {}
    counts_in_bodies = []

    def quantise_body(body: Graph) -> Graph:
        body, count = _quantised(body, dtype)
        counts_in_bodies.append(count)
        return body

    def quantise(rewriter: Rewriter, node: Node) -> Value | None:
        axis = _block_axis(node)
        if axis is None or not _is_worthwhile(weights := _quantised_operand(node), axis):
            return None
        if (weights, axis) not in made:
            # A tied table gives a language model its logits, whose errors no later layer averages out.
            codes, scales = in_blocks(np.asarray(weights.data), axis, DType.I8 if weights in tied else dtype)
            operands = (
                rewriter.constant(codes, name=weights.name),
                rewriter.constant(scales, name=f"{weights.name}.scale"),
            )
            made[weights, axis] = rewriter.add(ops.DequantizeLinear(axis, BLOCK, weights.dtype), *operands)
        position = node.inputs.index(weights)
        return rewriter.add(node.operator, *node.inputs[:position], made[weights, axis], *node.inputs[position + 1 :])

    # Only after these is a layer's weight the constant operand of its matmul, with any scale folded in.
    for step in (remove_dead_code, decompose, resolve_empty_tensors, fold_constants, fold_scales):
        graph = step(graph)
    tied = _tied_weights(graph)
    nodes = tuple(with_constants_in_bodies(node).with_changed_bodies(quantise_body) for node in graph.nodes)
    graph = decompose(rewrite(replace(graph, nodes=nodes), quantise))
    return graph, len(made) + sum(counts_in_bodies)


def in_blocks(weights: Array, axis: int, dtype: DType) -> tuple[Array, Array]:
    """Codes, and a bfloat16 scale for each block."""
    rows = np.moveaxis(weights.astype(np.float32, copy=False), axis, -1)
    length = rows.shape[-1]
    blocks = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -length % BLOCK)]).reshape(-1, BLOCK)
    codes, scales = np.empty(blocks.shape, np.int8), np.empty(len(blocks), DType.BF16.numpy)
    for start in range(0, len(blocks), _BLOCKS_AT_A_TIME):
        part = slice(start, start + _BLOCKS_AT_A_TIME)
        # With each block in a column, NumPy's sums run along whole rows.
        columns = np.ascontiguousarray(blocks[part].T)
        scales[part] = _best_scales(columns) if dtype == DType.I4 else np.abs(columns).max(0) / 127
        codes[part] = _codes(columns, scales[part].astype(np.float32), dtype).T
    codes = codes.reshape(*rows.shape[:-1], -1)[..., :length].astype(dtype.numpy)
    scales = scales.reshape(*rows.shape[:-1], -1)
    return np.ascontiguousarray(np.moveaxis(codes, -1, axis)), np.ascontiguousarray(np.moveaxis(scales, -1, axis))


def _codes(blocks: Array, scales: Array, dtype: DType) -> Array:
    return np.asarray(np.clip(np.rint(blocks / np.where(scales == 0, np.float32(1), scales)), *dtype.limits))


def _best_scales(blocks: Array) -> Array:
    """For 4 bits. A block's largest weight goes to about -8, the code of the greatest size, so a scale has a sign.

    Each try rounds the weights, and then fits a scale to those codes by least squares.
    """
    low, high = blocks.min(0), blocks.max(0)
    largest = np.where(-low > high, low, high)
    # As fractions of the largest, the sums below can neither overflow nor vanish.
    fractions = blocks / np.where(largest == 0, np.float32(1), largest)
    best, least_error = np.full_like(largest, -_LARGEST_ERROR), np.full_like(largest, np.inf)
    for code in _CODES_OF_THE_LARGEST:
        codes = np.clip(np.rint(fractions * np.float32(code)), *DType.I4.limits)
        scale = np.einsum("wb,wb->b", fractions, codes) / np.maximum(np.einsum("wb,wb->b", codes, codes), 1)
        squares = np.square(fractions - codes * scale)
        error = np.where(squares.max(0) <= _LARGEST_ERROR**2, squares.sum(0), np.inf)
        best, least_error = np.where(error < least_error, scale, best), np.minimum(error, least_error)
    return np.asarray(best * largest)


def _tied_weights(graph: Graph) -> set[Value]:
    """The tables that are also a matmul's weights, transposed, and those weights. A few rows are enough to tell."""
    operands = [(node, _quantised_operand(node)) for node in graph.nodes if _block_axis(node) is not None]
    fixed = [(node, value, value.data) for node, value in operands if value.data is not None and value.rank == 2]
    tables = [(value, data) for node, value, data in fixed if isinstance(node.operator, ops.Gather)]
    return {
        tied
        for table, rows in tables
        for node, weights, columns in fixed
        if isinstance(node.operator, ops.MatMul) and columns.shape == rows.shape[::-1]
        if np.array_equal(rows[:: len(rows) // 16 + 1], columns.T[:: len(rows) // 16 + 1])
        for tied in (table, weights)
    }


def _quantised_operand(node: Node) -> Value:
    return node.inputs[1 if isinstance(node.operator, ops.MatMul) else 0]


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
