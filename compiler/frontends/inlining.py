"""Makes one model a part of another, so that the two fuse."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import require
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.interpreter import Sizes


def inline(builder: Builder, graph: Graph, operands: Mapping[str, Value], prefix: str) -> list[Value]:
    """Append a graph that was read for these operands' shapes, and give its outputs.

    Its names gain `prefix`. So do the symbols that it defines itself, since two calls may measure different sizes.
    """
    values = {declared: operands[declared.name] for declared in graph.inputs}
    for declared, given in values.items():
        require(declared.type == given.type, f"input {declared.name!r} takes {declared.type}, but got {given.type}")
    own = {symbol for node in graph.nodes for symbol in node.symbols}.difference(graph.symbols)
    symbols: Sizes = {symbol: index.of(replace(symbol, name=prefix + symbol.name)) for symbol in own}

    def copy(part: Any) -> Any:
        match part:
            case Value() if part not in values:
                type = part.type.with_shape(copy(part.shape))
                return values.setdefault(part, replace(part, name=builder.unique(prefix + part.name), type=type))
            case Value():
                return values[part]
            case Node(operator, inputs, outputs, origins):
                attributes = {field.name: copy(getattr(operator, field.name)) for field in fields(operator)}
                origins = tuple(prefix + origin for origin in origins)
                return Node(replace(operator, **attributes), copy(inputs), copy(outputs), origins, part.source)
            case Graph(name, inputs, nodes, outputs):
                results = {key: copy(value) for key, value in outputs.items()}
                return Graph(builder.unique(prefix + name), copy(inputs), copy(nodes), results)
            case index.Expression():
                return index.substitute(part, symbols)
        return tuple(map(copy, part)) if isinstance(part, tuple) else part

    builder.nodes += copy(graph.nodes)
    return list(map(copy, graph.outputs.values()))
