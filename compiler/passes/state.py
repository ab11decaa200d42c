"""Lays out a state that grows, so that a run appends to it in place.

The growing axis is stored first. What a run reads is then the start of what it leaves, whatever the two lengths, so
the input and the output can be one dense buffer.
"""

from dataclasses import replace

from sketchfuse.ir import ops
from sketchfuse.ir.graph import Graph, Value

from .rewriting import Rewriter, remove_dead_code


def put_growing_axes_first(graph: Graph) -> Graph:
    """The graph's nodes keep their meaning, but the inputs and outputs of such a state have their axes rearranged."""
    rewriter, inputs, outputs = Rewriter(graph), list(graph.inputs), dict(graph.outputs)
    names, appends = list(outputs), {}
    for state in graph.state:
        if state.axis:
            past = graph.inputs[state.input]
            order = state.stored_order(past.rank)
            inputs[state.input] = Value(past.name, past.type.with_shape([past.shape[axis] for axis in order]))
            appends[graph.producers[outputs[names[state.output]]]] = state
    if not appends:
        return graph

    renamed: dict[Value, Value] = {}
    for node, state in appends.items():
        with rewriter.origin(*node.origins):
            past = graph.inputs[state.input]
            renamed[past] = rewriter.add(ops.Transpose(state.model_order(past.rank)), inputs[state.input])
    for node in graph.nodes:
        operands = tuple(renamed.get(value, value) for value in node.inputs)
        if (appended := appends.get(node)) is None:
            rewriter.nodes.append(replace(node, inputs=operands))
            continue
        with rewriter.origin(*node.origins):
            rank = node.output.rank
            new = (rewriter.add(ops.Transpose(appended.stored_order(rank)), value) for value in operands[1:])
            outputs[names[appended.output]] = whole = rewriter.add(ops.Concat(0), inputs[appended.input], *new)
            rewriter.add(ops.Transpose(appended.model_order(rank)), whole)
            rewriter.rename_last(node.output)
    outputs = {name: renamed.get(value, value) for name, value in outputs.items()}
    return remove_dead_code(replace(graph, inputs=tuple(inputs), nodes=tuple(rewriter.nodes), outputs=outputs))
