"""Finds the components that a plan's names stood for, in a model whose operators now decompose in other ways.

The result of each of the model's nodes has the model's name for it, and that stays. The components inside an operator
are numbered through the whole model, as `add_7` is, so one more early on renumbers all that follow. Those are
recognised by their stem, `add`, and by being next to a component that is known already.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TypeAlias

from sketchfuse.ir import ops
from sketchfuse.ir.graph import Graph, Node

from ..imposed import PlanEntry, is_address_arithmetic

_Links: TypeAlias = Callable[[Node], Iterable[Node]]


class Components:
    """Those of a graph that plans name, and how they are joined through address arithmetic."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.by_name = {node.output.name: node for node in graph.nodes if not is_address_arithmetic(node)}
        self.inner = dict.fromkeys(node for node in self.by_name.values() if self._is_inner(node))
        """Those that the compiler named, in order."""

    def producers(self, node: Node) -> Iterator[Node]:
        for producer in filter(None, map(self._graph.producers.get, node.inputs)):
            yield from self.producers(producer) if is_address_arithmetic(producer) else (producer,)

    def consumers(self, node: Node) -> Iterator[Node]:
        for reader in self._graph.readers.get(node.output, ()):
            yield from self.consumers(reader) if is_address_arithmetic(reader) else (reader,)

    def between(self, nodes: Sequence[Node], among: Container[Node]) -> list[Node]:
        """Those of `among` that lie on a path from one of the nodes to another, and so must share their kernel."""
        earlier = set(_reached(nodes, self.producers, among.__contains__))
        return _reached(nodes, self.consumers, earlier.__contains__)

    def _is_inner(self, node: Node) -> bool:
        readers = self._graph.readers.get(node.output, ())
        leaves_operator = any(set(node.origins).isdisjoint(reader.origins) for reader in readers)
        return isinstance(node.operator, ops.Copy) or not (leaves_operator or node.output in self._graph.returned)


def match_names(entries: Sequence[PlanEntry], components: Components) -> list[dict[str, Node]]:
    """For each entry, the component that each of its names stands for. A name that has none is left out."""
    matching = _Matching(entries, components)
    matching.take_by_name(lambda node: node not in components.inner)
    matching.grow()
    # An entry that holds no node's result has nothing to grow from. It starts from its last name, or the next best.
    for number, entry in enumerate(entries):
        for is_match in (str.__eq__, _have_one_stem):
            for name in reversed(entry.components):
                if not matching.found[number]:
                    matching.take(number, name, components.inner, is_match)
        matching.grow_entry(number, _have_one_stem, components.producers, components.consumers)
    for number in range(len(entries)):
        matching.grow_entry(number, _have_one_stem, matching.free_ancestors)
    matching.take_by_name(lambda _: True)
    return matching.found


def _reached(nodes: Sequence[Node], links: _Links, is_open: Callable[[Node], bool]) -> list[Node]:
    """Breadth first, through open nodes only."""
    found, seen = list(nodes), set(nodes)
    for node in found:
        new = [other for other in dict.fromkeys(links(node)) if other not in seen and is_open(other)]
        found += new
        seen.update(new)
    return found[len(nodes) :]


def _have_one_stem(name: str, other: str) -> bool:
    return re.sub(r"(_\d+)+$", "", name) == re.sub(r"(_\d+)+$", "", other)


class _Matching:
    def __init__(self, entries: Sequence[PlanEntry], components: Components) -> None:
        self._entries, self._components = entries, components
        self._taken: set[Node] = set()
        self.found: list[dict[str, Node]] = [{} for _ in entries]

    def take(self, number: int, name: str, among: Iterable[Node], is_match: Callable[[str, str], bool]) -> bool:
        """Gives an entry's name the first free node that matches, unless it has one. Says whether it did."""
        for node in () if name in self.found[number] else among:
            if node not in self._taken and is_match(name, node.output.name):
                self.found[number][name] = node
                self._taken.add(node)
                return True
        return False

    def take_by_name(self, is_wanted: Callable[[Node], bool]) -> None:
        for number, entry in enumerate(self._entries):
            for name in entry.components:
                if (node := self._components.by_name.get(name)) and is_wanted(node):
                    self.take(number, name, [node], str.__eq__)

    def grow(self) -> None:
        """The surest steps come first. An operator's components lie before its result, so those come before others."""
        producers, consumers = self._components.producers, self._components.consumers
        for is_match, *links in (
            (str.__eq__, producers, consumers),
            (_have_one_stem, producers),
            (_have_one_stem, producers, consumers),
        ):
            for number in range(len(self._entries)):
                self.grow_entry(number, is_match, *links)

    def free_ancestors(self, node: Node) -> list[Node]:
        """New components may stand between two that were neighbours. The nearest come first."""
        return _reached([node], self._components.producers, lambda other: other not in self._taken)

    def grow_entry(self, number: int, is_match: Callable[[str, str], bool], *links: _Links) -> None:
        members = list(self.found[number].values())
        for node in members:
            for neighbour in (other for link in links for other in link(node) if other in self._components.inner):
                names = reversed(self._entries[number].components)
                if any(self.take(number, name, [neighbour], is_match) for name in names):
                    members.append(neighbour)
