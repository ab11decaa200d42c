"""The loop that every pass shares."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sketchfuse.ir.builder import Builder
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.ops.control import needed_nodes


class Rewriter(Builder):
    """Builds the new graph. Values keep their identity, and so their names, unless a rule replaces them."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self._producers: dict[Value, Node] = {}
        self._indexed = 0
        for value in (*graph.inputs, *graph.constants, *graph.producers):
            self.unique(value.name)

    def producer(self, value: Value) -> Node | None:
        """The node of the new graph that defines a value."""
        self._producers |= {result: node for node in self.nodes[self._indexed :] for result in node.outputs}
        self._indexed = len(self.nodes)
        return self._producers.get(value)

    def is_shared(self, value: Value) -> bool:
        """Whether the old graph needs a value for more than one node."""
        return len(self.graph.readers.get(value, ())) > 1 or value in self.graph.returned

    def rename_last(self, value: Value) -> None:
        self.nodes[-1] = replace(self.nodes[-1], outputs=(value,))
        self._indexed = min(self._indexed, len(self.nodes) - 1)


RewriteRule = Callable[[Rewriter, Node], Value | Sequence[Value] | None]
"""Given a node over the new graph's values, gives what replaces its results, or None to keep it."""


def rewrite(graph: Graph, rule: RewriteRule) -> Graph:
    """Apply a rule to each node in order, then drop what is no longer needed."""
    rewriter = Rewriter(graph)
    replaced: dict[Value, Value] = {}
    for node in graph.nodes:
        if not replaced.keys().isdisjoint(node.inputs):
            node = replace(node, inputs=tuple(replaced.get(value, value) for value in node.inputs))
        before = len(rewriter.nodes)
        with rewriter.origin(*node.origins, source=node.source):
            outcome = rule(rewriter, node)
        if outcome is None:
            rewriter.nodes.append(node)
            continue
        results = (outcome,) if isinstance(outcome, Value) else tuple(outcome)
        if len(results) == 1 and len(rewriter.nodes) > before and rewriter.nodes[-1].outputs == results:
            rewriter.rename_last(node.output)
        else:
            replaced |= zip(node.outputs, results, strict=True)
    outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}
    return remove_dead_code(replace(graph, nodes=tuple(rewriter.nodes), outputs=outputs))


def remove_dead_code(graph: Graph) -> Graph:
    return replace(graph, nodes=needed_nodes(graph.nodes, graph.returned))
