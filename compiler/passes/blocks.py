"""Cuts a graph into straight blocks at its branches, loops, measured sizes and serial components.

Each node runs in the earliest block that has its operands and its sizes, so that little has to cross a cut. Index
maps, and whatever depends on no input, belong to no block: each block that reads one has a copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from sketchfuse.ir import host, index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.sketch import is_floating
from sketchfuse.ir.graph import Graph, Node, State, Value
from sketchfuse.ir.host import Block, Buffer, HostedGraph, Place, Statement
from sketchfuse.ir.index import Dimension, Symbol
from sketchfuse.ir.ops.components.serial import Serial
from sketchfuse.ir.ops.control import SEED_BITS, Control, defined_by, needed_nodes
from sketchfuse.ir.types import TensorType

from .symbols import check_symbol_scopes

_ALIGNED_ELEMENTS = 64
"""Both halves of a carried value start on a cache line."""


def runs_between_blocks(node: Node) -> bool:
    return isinstance(node.operator, Control | Serial)


def cut_into_blocks(graph: Graph) -> Graph:
    """A `HostedGraph`, or the graph itself if it is one block."""
    check_symbol_scopes(graph)
    if not any(map(runs_between_blocks, graph.nodes)):
        return graph
    return _Cutter(graph).cut()


def in_each_block(graph: Graph, run: Callable[[Graph], Graph]) -> Graph:
    """Apply a pass to a straight graph, or to each block of one that has been cut."""
    if not isinstance(graph, HostedGraph):
        return run(graph)
    blocks = [block if block.serial else replace(block, graph=run(block.graph)) for block in graph.blocks]
    return _with_blocks(graph, blocks)


def _with_blocks(graph: HostedGraph, blocks: Sequence[Block]) -> HostedGraph:
    """Plans name components, so names must be unique across the blocks."""
    unique, named, distinct = Builder().unique, dict[Value, Value](), []
    for block in blocks:
        values = (*block.graph.inputs, *block.graph.constants, *block.graph.producers)
        for value in values:
            if value not in named:
                name = unique(value.name)
                named[value] = value if name == value.name else replace(value, name=name)
        is_changed = any(named[value] is not value for value in values)
        distinct.append(replace(block, graph=block.graph.renamed(named)) if is_changed else block)
    nodes = tuple(node for block in distinct if not block.serial for node in block.graph.nodes)
    return replace(graph, nodes=nodes, blocks=tuple(distinct))


def _with_own_state(block: Block, graph: HostedGraph) -> Block:
    """A block that both reads and writes a tensor of the state can append to it in place."""
    own = []
    for state in graph.state:
        source, destination = Place(graph.input_buffers[state.input]), Place(graph.output_buffers[state.output])
        if source in block.sources and destination in block.destinations:
            own.append(State(block.sources.index(source), block.destinations.index(destination), state.axis))
    return replace(block, graph=replace(block.graph, state=tuple(own)))


@dataclass(eq=False)
class _Draft:
    """A block that is still being told what to store."""

    stores: list[tuple[_Tensor, Place]] = field(default_factory=list)
    then: list[_Step] = field(default_factory=list)
    """What the host does between this block and the next of its scope."""


@dataclass(frozen=True)
class _Nested:
    """A statement whose bodies hold drafts."""

    make: Callable[..., Statement]
    bodies: Sequence[Sequence[_Step]]


_Step = _Draft | _Nested | Statement


@dataclass(eq=False)
class _Scope:
    """The model's graph, or a body. Its blocks are numbered by *level*."""

    drafts: list[_Draft] = field(default_factory=lambda: [_Draft()])
    symbols: dict[Symbol, int] = field(default_factory=dict)
    """The first level that can use each symbol which is defined here."""
    places: dict[_Tensor, Place] = field(default_factory=dict)
    """Of tensors that belong to no block, yet had to be stored."""

    def draft(self, level: int) -> _Draft:
        self.drafts += [_Draft() for _ in range(level + 1 - len(self.drafts))]
        return self.drafts[level]

    def level(self, tensor: _Tensor) -> int:
        return tensor.level if tensor.scope is self else 0


@dataclass(eq=False)
class _Tensor:
    """A value in one scope. A body that reads it has another value for the same tensor."""

    value: Value
    scope: _Scope | None = None
    level: int = 0
    """The first that can read it."""
    work: _Work | None = None
    """None for a constant, and for what is in its place already."""
    place: Place | None = None

    @property
    def follows_from_sizes(self) -> bool:
        return self.value.is_constant or (self.work is not None and self.work.follows_from_sizes)


