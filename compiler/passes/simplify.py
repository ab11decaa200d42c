"""Exact rewrites: each gives the same bits as what it replaces."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.components.index_maps import replace_at

from .rewriting import Rewriter, rewrite

LARGEST_COMPARED_CONSTANT = 256


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _simplify)


def share_repeats(graph: Graph) -> Graph:
    """Compute equal nodes once. This is also what shows that Q, K and V read the same tensor."""
    seen: dict[Hashable, Value] = {}

    def identify(value: Value) -> Hashable:
        if value.data is not None and value.data.size <= LARGEST_COMPARED_CONSTANT:
            return value.type, value.data.tobytes()
        return value

    def share(_: Rewriter, node: Node) -> Value | None:
        first = seen.setdefault((node.operator, *map(identify, node.inputs)), node.output)
        return None if first is node.output else first

    return rewrite(graph, share)


def nest_concatenations(graph: Graph) -> Graph:
    """`concat(a, b, c)` after `concat(a, b)` extends the earlier result, so that both can lie in one storage."""
    earlier: dict[tuple[int, tuple[Value, ...]], Value] = {}

    def nest(rewriter: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.operator, ops.Concat):
            return None
        axis = node.operator.axis % node.output.rank
        prefix = earlier.get((axis, node.inputs[:-1]))
        earlier[axis, node.inputs] = node.output
        return None if prefix is None else rewriter.add(node.operator, prefix, node.inputs[-1])

    return rewrite(graph, nest)


def _simplify(rewriter: Rewriter, node: Node) -> Value | None:
    if not node.inputs:
        return None
    operator, operand = node.operator, node.inputs[0]
    if operand.type == node.output.type and _changes_nothing(operator, operand):
        return operand
    producer = rewriter.producer(operand)
    match operator, producer and producer.operator:
        case ops.Reshape(), ops.Reshape() if producer:
            first = producer.inputs[0]
            return first if first.shape == node.output.shape else rewriter.add(ops.Reshape(node.output.shape), first)
        case ops.Transpose(outer), ops.Transpose(inner) if producer:
            both, first = ops.Transpose(tuple(inner[axis] for axis in outer)), producer.inputs[0]
            return first if _changes_nothing(both, first) else rewriter.add(both, first)
        case ops.Convolve() as convolve, _:
            return _absorb_padding(rewriter, convolve, *node.inputs)
        case ops.Gather(axis), _:
            return _gather_as_slice(rewriter, node, axis)
        case ops.Add() | ops.Mul(), _:
            return _without_broadcast(rewriter, node)
    return None


def _without_broadcast(rewriter: Rewriter, node: Node) -> Value | None:
    """Operands broadcast anyway. PyTorch gives a convolution with no bias a broadcast zero, which would hide it."""
    for position, operand in enumerate(node.inputs):
        spread = rewriter.producer(operand)
        if spread is None or not isinstance(spread.operator, ops.Broadcast) or not spread.inputs[0].is_constant:
            continue
        if node.inputs[1 - position].shape == node.output.shape:
            return rewriter.add(node.operator, *node.inputs[:position], *spread.inputs, *node.inputs[position + 1 :])
    return None


def _changes_nothing(operator: Operator, operand: Value) -> bool:
    """Given that the result has the operand's type."""
    match operator:
        case ops.Reshape() | ops.Broadcast() | ops.Pad() | ops.Cast() | ops.Reduce() | ops.Concat() | ops.Copy():
            return True
        case ops.Transpose(order):
            return list(order) == sorted(order)
        case ops.Slice(start=start, step=step):
            return start == 0 and step == 1
        case ops.Window():
            return not any(map(operator.sliding.moves, range(operand.rank)))
    return False


def _absorb_padding(rewriter: Rewriter, convolve: ops.Convolve, source: Value, weights: Value) -> Value | None:
    """Zeros around the spatial axes. In a channels-last graph a transpose stands between them and the convolution."""
    node = rewriter.producer(source)
    turn = node.operator if node and isinstance(node.operator, ops.Transpose) else None
    node = rewriter.producer(node.inputs[0]) if node and turn else node
    if node is None or not isinstance(pad := node.operator, ops.Pad) or pad.mode != "constant":
        return None
    bare, *fills = node.inputs
    before, after, shape = (
        turn.destination(by_axis, ()) if turn else by_axis for by_axis in (pad.before, pad.after, bare.shape)
    )
    is_zero = (fills[0].data if fills else 0) == convolve.fill
    is_fixed = all(isinstance(count, int) for count in (*before, *after, *shape[2:]))
    if not is_zero or not is_fixed or (*before[:2], *after[:2]) != (0, 0, 0, 0):
        return None
    padded = replace(
        convolve,
        before=tuple(index.largest(a + b) for a, b in zip(convolve.before, before[2:], strict=True)),
        after=tuple(index.largest(a + b) for a, b in zip(convolve.after, after[2:], strict=True)),
    )
    return rewriter.add(padded, rewriter.add(turn, bare) if turn else bare, weights)


def _gather_as_slice(rewriter: Rewriter, node: Node, axis: int) -> Value | None:
    """Evenly spaced constant positions need no lookup."""
    table, positions = node.inputs
    extent = table.shape[axis]
    if positions.data is None or positions.data.size == 0:
        return None
    flat = positions.data.ravel().astype(np.int64)
    start, step = int(flat[0]), int(flat[1] - flat[0]) if flat.size > 1 else 1
    if not np.array_equal(flat, start + step * np.arange(flat.size)) or (flat.min() < 0 <= flat.max()):
        return None
    if not index.at_most(max(int(flat.max()) + 1, -int(flat.min())), extent):
        return None
    part = rewriter.add(ops.Slice(axis, start + (extent if start < 0 else 0), flat.size, step), table)
    is_shaped = node.output.shape == replace_at(table.shape, axis, flat.size)
    return part if is_shaped else rewriter.add(ops.Reshape(node.output.shape), part)
