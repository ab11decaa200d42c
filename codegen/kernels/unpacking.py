"""Reads a matmul's weights back from their packed form, through nodes that need no kernel."""

from sketchfuse.ir import ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.interpreter import interpret

from .block_panels import BlockPanels


def unpacked(builder: Builder, sketch: Sketch, weights: Value, packing: Sketch | None) -> Value | None:
    """`weights` is the right operand in `sketch`. None if the packing does more than move its elements.

    A packing ends in a copy, which needs no undoing.
    """
    if packing is None:
        copies: dict[Value, Value] = {}
        for node in sketch.part([weights]).nodes:
            copies[node.output] = builder.add(node.operator, *(copies.get(value, value) for value in node.inputs))
        return copies.get(weights, weights)
    first, steps = packing.nodes[0], packing.nodes[:-1]
    is_blocks = isinstance(first.operator, BlockPanels) and len(steps) == 1
    if not is_blocks and not (first.inputs == (weights,) and all(map(_only_moves, steps))):
        return None
    (data,) = interpret(Graph("packing", (), packing.nodes, {"packed": packing.outputs[0]}), {}).values()
    # Equal bytes are stored once, so this constant will lie where the matmul's panels do.
    result = builder.constant(data, name=f"{weights.name}.packed")
    if isinstance(first.operator, BlockPanels):
        return first.operator.weights_in(builder, result, weights.dtype)
    for node in reversed(steps):
        result = _undone(builder, node, result)
    return result


def _only_moves(node: Node) -> bool:
    return isinstance(node.operator, ops.Reshape | ops.Transpose | ops.Pad)


def _undone(builder: Builder, node: Node, result: Value) -> Value:
    shape = node.inputs[0].shape
    match node.operator:
        case ops.Transpose(order):
            return builder.add(ops.Transpose(tuple(map(order.index, range(len(order))))), result)
        case ops.Pad(before):
            for axis, (start, count) in enumerate(zip(before, shape, strict=True)):
                result = result if result.shape[axis] == count else builder.add(ops.Slice(axis, start, count), result)
            return result
    return builder.add(ops.Reshape(shape), result)
