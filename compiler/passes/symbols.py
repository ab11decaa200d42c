"""Refuses a dimension that is used where no run could have given it a value yet."""

from collections.abc import Set

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph, Node
from sketchfuse.ir.index import Symbol
from sketchfuse.ir.ops.control import Control, defined_by


def check_symbol_scopes(graph: Graph, outer: Set[Symbol] = frozenset()) -> None:
    """A computed symbol holds from the node that defines it to the end of that node's graph, bodies included."""
    known = {*outer, *graph.symbols}
    for node in graph.nodes:
        if unknown := _used_by(node) - known:
            name, dimension = node.name, min(symbol.name for symbol in unknown)
            raise UserError(
                f"node {name!r} uses the dimension {dimension!r}, which is in no input's shape and has no value there; "
                "define it earlier, and outside any branch or loop that has ended"
            )
        for body in node.bodies:
            check_symbol_scopes(body, known | _given_to_body(node))
        known.update(defined_by(node))


def _used_by(node: Node) -> Set[Symbol]:
    """Apart from what its bodies use."""
    if isinstance(node.operator, ops.Loop):
        return set(index.symbols(node.operator.count or 0))
    return set() if isinstance(node.operator, Control) else node.symbols


def _given_to_body(node: Node) -> set[Symbol]:
    if isinstance(node.operator, ops.Loop):
        return {*defined_by(node), *index.symbols(node.operator.turn or 0)}
    return set()