@dataclass(eq=False)
class _Work:
    """A node that some block will hold."""

    node: Node
    operands: Sequence[_Tensor]
    number: int
    """Its place in an order in which all can run."""
    home: _Draft | None
    """None if each block that reads it does it."""
    follows_from_sizes: bool
    results: Sequence[_Tensor] = ()


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.numbers = itertools.count()
        self.computed: list[Symbol] = []
        self.symbol_names = Builder()
        for symbol in {*graph.symbols, *(symbol for node in graph.nodes for symbol in node.symbols)}:
            self.symbol_names.unique(symbol.name)

    def cut(self) -> HostedGraph:
        graph = self.graph
        inputs = [_new_place(value.name, value.type) for value in graph.inputs]
        outputs = [_new_place(name, value.type) for name, value in graph.outputs.items()]
        given = [_Tensor(value, place=place) for value, place in zip(graph.inputs, inputs, strict=True)]
        steps = self._scope(graph, given, outputs)
        # A block learns what to store from those that follow it.
        drafts = list(_drafts_in(steps))
        blocks = {draft: _finish(draft, graph.name) for draft in reversed(drafts) if draft.stores}
        numbers = {draft: number for number, draft in enumerate(reversed(blocks))}
        hosted = HostedGraph(
            graph.name,
            graph.inputs,
            (),
            graph.outputs,
            graph.metadata,
            graph.state,
            program=_statements(steps, numbers),
            input_buffers=tuple(place.buffer for place in inputs),
            output_buffers=tuple(place.buffer for place in outputs),
            computed=tuple(self.computed),
        )
        return _with_blocks(hosted, [_with_own_state(blocks[draft], hosted) for draft in numbers])

    def _scope(self, graph: Graph, given: Sequence[_Tensor], destinations: Sequence[Place]) -> list[_Step]:
        """The steps that leave the graph's results at the destinations."""
        scope, draws = _Scope(), list[_Step]()
        tensors = dict(zip(graph.inputs, given, strict=True)) | {value: _Tensor(value) for value in graph.constants}
        wanted = dict(zip(graph.outputs.values(), destinations, strict=True))
        for node in needed_nodes(graph.nodes, graph.returned):
            operands = [tensors[value] for value in node.inputs]
            level = max([0, *map(scope.level, operands), *(scope.symbols.get(symbol, 0) for symbol in node.symbols)])
            if isinstance(node.operator, ops.Seed):
                draw, results = self._seed(node, scope)
                draws.append(draw)
            elif runs_between_blocks(node):
                results = self._cut_at(node, operands, scope, level, wanted)
            else:
                results = self._work(node, operands, scope, level)
            tensors |= zip(node.outputs, results, strict=True)
        for value, place in zip(graph.outputs.values(), destinations, strict=True):
            tensor = tensors[value]
            if tensor.place != place:
                _store(tensor, place, scope)
            if tensor.scope is scope and tensor.work and tensor.work.home:
                tensor.place = tensor.place or place
        return draws + [step for draft in scope.drafts for step in (draft, *draft.then)]

    def _work(self, node: Node, operands: Sequence[_Tensor], scope: _Scope, level: int) -> Sequence[_Tensor]:
        from_sizes = all(operand.follows_from_sizes for operand in operands)
        home = None if from_sizes or is_floating(node) else scope.draft(level)
        work = _Work(node, operands, next(self.numbers), home, from_sizes)
        work.results = [_Tensor(value, scope, level, work) for value in node.outputs]
        return work.results

    def _cut_at(
        self, node: Node, operands: Sequence[_Tensor], scope: _Scope, level: int, wanted: Mapping[Value, Place]
    ) -> Sequence[_Tensor]:
        operator, then = node.operator, scope.draft(level).then
        for symbol in defined_by(node):
            scope.symbols[self._define(symbol)] = level + 1
        places = [wanted.get(value) or _new_place(value.name, value.type) for value in node.outputs]
        match operator:
            case ops.Measure(size):
                then.append(host.Read(defined_by(node)[0], _place_of(operands[0], scope), node.name))
                return self._work(replace(node, operator=ops.Extent(size), inputs=()), (), scope, level + 1)
            case ops.Branch():
                then.append(self._branch(node, operator, operands, scope, places))
            case ops.Loop():
                steps, ends = self._loop(node, operator, operands, scope, places[operator.carried :])
                then += steps
                places[: operator.carried] = ends
            case _:
                then.append(self._serial(node, operands, scope, places[0]))
        return [_Tensor(value, scope, level + 1, place=at) for value, at in zip(node.outputs, places, strict=True)]

    def _seed(self, node: Node, scope: _Scope) -> tuple[host.Draw, Sequence[_Tensor]]:
        low, high = (self._new_symbol("seed", (1 << SEED_BITS) - 1) for _ in range(2))
        # As one dimension it would overflow a device's 32-bit subscripts.
        builder = Builder()
        with builder.origin(*node.origins):
            upper = builder.add(ops.Extent(index.of(high)))
            shifted = builder.add(ops.ShiftLeft(), upper, builder.constant(SEED_BITS, upper.dtype))
            whole = builder.add(ops.Or(), shifted, builder.add(ops.Extent(index.of(low))))
        tensors: dict[Value, _Tensor] = {}
        for part in builder.nodes:
            operands = [tensors.get(value) or _Tensor(value) for value in part.inputs]
            (tensors[part.output],) = self._work(part, operands, scope, 0)
        return host.Draw(low, high), [tensors[whole]]

    def _serial(self, node: Node, operands: Sequence[_Tensor], scope: _Scope, place: Place) -> _Draft:
        def stored(position: int, tensor: _Tensor) -> _Tensor:
            if position == 0 and isinstance(node.operator, ops.Scatter):
                _store(tensor, place, scope)  # It is updated in place.
                return _Tensor(replace(tensor.value, data=None), place=place)
            return tensor if tensor.value.is_constant else _Tensor(tensor.value, place=_place_of(tensor, scope))

        draft = _Draft()
        work = _Work(node, list(itertools.starmap(stored, enumerate(operands))), next(self.numbers), draft, False)
        work.results = [_Tensor(node.output, work=work)]
        if node.output.type.elements != 0:
            draft.stores.append((work.results[0], place))
        return draft

    def _branch(
        self, node: Node, operator: ops.Branch, operands: Sequence[_Tensor], scope: _Scope, places: Sequence[Place]
    ) -> _Step:
        bodies = []
        for body in (operator.then, operator.otherwise):
            sizes = operator.sizes_from(body, [value.type for value in node.outputs])
            bodies.append([*self._scope(body, operands[1:], places), host.Assign(sizes, node.name)])
        return _Nested(partial(host.Choose, _place_of(operands[0], scope)), bodies)

    def _loop(
        self, node: Node, loop: ops.Loop, operands: Sequence[_Tensor], scope: _Scope, stacks: Sequence[Place]
    ) -> tuple[list[_Step], list[Place]]:
        """The loop's steps, and the places in which its carried values end. It stacks its rows at `stacks`."""
        name, carried, formals = node.name, loop.carried, loop.body.inputs
        types, results = [value.type for value in node.inputs], [value.type for value in loop.body.outputs.values()]
        turns = None if loop.turns is None else index.symbols(loop.turns)[0]
        turn = None if loop.turn is None else self._define(index.symbols(loop.turn)[0])
        if turn is None and (loop.scanned or results[carried:]):
            turn = self._new_symbol("turn", max(turns.high if turns else index.largest(loop.count or 0), 1))
        # A turn reads each carried value from the half of its buffer that `half` names, and writes the other half.
        half = self._new_symbol("half", 1)
        current, destinations = [], []
        for at in range(carried):
            room = max(index.largest(type.elements) for type in (types[at], formals[at].type, results[at]))
            room = index.round_up(room, _ALIGNED_ELEMENTS)
            buffer = Buffer(node.outputs[at].name, types[at].dtype, 2 * room)
            _store(operands[at], Place(buffer), scope)
            current.append(Place(buffer, index.of(half) * room))
            destinations.append(Place(buffer, (1 - index.of(half)) * room))

        def row_of(whole: Place, row: TensorType) -> Place:
            assert turn is not None
            return Place(whole.buffer, whole.offset + index.of(turn) * row.elements)

        scanned = range(carried, carried + loop.scanned)
        sources = [*current, *(row_of(_place_of(operands[at], scope), formals[at].type) for at in scanned)]
        given = [_Tensor(formal, place=place) for formal, place in zip(formals, sources, strict=False)]
        destinations += map(row_of, stacks, results[carried:])
        body = self._scope(loop.body, [*given, *operands[len(given) :]], destinations)
        first: dict[Symbol, Dimension] = {half: 0, **loop.sizes_from(types, types)}
        body.append(host.Assign({half: 1 - index.of(half), **loop.sizes_from(results, types)}, name))
        repeat = partial(host.Repeat, loop.count, current[0] if loop.conditional else None, turn, turns, node=name)
        return [host.Assign(first, name), _Nested(repeat, [body])], current

    def _new_symbol(self, name: str, high: int) -> Symbol:
        return self._define(Symbol(self.symbol_names.unique(name), 0, high))

    def _define(self, symbol: Symbol) -> Symbol:
        if symbol.name in (known.name for known in (*self.graph.symbols, *self.computed)):
            raise UserError(f"the dimension {symbol.name!r} is defined twice; give each its own name")
        self.computed.append(symbol)
        return symbol


