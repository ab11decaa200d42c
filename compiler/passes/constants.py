"""Computes at compile time what depends on no input, and resolves empty tensors, which no kernel may see."""

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.interpreter import evaluate
from sketchfuse.ir.ops.components.conditional_reads import Lookup
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.reductions import Combining
from sketchfuse.ir.types import Array, DType

from .blocks import runs_between_blocks
from .rewriting import Rewriter, rewrite

MOST_GROWTH_BYTES = 64 << 20
"""A result that outgrows its operands by more than this is left for run time."""

MOST_FOLDED_BYTES = 1 << 30
"""All results together, beyond a multiple of the model's own constants. They are held until the pass ends."""

MOST_MULTIPLICATIONS = 1 << 34
"""A larger product is left for run time."""

_FREE_GROWTH = 8
"""The multiple of the constants' own bytes that counts against neither limit: a cast from 1 byte to 8."""


def fold_constants(graph: Graph) -> Graph:
    left = MOST_FOLDED_BYTES + _FREE_GROWTH * sum(_distinct(np.asarray(value.data)).nbytes for value in graph.constants)

    def fold(rewriter: Rewriter, node: Node) -> Value | None:
        nonlocal left
        folded = None if runs_between_blocks(node) else _fold(node, left)
        if folded is None:
            return None
        if not any(np.may_share_memory(folded, np.asarray(value.data)) for value in node.inputs):
            left -= folded.nbytes
        return rewriter.constant(folded, name=node.output.name)

    return rewrite(rewrite(graph, fold), _keep_broadcasts_small)


def resolve_empty_tensors(graph: Graph) -> Graph:
    return rewrite(graph, _resolve_empty)


def _fold(node: Node, most_bytes: int) -> Array | None:
    operator = node.operator
    operands = [value.data for value in node.inputs if value.data is not None]
    try:
        if isinstance(operator, Lookup) and (positions := node.inputs[1].data) is not None:
            operator.check_range(index.largest(node.inputs[0].shape[operator.axis]), positions)
        if len(operands) < len(node.inputs) or node.is_symbolic or _is_too_costly(node, operands, most_bytes):
            return None
        return evaluate(operator, operands)[0]
    except UserError as error:
        raise UserError(f"node {', '.join(map(repr, node.origins))}: {error}") from error


def _is_too_costly(node: Node, operands: list[Array], most_bytes: int) -> bool:
    if isinstance(node.operator, ops.Broadcast | ops.Transpose):
        return False  # NumPy gives a view.
    if isinstance(node.operator, ops.Dequantize) and node.inputs[0].dtype != DType.I32:
        return True  # The weights would grow.
    if node.output.type.largest_bytes > most_bytes:
        return True
    if isinstance(node.operator, Contraction):
        depth = node.operator.depth(*(value.type for value in node.inputs))
        if index.largest(depth * node.output.type.elements) > MOST_MULTIPLICATIONS:
            return True
    largest = max((node.output.type.largest_bytes, *(operand.nbytes for operand in operands)))
    return largest > MOST_GROWTH_BYTES + _FREE_GROWTH * sum(_distinct(operand).nbytes for operand in operands)


def _distinct(data: Array) -> Array:
    """Without the repeats of a broadcast view."""
    return data[tuple(slice(None) if stride else slice(1) for stride in data.strides)] if data.ndim else data


def _keep_broadcasts_small(rewriter: Rewriter, node: Node) -> Value | None:
    """A broadcast that folding passed through becomes a node again, so that its repeats are never stored."""

    def shrink(value: Value) -> Value:
        if value.data is None or _distinct(value.data).size == value.data.size:
            return value
        return rewriter.add(ops.Broadcast(value.shape), rewriter.constant(_distinct(value.data), name=value.name))

    if isinstance(node.operator, Contraction) or runs_between_blocks(node):
        return None
    inputs = tuple(map(shrink, node.inputs))
    if inputs == node.inputs:
        return None
    return rewriter.add(node.operator, *inputs)


def _resolve_empty(rewriter: Rewriter, node: Node) -> Value | None:
    if runs_between_blocks(node):
        return None
    operator, result = node.operator, node.output
    filled = [value for value in node.inputs if value.type.elements != 0]
    if len(filled) == len(node.inputs) and result.type.elements != 0:
        return None
    if isinstance(operator, ops.Concat) and filled:
        return rewriter.add(operator, *filled)
    if isinstance(operator, ops.Pad) and filled:
        return rewriter.add(ops.Broadcast(result.shape), filled[0])
    fill = operator.identity(result.dtype) if isinstance(operator, Combining) else 0
    return rewriter.add(ops.Broadcast(result.shape), rewriter.constant(np.array(fill), result.dtype))
