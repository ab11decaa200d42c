"""Makes branches and loops from functions that append the nodes of their bodies."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.ops.control import CONDITION, needed_nodes
from sketchfuse.ir.types import DType, Shape, TensorType, shape_text

from ...system.limits import checked_type
from .elements import is_number, limits
from .limits import LARGEST_INFERRED_BOUND
from .refusals import Unsupported
from .sizes import Sizes

_MOST_ATTEMPTS = 8
"""At finding which extents of a loop's carried values change."""


@dataclass(frozen=True)
class _Body:
    formals: Sequence[Value]
    nodes: Sequence[Node]
    results: Sequence[Value]

    @staticmethod
    def of(formals: Iterable[Value], nodes: Sequence[Node], results: Iterable[Term]) -> "_Body":
        values = [term.value for term in results]
        return _Body(list(formals), needed_nodes(nodes, values), values)

    @property
    def captured(self) -> list[Value]:
        """What it reads of the graph around it."""
        own = {*self.formals, *(value for node in self.nodes for value in node.outputs)}
        read = dict.fromkeys((*(value for node in self.nodes for value in node.inputs), *self.results))
        return [value for value in read if value not in own and not value.is_constant]

    def graph(self, name: str, captured: Sequence[Value]) -> Graph:
        outputs = {f"result{number}": value for number, value in enumerate(self.results)}
        return Graph(name, (*self.formals, *captured), tuple(self.nodes), outputs)


def branch(
    sizes: Sizes, condition: Term, then: Callable[[], Sequence[Term]], otherwise: Callable[[], Sequence[Term]]
) -> list[Term]:
    builder, bodies = sizes.builder, []
    for make in (then, otherwise):
        with sizes.body() as nodes:
            results = make()
            bodies.append(_Body.of((), nodes, results))
    merged: dict[tuple[Dimension, Dimension], Dimension] = {}

    def either(first: Dimension, second: Dimension) -> Dimension:
        if first != second and (first, second) not in merged:
            ends = (*limits(first), *limits(second))
            merged[first, second] = sizes.new("size", max(int(min(ends)), 0), int(max(ends)))
        return merged.get((first, second), first)

    shapes = []
    for first, second in zip(bodies[0].results, bodies[1].results, strict=True):
        require(first.dtype == second.dtype, f"one branch gives {first.dtype}, and the other {second.dtype}")
        if first.rank != second.rank:
            remedy = "its condition must be known while compiling"
            problem = (
                f"one branch gives {shape_text(first.shape)} and the other {shape_text(second.shape)}, so {remedy}"
            )
            inputs = builder.inputs_behind(condition.value)
            raise Unsupported(problem if inputs else f"{problem}; give --dim a list of sizes, as in 1,4,16", inputs)
        shapes.append(tuple(map(either, first.shape, second.shape)))
    captured = list(dict.fromkeys(value for body in bodies for value in body.captured))
    graphs = [body.graph(builder.unique(name), captured) for body, name in zip(bodies, ("then", "else"), strict=True)]
    operator = ops.Branch(graphs[0], graphs[1], tuple(shapes) if merged else ())
    return [Term(builder, value) for value in builder.add_all(operator, condition.reshape(()).value, *captured)]


class Turn(NamedTuple):
    """What one turn of a loop gives."""

    carried: Sequence[Term]
    rows: Sequence[Term] = ()
    goes_on: Term | None = None


Step = Callable[[Term, Sequence[Term], Sequence[Term]], Turn]
"""Given the turn's number, the carried values, and a row of each scanned one."""


def loop(
    sizes: Sizes,
    step: Step,
    initial: Sequence[Term],
    scanned: Sequence[Term],
    count: Dimension,
) -> tuple[list[Term], list[Term]]:
    """The last carried values, and the rows stacked. With one turn there is no loop at all."""
    if count != 1:
        return conditional_loop(sizes, step, initial, scanned, count)
    turn = step(Term.of(sizes.builder, 0, DType.I64), initial, [whole.squeeze([0]) for whole in scanned])
    return list(turn.carried), [row.reshape((1, *row.shape)) for row in turn.rows]


