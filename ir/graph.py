"""The graph: immutable nodes over values that are each defined once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from . import index
from .types import Array, DType, Shape, TensorType

if TYPE_CHECKING:
    from .operator import Operator


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, compared by identity. One with `data` is a constant, and no node defines it."""

    name: str
    type: TensorType
    data: Array | None = field(default=None, repr=False)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def is_constant(self) -> bool:
        return self.data is not None


@dataclass(frozen=True, eq=False)
class Source:
    """An operator as the user wrote it. The components that it became all point to it."""

    name: str
    operator: Operator
    operands: tuple[TensorType, ...]


@dataclass(frozen=True, eq=False)
class Node:
    operator: Operator
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origins: tuple[str, ...] = ()
    """The names of the model's nodes whose work this node does."""
    source: Source | None = None
    """Set once operators are decomposed."""

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def name(self) -> str:
        """For messages: the model's first node behind it, or else its first result."""
        return self.origins[0] if self.origins else self.outputs[0].name

    @property
    def is_symbolic(self) -> bool:
        """Whether an attribute holds a bounded dimension, so that constant operands give no constant."""
        return any(isinstance(attribute, index.Expression) for attribute in self.attributes)

    @property
    def attributes(self) -> list[object]:
        """The operator's, with tuples opened."""
        return list(_opened(tuple(vars(self.operator).values())))

    @property
    def bodies(self) -> list[Graph]:
        """Of a branch or a loop."""
        return [attribute for attribute in vars(self.operator).values() if isinstance(attribute, Graph)]

    def with_changed_bodies(self, change: Callable[[Graph], Graph]) -> Node:
        bodies = {name: change(body) for name, body in vars(self.operator).items() if isinstance(body, Graph)}
        return replace(self, operator=replace(self.operator, **bodies)) if bodies else self

    @cached_property
    def symbols(self) -> frozenset[index.Symbol]:
        """All that its types, attributes and bodies mention."""
        values = (*self.inputs, *self.outputs, *(value for body in self.bodies for value in body.inputs))
        sizes = [attribute for attribute in self.attributes if isinstance(attribute, index.Expression)]
        own = index.symbols(*sizes, *(extent for value in values for extent in value.shape))
        return frozenset(own).union(*(node.symbols for body in self.bodies for node in body.nodes))


class State(NamedTuple):
    """The positions of an input and of the output that becomes it in the next run."""

    input: int
    output: int
    axis: int | None
    """The model's, along which the output is the input with something appended. None if it is anything else."""

    def stored_order(self, rank: int) -> tuple[int, ...]:
        """The model's axes as they lie in memory: the one that grows is the outermost."""
        return tuple(sorted(range(rank), key=lambda axis: axis != self.axis))

    def model_order(self, rank: int) -> tuple[int, ...]:
        """The permutation that undoes `stored_order`."""
        return tuple(map(self.stored_order(rank).index, range(rank)))


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes stand in an order in which they can run.

    An output's name is apart from its value, since a model may return an input, a constant, or one tensor
    twice.
    """

    name: str
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Value]
    metadata: Mapping[str, str] = field(default_factory=dict)
    state: tuple[State, ...] = ()
    """What a package keeps from run to run. To the interpreter, these are inputs and outputs like any other."""

    @cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def readers(self) -> Mapping[Value, tuple[Node, ...]]:
        """For each value that is read, the nodes that read it, once each."""
        return readers_among(self.nodes)

    @cached_property
    def returned(self) -> frozenset[Value]:
        return frozenset(self.outputs.values())

    @cached_property
    def constants(self) -> tuple[Value, ...]:
        return tuple(value for value in dict.fromkeys((*self.readers, *self.outputs.values())) if value.is_constant)

    @cached_property
    def symbols(self) -> tuple[index.Symbol, ...]:
        """The bounded dimensions of the inputs, by name."""
        return tuple(index.symbols(*(extent for value in self.inputs for extent in value.shape)))

    def with_bodies(self) -> Iterator[Graph]:
        """This graph, and those that its branches and loops hold, however deep."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.with_bodies()

    def renamed(self, values: Mapping[Value, Value]) -> Graph:
        """With other values in the place of these, in its bodies too."""

        def rename(old: Iterable[Value]) -> tuple[Value, ...]:
            return tuple(values.get(value, value) for value in old)

        def rebuild(node: Node) -> Node:
            node = node.with_changed_bodies(lambda body: body.renamed(values))
            return replace(node, inputs=rename(node.inputs), outputs=rename(node.outputs))

        outputs = dict(zip(self.outputs, rename(self.outputs.values()), strict=True))
        return replace(self, inputs=rename(self.inputs), nodes=tuple(map(rebuild, self.nodes)), outputs=outputs)


class DefiningAxis(NamedTuple):
    """An axis of an input whose extent is `factor * symbol + constant`."""

    input: int
    axis: int
    factor: int
    constant: int

    def symbol_for(self, shape: Sequence[int]) -> int:
        """The symbol's value, in a run in which the input has this shape."""
        return (shape[self.axis] - self.constant) // self.factor


def defining_axes(shapes: Iterable[Shape]) -> dict[index.Symbol, DefiningAxis]:
    """From where a run takes each symbol, given the inputs' shapes. An axis that is just that dimension comes first."""
    axes = [(number, axis, extent) for number, shape in enumerate(shapes) for axis, extent in enumerate(shape)]
    found: dict[index.Symbol, DefiningAxis] = {}
    for number, axis, extent in sorted(axes, key=lambda place: index.symbol_named_by(place[2]) is None):
        match index.terms(extent):
            case (((index.Symbol() as symbol,), factor), *rest) if factor > 0 and index.size(extent) == 1:
                found.setdefault(symbol, DefiningAxis(number, axis, factor, sum(term for _, term in rest)))
    return found


def _opened(attribute: object) -> Iterator[object]:
    if isinstance(attribute, tuple):
        for item in attribute:
            yield from _opened(item)
    else:
        yield attribute


def readers_among(nodes: Iterable[Node]) -> dict[Value, tuple[Node, ...]]:
    found: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in dict.fromkeys(node.inputs):
            found[value].append(node)
    return {value: tuple(readers) for value, readers in found.items()}
