"""The last step of importing: drop what only decided shapes, and give tensors the model's names."""

from collections.abc import Mapping
from dataclasses import replace

from sketchfuse.ir.builder import Builder
from sketchfuse.ir.graph import Graph, Value
from sketchfuse.ir.ops.control import needed_nodes


def tidy(graph: Graph, names: Mapping[Value, str]) -> Graph:
    graph = replace(graph, nodes=needed_nodes(graph.nodes, graph.returned))
    needed: dict[Value, None] = {}
    for part in graph.with_bodies():
        needed.update(dict.fromkeys(part.outputs.values()))
        for node in reversed(part.nodes):
            needed.update(dict.fromkeys((*node.outputs, *node.inputs)))
        needed.update(dict.fromkeys(part.inputs))
    unique = Builder().unique
    # Inputs choose first, and what the model names comes before what we made up.
    inner = sorted(needed, key=lambda value: value in names)[::-1]
    renamed = {value: replace(value, name=unique(value.name)) for value in graph.inputs}
    renamed |= {
        value: replace(value, name=unique(names.get(value, value.name))) for value in inner if value not in renamed
    }
    return graph.renamed(renamed)
