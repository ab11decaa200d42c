"""A sketch: components that run as one kernel."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from ..graph import Graph, Node, Value, readers_among
from ..ops.components.contractions import Contraction
from ..ops.components.generators import Generator
from ..ops.components.index_maps import IndexMap
from ..ops.components.quantised import Dequantize
from ..ops.components.reductions import Combining, CumulativeSum

_ROOTS = (Contraction, Combining, CumulativeSum)
_FLOATING = (IndexMap, Generator, Dequantize)


class Memory(Enum):
    """Where a tensor of a sketch lives."""

    USER = "user"
    """The model's own: an input, an output or a constant."""
    AUXILIARY = "auxiliary"
    """Allocated by the package, to pass from one kernel to another."""
    VIRTUAL = "virtual"
    """Never allocated: it exists a tile at a time, inside the kernel."""


def is_root(node: Node) -> bool:
    """Whether the node combines many elements, so that the kernel's loops are built around it."""
    return isinstance(node.operator, _ROOTS)


def is_floating(node: Node) -> bool:
    """Whether the node is only a way to read a tensor, or subscripts. Every sketch that reads such a node holds it."""
    return isinstance(node.operator, _FLOATING)


def is_literal(value: Value) -> bool:
    """Whether the value is one number, which kernels hold in their code."""
    return value.data is not None and value.data.size == 1


@dataclass(frozen=True, eq=False)
class Sketch:
    nodes: tuple[Node, ...]
    """In an order in which they can run."""
    outputs: tuple[Value, ...]
    """The results that are stored, in the order of their nodes. All others are virtual."""

    @cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {node.outputs[0]: node for node in self.nodes}

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        """The tensors that the kernel reads from memory."""
        read = dict.fromkeys(value for node in self.nodes for value in node.inputs)
        return tuple(value for value in read if value not in self.producers and not is_literal(value))

    @cached_property
    def readers(self) -> Mapping[Value, tuple[Node, ...]]:
        return readers_among(self.nodes)

    @cached_property
    def roots(self) -> tuple[Node, ...]:
        return tuple(filter(is_root, self.nodes))

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.origins))

    @cached_property
    def signature(self) -> Hashable:
        """Equal for sketches that differ only in names and in the contents of tensors."""
        numbers = {value: number for number, value in enumerate((*self.inputs, *self.producers))}

        def describe(value: Value) -> Hashable:
            return numbers[value] if value.data is None or value in numbers else (value.type, value.data.tobytes())

        return (
            tuple((value.type, value.is_constant) for value in self.inputs),
            # Operators with no attributes all hash alike, so the name goes in too.
            tuple((node.operator.name, node.operator, *map(describe, node.inputs)) for node in self.nodes),
            tuple(map(describe, self.outputs)),
        )

    def memory(self, value: Value, graph: Graph) -> Memory:
        if value in self.producers and value not in self.outputs:
            return Memory.VIRTUAL
        return Memory.AUXILIARY if value in graph.producers and value not in graph.returned else Memory.USER

    def part(self, outputs: Iterable[Value], given: Iterable[Value] = ()) -> Sketch:
        """The nodes that compute `outputs`, taking the `given` values as inputs."""
        needed, cut = set(outputs), set(given)
        stored = tuple(value for value in self.producers if value in needed)
        nodes = []
        for node in reversed(self.nodes):
            if node.output in needed and node.output not in cut:
                nodes.append(node)
                needed.update(node.inputs)
        return Sketch(tuple(reversed(nodes)), stored)

    def downstream(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all in the sketch that depend on them."""
        reached = set(values)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.add(node.output)
        return reached
