"""Replaces every operator with its components."""

from collections.abc import Sequence
from dataclasses import replace

from sketchfuse.ir.graph import Graph, Node, Source, Value
from sketchfuse.ir.operator import Composite

from .quantised.checking import check_constant_scales
from .rewriting import Rewriter, rewrite


def decompose(graph: Graph) -> Graph:
    check_constant_scales(graph)
    graph = replace(graph, nodes=tuple(map(_with_source, graph.nodes)))
    while any(isinstance(node.operator, Composite) for node in graph.nodes):
        graph = rewrite(graph, _expand)
    return graph


def _with_source(node: Node) -> Node:
    if node.source is not None:
        return node
    origins = node.origins or (node.outputs[0].name,)
    return replace(
        node, origins=origins, source=Source(origins[0], node.operator, tuple(value.type for value in node.inputs))
    )


def _expand(rewriter: Rewriter, node: Node) -> Sequence[Value] | None:
    return rewriter.expand(node.operator, *node.inputs) if isinstance(node.operator, Composite) else None
