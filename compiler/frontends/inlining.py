"""Makes one model a part of another, so that the two fuse."""

from collections.abc import Mapping
from dataclasses import replace

from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import require
from sketchfuse.ir.graph import Graph, Value


def inline(builder: Builder, graph: Graph, operands: Mapping[str, Value], prefix: str) -> list[Value]:
    """Append a graph that was read for these operands' shapes, and give its outputs. Its names gain `prefix`."""
    values = {declared: operands[declared.name] for declared in graph.inputs}
    for declared, given in values.items():
        require(declared.type == given.type, f"input {declared.name!r} takes {declared.type}, but got {given.type}")
    for value in (*graph.constants, *graph.producers):
        values[value] = replace(value, name=builder.unique(prefix + value.name))
    for node in graph.nodes:
        inputs, outputs = (tuple(values[value] for value in side) for side in (node.inputs, node.outputs))
        origins = tuple(prefix + origin for origin in node.origins)
        builder.nodes.append(replace(node, inputs=inputs, outputs=outputs, origins=origins))
    return [values[value] for value in graph.outputs.values()]
