"""`--constant` and `--outputs`, for a graph that has been read already."""

from collections.abc import Callable
from dataclasses import replace

from sketchfuse.ir.graph import Graph, Value, defining_axes
from sketchfuse.ir.ops.control import needed_nodes

from .bindings import Bindings, check_symbols


def narrowed(read: Callable[[Bindings], Graph], bindings: Bindings) -> Graph:
    """The graph that `read` gives, with some inputs fixed and only some tensors kept."""
    graph = read(replace(bindings, constants={}, outputs=()))
    inputs = {value.name: value for value in graph.inputs}
    bindings.check_constants(inputs)
    fixed = {
        value: Value(name, value.type, bindings.constant(name, value.type))
        for name, value in inputs.items()
        if name in bindings.constants
    }
    graph = replace(graph, inputs=tuple(value for value in graph.inputs if value not in fixed)).renamed(fixed)
    if bindings.outputs:
        tensors = {value.name: value for value in (*graph.inputs, *graph.producers)} | dict(graph.outputs)
        outputs = {name: tensors[name] for name in bindings.chosen_outputs(tensors)}
        graph = replace(graph, nodes=needed_nodes(graph.nodes, outputs.values()), outputs=outputs)
        graph = replace(graph, inputs=_needed_inputs(graph))
    check_symbols([value.shape for value in graph.inputs])
    return graph


def _needed_inputs(graph: Graph) -> tuple[Value, ...]:
    """Those that are read or returned, and those from whose shapes a run must take a size that is still in use."""
    read = [value for value in graph.inputs if value in graph.returned or value in graph.readers]
    used = {*replace(graph, inputs=tuple(read)).symbols, *(symbol for node in graph.nodes for symbol in node.symbols)}
    untold = used - defining_axes(value.shape for value in read).keys()
    axes = defining_axes(value.shape for value in graph.inputs)
    needed = {*read, *(graph.inputs[axis.input] for symbol, axis in axes.items() if symbol in untold)}
    return tuple(value for value in graph.inputs if value in needed)
