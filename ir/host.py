"""A graph that has been cut into straight blocks, with the program that the host follows to run them.

Each block is an ordinary graph, which passes and fusion see alone. Blocks exchange dense tensors through buffers.
A loop copies nothing: a row that it scans or stacks is a place at an offset that moves with the turn, and a carried
value has two halves of a buffer, which swap roles.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from .graph import Graph, Node, Value
from .index import Dimension, Symbol
from .ops.components.serial import Serial
from .types import DType


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    capacity: int
    """In elements."""


@dataclass(frozen=True)
class Place:
    """Where a dense, row-major tensor starts."""

    buffer: Buffer
    offset: Dimension = 0


@dataclass(frozen=True, eq=False)
class Block:
    graph: Graph
    sources: tuple[Place, ...]
    """Of the graph's inputs, as `destinations` are of its outputs."""
    destinations: tuple[Place, ...]

    @property
    def serial(self) -> Node | None:
        """The block's only node, if that is one that no pass and no fusion applies to."""
        return next((node for node in self.graph.nodes[:1] if isinstance(node.operator, Serial)), None)


@dataclass(frozen=True)
class Run:
    block: int


@dataclass(frozen=True)
class Read:
    """Gives a symbol the value of an i64 scalar. Here and in `Assign`, one outside its range ends the run."""

    symbol: Symbol
    place: Place
    node: str
    """The model's, for that message."""


@dataclass(frozen=True)
class Assign:
    """Gives symbols new values, all at once."""

    sizes: Mapping[Symbol, Dimension]
    node: str


@dataclass(frozen=True)
class Draw:
    """Gives two symbols the halves of the instance's next random number."""

    low: Symbol
    high: Symbol


@dataclass(frozen=True)
class Choose:
    condition: Place
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...]


@dataclass(frozen=True)
class Repeat:
    """Runs its body until it has made `count` turns, or finds `condition` false before one."""

    count: Dimension | None
    condition: Place | None
    turn: Symbol | None
    turns: Symbol | None
    """As in `ops.Loop`."""
    body: tuple[Statement, ...]
    node: str


Statement: TypeAlias = Run | Read | Assign | Draw | Choose | Repeat


def every_statement(program: Sequence[Statement]) -> Iterator[Statement]:
    """In the order of the text, each before those within it."""
    for statement in program:
        yield statement
        if isinstance(statement, Choose):
            yield from every_statement((*statement.then, *statement.otherwise))
        elif isinstance(statement, Repeat):
            yield from every_statement(statement.body)


@dataclass(frozen=True, eq=False)
class HostedGraph(Graph):
    """Its inputs and outputs are the model's, and its nodes those of all the blocks that can fuse.

    No value but a constant is in two blocks, so as a graph it falls into parts. `program` is what connects them.
    """

    blocks: tuple[Block, ...] = ()
    """In the order of the program's text."""
    program: tuple[Statement, ...] = ()
    input_buffers: tuple[Buffer, ...] = ()
    output_buffers: tuple[Buffer, ...] = ()
    computed: tuple[Symbol, ...] = ()
    """The symbols that the program sets."""

    @cached_property
    def block_numbers(self) -> Mapping[Value, int]:
        """Where each value is computed."""
        return {value: number for number, block in enumerate(self.blocks) for value in block.graph.producers}

    @cached_property
    def returned(self) -> frozenset[Value]:
        return frozenset(value for block in self.blocks for value in block.graph.returned)

    @cached_property
    def constants(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(value for block in self.blocks for value in block.graph.constants))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """Those of the inputs, and then the computed ones."""
        return (*Graph(self.name, self.inputs, (), {}).symbols, *self.computed)