def _new_place(name: str, type: TensorType) -> Place:
    return Place(Buffer(name, type.dtype, index.largest(type.elements)))


def _store(tensor: _Tensor, place: Place, scope: _Scope) -> None:
    """Have a block of this scope write the tensor there, as early as it can."""
    scope.draft(scope.level(tensor)).stores.append((tensor, place))


def _place_of(tensor: _Tensor, scope: _Scope) -> Place:
    """Where a step of this scope can read the tensor."""
    while tensor.work and isinstance(tensor.work.node.operator, ops.Reshape) and not tensor.follows_from_sizes:
        tensor = tensor.work.operands[0]
    if tensor.place or (tensor.work and tensor.work.home):
        return _own_place(tensor)
    if tensor not in scope.places:
        scope.places[tensor] = _new_place(tensor.value.name, tensor.value.type)
        _store(tensor, scope.places[tensor], scope)
    return scope.places[tensor]


def _own_place(tensor: _Tensor) -> Place:
    """Where the tensor lies. If it has no place yet, the block that computes it is told to store it."""
    if tensor.place is None:
        assert tensor.work and tensor.work.home
        tensor.place = _new_place(tensor.value.name, tensor.value.type)
        tensor.work.home.stores.append((tensor, tensor.place))
    return tensor.place


