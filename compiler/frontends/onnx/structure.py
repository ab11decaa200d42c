"""What can be told of a model's graphs before any node is translated."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from onnx import FunctionProto, GraphProto, NodeProto

from sketchfuse.ir.errors import UserError

from .files import text
from .limits import DEEPEST_NESTING, MOST_NODES
from .schemas import domain_of

FunctionKey: TypeAlias = tuple[str, str, str]
"""A domain, a name and an overload."""


def callee_key(node: NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def check_expansion(graph: GraphProto, functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Refuse a model that would be too large or too deep, without expanding it."""
    sizes: dict[tuple[FunctionKey, int], int] = {}

    def count(nodes: Sequence[NodeProto], depth: int) -> int:
        check_depth(depth)
        total = len(nodes)
        for node in nodes:
            key = callee_key(node)
            if key in functions and (key, depth) not in sizes:
                sizes[key, depth] = count(functions[key].node, depth + 1)
            total += sizes.get((key, depth), 0) + sum(count(body.node, depth + 1) for body in subgraphs(node))
        return total

    check_node_count(count(graph.node, 0))


class PastLimit(UserError):
    """The whole model is refused, so there is no use in reading on."""


def check_depth(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise PastLimit(f"functions or branches are recursive, or nest past the limit of {DEEPEST_NESTING} levels")


def check_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise PastLimit(f"with its functions expanded, the model is past the limit of {MOST_NODES} nodes")


def running_order(nodes: Sequence[NodeProto]) -> Sequence[int]:
    """The nodes' positions, producers first. ONNX demands that order, but tools that edit graphs often break it."""
    producers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = [{producers[name] for name in _reads(node) if name in producers} for node in nodes]
    if all(need < position for position, earlier in enumerate(needs) for need in earlier):
        return range(len(nodes))
    try:
        return list(graphlib.TopologicalSorter(dict(enumerate(needs))).static_order())
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        raise UserError(f"node {text(node.name or node.op_type)!r} depends on its own result") from None


def needed_tensors(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> set[str]:
    """The outputs, and every tensor that they depend on."""
    needed = set(outputs)
    for position in reversed(running_order(nodes)):
        if not needed.isdisjoint(nodes[position].output):
            needed.update(filter(None, _reads(nodes[position])))
    return needed


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        local = {name for inner in graph.node for name in inner.output} | {formal.name for formal in graph.input}
        local |= {weight.name for weight in graph.initializer}
        names = (*(name for inner in graph.node for name in _reads(inner)), *(output.name for output in graph.output))
        yield from (name for name in names if name not in local)
