"""Adds a copy wherever a tensor must exist in memory that no kernel would otherwise write.

Index maps are never stored, and a tensor has one view. So a copy stands before a returned input, constant or
index map, and before an operand of a concatenation that cannot lie inside it. Most copies then fuse away.
One also cuts a chain of index maps that is too long, or whose subscripts would grow too large.
"""

from dataclasses import replace

from sketchfuse.ir import ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.graph import Graph, Node, Value

from .rewriting import Rewriter, rewrite

LONGEST_FLOATING_CHAIN = 8
"""Keeps every node, with the index maps before it, within the limits of one sketch."""


def add_copies(graph: Graph, fuse_index_maps: bool = True, concat_in_place: bool = True) -> Graph:
    return _copy_concat_operands(_copy_outputs(_store_index_maps(graph, fuse_index_maps)), concat_in_place)


def _is_written(graph: Graph, value: Value) -> bool:
    return value in graph.producers and not is_floating(graph.producers[value])


def _store_index_maps(graph: Graph, fuse: bool) -> Graph:
    # For each result of an index map, the index maps since the last stored tensor.
    chains: dict[Value, tuple[Node, ...]] = {}

    def store(rewriter: Rewriter, node: Node) -> Value | None:
        if not is_floating(node):
            return None
        result = node.output
        earlier = chains.get(node.inputs[0], ()) if node.inputs else ()
        is_cut = bool(earlier) and not _has_simple_subscripts((*earlier, node))
        inputs = (_copy(rewriter, node.inputs[0], earlier[-1], "stored"),) if is_cut else node.inputs
        chains[result] = (node,) if is_cut else (*earlier, node)
        ends_operator = any(reader.source is not node.source for reader in graph.readers.get(result, ()))
        is_computed = not all(value.is_constant for value in node.inputs)
        if len(chains[result]) < LONGEST_FLOATING_CHAIN and (fuse or not (ends_operator and is_computed)):
            return rewriter.add(node.operator, *inputs) if is_cut else None
        del chains[result]
        return rewriter.add(ops.Copy(), rewriter.add(node.operator, *inputs))

    return rewrite(graph, store)


def _has_simple_subscripts(chain: tuple[Node, ...]) -> bool:
    result = chain[-1].output
    elements = placement.pulls(Sketch(chain, ()), [(result, placement.variables(result.shape))])
    return all(placement.are_simple(at, value) for value, at in elements)


def _copy_outputs(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    outputs: dict[str, Value] = {}
    taken: set[Value] = set()
    for name, value in graph.outputs.items():
        if value.type.elements != 0 and (value in taken or not _is_written(graph, value)):
            value = _copy(rewriter, value, graph.producers.get(value), name)
        taken.add(value)
        outputs[name] = value
    return replace(graph, nodes=(*graph.nodes, *rewriter.nodes), outputs=outputs)


def _copy_concat_operands(graph: Graph, in_place: bool) -> Graph:
    taken, outputs = set(graph.returned), list(graph.outputs.values())
    # A state that grows shares one buffer with its output, and so lies at the start of that already.
    pasts = {outputs[state.output]: graph.inputs[state.input] for state in graph.state if state.axis is not None}

    def copy_operands(rewriter: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.operator, ops.Concat):
            return None
        operands = []
        for position, value in enumerate(node.inputs):
            is_free = in_place and value not in taken and _is_written(graph, value)
            is_free |= position == 0 and value is pasts.get(node.output)
            operands.append(value if is_free else _copy(rewriter, value, node, value.name))
            taken.add(value)
        return rewriter.add(node.operator, *operands)

    return rewrite(graph, copy_operands)


def _copy(rewriter: Rewriter, value: Value, owner: Node | None, name: str) -> Value:
    with rewriter.origin(*(owner.origins if owner else (name,)), source=owner.source if owner else None):
        return rewriter.add(ops.Copy(), value, name=name)
