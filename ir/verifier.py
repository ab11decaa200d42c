"""Checks the invariants that every pass must keep."""

from .errors import CompilerBug, ValidationError
from .graph import Graph, Node, Value
from .host import HostedGraph
from .types import TensorType


def verify(graph: Graph, after: str, sound: Graph | None = None) -> None:
    """Raise `CompilerBug`, naming the step `after` which the graph is broken.

    Nodes are immutable, so those shared with a graph known to be `sound` need their types inferred only once.
    """
    trusted = frozenset(sound.nodes if sound else ())
    for part in (block.graph for block in graph.blocks) if isinstance(graph, HostedGraph) else graph.with_bodies():
        _verify_one(part, after, trusted)


def _verify_one(graph: Graph, after: str, trusted: frozenset[Node]) -> None:
    defined: dict[str, Value] = {}

    def fail(problem: str) -> CompilerBug:
        return CompilerBug(f"the graph is invalid after {after}: {problem}")

    def define(value: Value) -> None:
        if value.name in defined:
            raise fail(f"{value.name!r} is defined twice")
        if value.data is not None and TensorType.of(value.data) != value.type:
            raise fail(f"constant {value.name!r} is {value.type} but holds {TensorType.of(value.data)}")
        defined[value.name] = value

    def use(value: Value) -> None:
        if defined.get(value.name) is not value:
            raise fail(f"{value.name!r} is read before it is defined")

    def check_types(node: Node) -> None:
        place = f"{node.outputs[0].name!r} = {node.operator.name}"
        try:
            types = node.operator.result_types(*(value.type for value in node.inputs))
        except ValidationError as error:
            raise fail(f"{place}: {error}") from error
        if types != tuple(value.type for value in node.outputs):
            raise fail(f"{place} gives {', '.join(map(str, types))}, not its recorded type")

    for value in (*graph.inputs, *graph.constants):
        define(value)
    for node in graph.nodes:
        for value in node.inputs:
            use(value)
        if node not in trusted:
            check_types(node)
        for value in node.outputs:
            define(value)
    for value in graph.outputs.values():
        use(value)
