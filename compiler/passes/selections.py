"""Moves slices and gathers towards the inputs, so that only what they pick is computed.

A slice of a product then picks its rows or columns, and a gather from a log-softmax reads the logits themselves.
"""

from collections.abc import Sequence
from dataclasses import replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.interpreter import evaluate
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.index_maps import replace_at

from .rewriting import Rewriter, rewrite

DEEPEST = 16
"""How many nodes a selection may pass."""
MOST_NARROWED = 64
"""How many nodes one slice may narrow. A transformer's last block, with the norms around it, has about 40."""


def hoist_selections(graph: Graph) -> Graph:
    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        original = graph.producers[node.output]
        if isinstance(node.operator, ops.Slice) and _narrows_a_product(graph, original):
            return _slice(rewriter, node.inputs[0], node.operator, _private_values(graph, original))
        if isinstance(node.operator, ops.GatherElements) and _picks_few(graph, original):
            return _gather(rewriter, node, node.inputs[0], DEEPEST)
        return None

    return rewrite(graph, rule)


def _narrows_a_product(graph: Graph, node: Node) -> bool:
    """Either the slices leave some of the product out, or they are parts of it that meet again, as a gate's do."""
    (whole,) = node.inputs
    slices = graph.readers[whole]
    if whole in graph.returned or not all(isinstance(other.operator, ops.Slice) for other in slices):
        return False
    makers = (graph.producers[value] for value in _private_values(graph, node))
    products = [maker for maker in makers if isinstance(maker.operator, ops.MatMul)]
    picked, total = sum(index.likely(other.output.type.elements) for other in slices), index.likely(whole.type.elements)
    if picked != total:
        return bool(products) and len(slices) * picked < total
    takes_columns = all(_axis(other) == whole.rank - 1 for other in slices)
    is_packed = len(products) == 1 and products[0].inputs[1].is_constant
    return takes_columns and is_packed and len(slices) > 1 and _meet(graph, slices)


def _axis(node: Node) -> int:
    assert isinstance(node.operator, ops.Slice | ops.GatherElements)
    return node.operator.axis % node.output.rank


def _private_values(graph: Graph, selection: Node) -> set[Value]:
    """What a slice can narrow: its operand, and the results behind it that are needed for nothing else."""
    found: set[Value] = set()
    pending, axis = [selection.inputs[0]], _axis(selection) - selection.output.rank
    while pending and len(found) < MOST_NARROWED:
        node = graph.producers.get(pending.pop(0))
        if node is not None and node.output not in found and (operands := _narrowed_operands(node, axis)) is not None:
            found.add(node.output)
            pending += (value for value in dict.fromkeys(operands) if _is_only_for(graph, value, found))
    return found


def _narrowed_operands(node: Node, axis: int) -> Sequence[Value] | None:
    """Those that a slice of the result goes on to; None if it stops here. `axis` counts from the end."""
    match node.operator:
        case Elementwise():
            return node.inputs
        case ops.MatMul():
            return node.inputs[:1] if axis == -2 else ()
        case ops.Reduce() if -axis <= node.output.rank and node.output.shape[axis] == node.inputs[0].shape[axis]:
            return node.inputs
    return None


def _is_only_for(graph: Graph, value: Value, results: set[Value]) -> bool:
    return value not in graph.returned and all(reader.output in results for reader in graph.readers[value])


def _meet(graph: Graph, slices: Sequence[Node]) -> bool:
    """Whether elementwise work leads from all of them to one tensor."""

    def reached(start: Value) -> set[Value]:
        found, newest = {start}, {start}
        for _ in range(DEEPEST):
            readers = (reader for value in newest for reader in graph.readers.get(value, ()))
            newest = {reader.output for reader in readers if isinstance(reader.operator, Elementwise)} - found
            found |= newest
        return found

    return bool(set.intersection(*(reached(node.output) for node in slices)))


def _slice(rewriter: Rewriter, whole: Value, operator: ops.Slice, private: set[Value]) -> Value:
    done: dict[tuple[Value, int], Value] = {}

    def part(value: Value, axis: int) -> Value:
        """`axis` counts from the end, as broadcasting does."""
        if (value, axis) not in done:
            done[value, axis] = compute(value, axis)
        return done[value, axis]

    def operand(value: Value, axis: int, result: Value) -> Value:
        is_broadcast = -axis > value.rank or value.shape[axis] != result.shape[axis]
        return value if is_broadcast else part(value, axis)

    def compute(value: Value, axis: int) -> Value:
        node, own = rewriter.producer(value), replace(operator, axis=value.rank + axis)
        if node is None or value not in private:
            if value.data is not None and all(isinstance(count, int) for count in (own.start, own.count)):
                return rewriter.constant(evaluate(own, [value.data])[0], name=value.name)
            return rewriter.add(own, value)
        # Some columns of a product need all of its left operand, and some rows all of its right one.
        kept = {-1: 0, -2: 1}.get(axis) if isinstance(node.operator, ops.MatMul) else None
        inputs = [old if number == kept else operand(old, axis, value) for number, old in enumerate(node.inputs)]
        with rewriter.origin(*node.origins, source=node.source):
            return rewriter.add(node.operator, *inputs, name=value.name)

    return part(whole, operator.axis % whole.rank - whole.rank)


def _picks_few(graph: Graph, node: Node) -> bool:
    table, positions = node.inputs
    maker, axis = graph.producers.get(table), _axis(node)
    if maker is None or not isinstance(maker.operator, Elementwise) or not _is_only_for(graph, table, {node.output}):
        return False
    is_few = 2 * index.likely(positions.shape[axis]) <= index.likely(table.shape[axis])
    return is_few and replace_at(table.shape, axis, 1) == replace_at(positions.shape, axis, 1)


def _gather(rewriter: Rewriter, gather: Node, value: Value, depth: int) -> Value:
    """Goes on while one operand is as large as the result, and the others do not vary along the axis."""
    node, axis = rewriter.producer(value), _axis(gather) - value.rank
    if node is not None and isinstance(node.operator, Elementwise) and depth:
        varying = {own for own in node.inputs if own.rank >= -axis and own.shape[axis] != 1}
        if len(varying) == 1 and (inner := varying.pop()).shape == value.shape:
            picked = _gather(rewriter, gather, inner, depth - 1)
            with rewriter.origin(*node.origins, source=node.source):
                return rewriter.add(node.operator, *(picked if own is inner else own for own in node.inputs))
    return rewriter.add(gather.operator, value, gather.inputs[1])