def conditional_loop(
    sizes: Sizes,
    step: Step,
    initial: Sequence[Term],
    scanned: Sequence[Term],
    count: Dimension | None,
    starts: Term | None = None,
    limit: Term | None = None,
) -> tuple[list[Term], list[Term]]:
    """As `loop`, but it ends early if `starts` or a turn's `goes_on` is false. `limit` is a count that is data."""
    builder, most_turns = sizes.builder, _most_turns(sizes, count, limit)
    deciding = [term.value for term in (limit, starts) if term and builder.depends_on_data(term.value)]
    true = Term.of(builder, True, DType.BOOL)
    first_test = (starts or true).reshape(())
    first_test = first_test & (limit > 0) if limit else first_test
    number = None if count is None else sizes.new("turn", 0, max(int(most_turns) - 1, 0))
    # Without a count, the number of turns has no bound, so it is carried as data.
    counters = [Term.of(builder, 0, DType.I64)] if number is None else []

    def attempt(shapes: Sequence[Shape]) -> _Attempt:
        types = [term.value.type.with_shape(shape) for term, shape in zip(initial, shapes, strict=True)]
        carried = [_formal(sizes, "carried", type) for type in (*types, *(term.value.type for term in counters))]
        rows = [_formal(sizes, "row", term.value.type.with_shape(term.shape[1:])) for term in scanned]
        with sizes.body() as nodes:
            counter = carried[-1] if number is None else Term.of(builder, number, DType.I64)
            turn = step(counter, carried[: len(initial)], rows)
            test = (turn.goes_on or true).reshape(())
            test = test & (counter + 1 < limit) if limit else test
            is_conditional = count is None or not (_is_true(sizes, first_test) and _is_true(sizes, test))
            formals, results = [*carried, *rows], [*turn.carried, *(counter + 1 for _ in counters), *turn.rows]
            if is_conditional:
                formals, results = [_formal(sizes, "goes_on", CONDITION), *formals], [test, *results]
            return _Attempt(_Body.of((term.value for term in formals), nodes, results), turn, is_conditional)

    shapes = first_shapes = [term.shape for term in initial]
    for _ in range(_MOST_ATTEMPTS):
        body, turn, is_conditional = attempt(shapes)
        wider = _wider_shapes(sizes, initial, shapes, turn.carried, most_turns, deciding)
        if wider == shapes:
            break
        shapes = wider
    else:
        raise Unsupported("the shapes of its carried values follow no pattern")

    turns = None
    if is_conditional and turn.rows:
        turns = sizes.new("turns", 0, sizes.bound(most_turns, "the length of its stacked outputs", deciding))
    tests = [first_test] if is_conditional else []
    operands = [*tests, *initial, *counters]
    is_numbered = number is not None and any(not node.symbols.isdisjoint(index.symbols(number)) for node in body.nodes)
    operator = ops.Loop(
        body.graph(builder.unique("body"), body.captured),
        carried=len(operands),
        scanned=len(scanned),
        count=count,
        conditional=is_conditional,
        turn=number if is_numbered else None,
        turns=turns,
        shapes=() if shapes == first_shapes else tuple(formal.shape for formal in body.formals[: len(operands)]),
    )
    values = builder.add_all(operator, *(term.value for term in (*operands, *scanned)), *body.captured)
    for value in values:
        checked_type(value.type)
    results = [Term(builder, value) for value in values]
    return results[len(tests) : len(tests) + len(initial)], results[len(operands) :]


class _Attempt(NamedTuple):
    """A loop's body, for one guess at the shapes of the carried values."""

    body: _Body
    turn: Turn
    is_conditional: bool


def _most_turns(sizes: Sizes, count: Dimension | None, limit: Term | None) -> float:
    if count is not None:
        return limits(count)[1]
    return limits(sizes.element(limit))[1] if limit else math.inf


def _formal(sizes: Sizes, name: str, type: TensorType) -> Term:
    return Term(sizes.builder, Value(sizes.builder.unique(name), type))


def _is_true(sizes: Sizes, condition: Term) -> bool:
    element = sizes.element(condition)
    return is_number(element) and bool(element)


class _Change(NamedTuple):
    """Of one extent of a carried value."""

    start: Dimension
    """Before the loop."""
    before: Dimension
    """Before a turn, and then after it."""
    after: Dimension


def _wider_shapes(
    sizes: Sizes,
    initial: Sequence[Term],
    shapes: Sequence[Shape],
    results: Sequence[Term],
    most_turns: float,
    deciding: Sequence[Value],
) -> list[Shape]:
    """`shapes`, with a symbol for each way in which an extent changes in a turn."""
    by_value: list[list[_Change]] = []
    for first, shape, result in zip(initial, shapes, results, strict=True):
        if (result.dtype, result.rank) != (first.dtype, first.rank):
            raise Unsupported(f"a carried value starts as {first.value.type}, but becomes {result.value.type}")
        by_value.append(list(map(_Change, first.shape, shape, result.shape)))
    symbols: dict[_Change, Dimension] = {}
    for change in itertools.chain(*by_value):
        if change not in symbols and not change.start == change.before == change.after:
            # A symbol from an earlier attempt stays, unless extents that shared it turn out to change differently.
            is_kept = change.before != change.start and change.before not in symbols.values()
            symbols[change] = change.before if is_kept else _symbol_for(sizes, change, most_turns, deciding)
    return [tuple(symbols.get(change, change.before) for change in changes) for changes in by_value]


def _symbol_for(sizes: Sizes, change: _Change, most_turns: float, deciding: Sequence[Value]) -> Dimension:
    (low, high), (least_growth, growth) = limits(change.start), limits(change.after - change.before)
    # The first turn's growth is only a guess at the others'. Each turn checks.
    reach = high + growth * most_turns if growth > 0 else high
    if reach > LARGEST_INFERRED_BOUND:
        reach = sizes.bound(reach, "the size of a value that it carries", deciding)
    if growth > 0:
        reach = max(reach, sizes.data_bound or 0)
    return sizes.new("size", int(low) if least_growth >= 0 else 0, int(max(reach, high)))
