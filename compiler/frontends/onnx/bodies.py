"""Makes branches and loops from functions that append the nodes of their bodies."""

from collections.abc import Callable, Hashable, Iterable, Sequence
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
    turn = step(Term.of(sizes.builder, 0, DType.I64), initial, [each.squeeze([0]) for each in scanned])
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
    builder = sizes.builder
    most = limits(count)[1] if count is not None else limits(sizes.element(limit))[1] if limit else float("inf")
    deciding = [each.value for each in (limit, starts) if each and builder.depends_on_data(each.value)]
    true = Term.of(builder, True, DType.BOOL)
    first_test = (starts or true).reshape(()) & (limit > 0) if limit else (starts or true).reshape(())
    number = None if count is None else sizes.new("turn", 0, int(most) - 1 if most else 0)
    # Without a count, the number of turns has no bound, so it is carried as data.
    extra = [] if number is not None else [Term.of(builder, 0, DType.I64)]
    shapes = [term.shape for term in initial]
    for _ in range(_MOST_ATTEMPTS):
        types = [term.value.type.with_shape(shape) for term, shape in zip(initial, shapes, strict=True)]
        carried = [_formal(sizes, "carried", type) for type in (*types, *(term.value.type for term in extra))]
        rows = [_formal(sizes, "row", term.value.type.with_shape(term.shape[1:])) for term in scanned]
        with sizes.body() as nodes:
            counter = carried[-1] if number is None else Term.of(builder, number, DType.I64)
            turn = step(counter, carried[: len(initial)], rows)
            test = (turn.goes_on or true).reshape(())
            test = test & (counter + 1 < limit) if limit else test
            is_conditional = count is None or not all(_is_true(sizes, each) for each in (first_test, test))
            results = [*[test] * is_conditional, *turn.carried, *(counter + 1 for _ in extra), *turn.rows]
            tested = [_formal(sizes, "goes_on", CONDITION)] * is_conditional
            body = _Body.of((term.value for term in (*tested, *carried, *rows)), nodes, results)
        wider = _wider_shapes(sizes, initial, shapes, turn.carried, most, deciding)
        if wider is None:
            break
        shapes = wider
    else:
        raise Unsupported("the shapes of its carried values follow no pattern")
    turns = None
    if is_conditional and turn.rows:
        turns = sizes.new("turns", 0, sizes.bound(most, "the length of its stacked outputs", deciding))
    operands = [*[first_test] * is_conditional, *initial, *extra]
    is_numbered = number is not None and any(not node.symbols.isdisjoint(index.symbols(number)) for node in body.nodes)
    operator = ops.Loop(
        body.graph(builder.unique("body"), body.captured),
        len(operands),
        len(scanned),
        count,
        is_conditional,
        number if is_numbered else None,
        turns,
        tuple(term.shape for term in (*tested, *carried)) if shapes != [term.shape for term in initial] else (),
    )
    values = builder.add_all(operator, *(term.value for term in (*operands, *scanned)), *body.captured)
    for value in values:
        checked_type(value.type)
    terms = [Term(builder, value) for value in values]
    return terms[is_conditional:][: len(initial)], terms[len(operands) :]


def _formal(sizes: Sizes, name: str, type: TensorType) -> Term:
    return Term(sizes.builder, Value(sizes.builder.unique(name), type))


def _is_true(sizes: Sizes, condition: Term) -> bool:
    element = sizes.element(condition)
    return is_number(element) and bool(element)


def _wider_shapes(
    sizes: Sizes,
    initial: Sequence[Term],
    shapes: Sequence[Shape],
    results: Sequence[Term],
    most_turns: float,
    deciding: Sequence[Value],
) -> list[Shape] | None:
    """Shapes with a symbol for each way in which an extent changes in a turn, or None if `shapes` have those."""
    changes: dict[Hashable, Dimension] = {}
    axes: list[list[tuple[Dimension, Dimension, Dimension]]] = []
    for first, shape, result in zip(initial, shapes, results, strict=True):
        if (result.dtype, result.rank) != (first.dtype, first.rank):
            raise Unsupported(f"a carried value starts as {first.value.type}, but becomes {result.value.type}")
        axes.append(list(zip(first.shape, shape, result.shape, strict=True)))
    for start, now, then in (axis for each in axes for axis in each):
        if (start, now, then) in changes or start == now == then:
            continue
        if now != start and now not in changes.values():
            changes[start, now, then] = now
            continue
        (low, high), (least_growth, growth) = limits(start), limits(then - now)
        reach = high + growth * most_turns if growth > 0 else high
        # The first turn's growth is only a guess at the others'. Each turn checks.
        if reach > LARGEST_INFERRED_BOUND:
            reach = sizes.bound(reach, "the size of a value that it carries", deciding)
        changes[start, now, then] = sizes.new(
            "size", int(low) if least_growth >= 0 else 0, int(max(reach, high, (sizes.data_bound or 0) * (growth > 0)))
        )
    wider = [tuple(changes.get(axis, axis[1]) for axis in each) for each in axes]
    return None if wider == list(shapes) else wider