def _finish(draft: _Draft, name: str) -> Block:
    """Gathers the work behind what a draft stores. What other blocks compute becomes its inputs."""
    values: dict[_Tensor, Value] = {}
    sources: dict[Value, Place] = {}
    works: set[_Work] = set()
    pending = [tensor for tensor, _ in draft.stores]
    while pending:
        tensor = pending.pop()
        if tensor in values:
            continue
        if tensor.value.is_constant:
            values[tensor] = tensor.value
        elif tensor.work and tensor.work.home in (draft, None):
            works.add(tensor.work)
            values |= {result: replace(result.value) for result in tensor.work.results}
            pending += tensor.work.operands
        else:
            values[tensor] = replace(tensor.value)
            sources[values[tensor]] = _own_place(tensor)
    nodes = tuple(
        replace(
            work.node,
            inputs=tuple(values[tensor] for tensor in work.operands),
            outputs=tuple(values[tensor] for tensor in work.results),
        )
        for work in sorted(works, key=lambda work: work.number)
    )
    unique = Builder().unique
    outputs = {unique(place.buffer.name): values[tensor] for tensor, place in draft.stores}
    graph = Graph(name, tuple(sources), nodes, outputs)
    return Block(graph, tuple(sources.values()), tuple(place for _, place in draft.stores))


def _drafts_in(steps: Sequence[_Step]) -> Iterator[_Draft]:
    for step in steps:
        if isinstance(step, _Draft):
            yield step
        elif isinstance(step, _Nested):
            for body in step.bodies:
                yield from _drafts_in(body)


def _statements(steps: Sequence[_Step], numbers: Mapping[_Draft, int]) -> tuple[Statement, ...]:
    statements: list[Statement] = []
    for step in steps:
        if isinstance(step, _Draft):
            statements += [host.Run(numbers[step])] if step in numbers else []
        elif isinstance(step, _Nested):
            statements.append(step.make(*(_statements(body, numbers) for body in step.bodies)))
        elif not isinstance(step, host.Assign) or step.sizes:
            statements.append(step)
    return tuple(statements)
