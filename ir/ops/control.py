"""Operators that the host carries out between kernels: branches, loops, and sizes that come from data.

Each may *define* symbols, which later nodes use like those of the inputs. A body is a closed graph: it takes all
that it reads as inputs, but for constants. It sees the symbols that are defined around it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from .. import index
from ..errors import ValidationError, require
from ..graph import Graph, Node, Value
from ..index import Dimension, Symbol
from ..operator import AclClass, Operator
from ..types import DType, Shape, TensorType, shape_text

__all__ = ["Branch", "Loop", "Measure", "Seed"]

CONDITION = TensorType(DType.BOOL, ())
SEED_BITS = 31
"""Of each half of a seed, since a kernel gets it as two sizes."""


class Control(Operator):
    acl_class = AclClass.UNFUSABLE

    def defines(self, *operands: TensorType) -> list[Symbol]:
        """The symbols that have a value only once this has run."""
        return []


@dataclass(frozen=True)
class Measure(Control):
    """Makes an i64 scalar the value of the symbol `size`, and gives it back. One outside the range is an error."""

    size: Dimension

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(operands == (TensorType(DType.I64, ()),), "takes one scalar of type i64")
        _symbol(self.size)  # For its refusal.
        return operands

    def defines(self, *operands: TensorType) -> list[Symbol]:
        return [_symbol(self.size)]


@dataclass(frozen=True)
class Seed(Control):
    """A random i64 scalar below 2^62, which is another each time."""

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(not operands, "takes no operands")
        return (TensorType(DType.I64, ()),)


@dataclass(frozen=True)
class Branch(Control):
    """Runs one of two bodies on the operands that follow the condition.

    Where the results of the two differ in shape, `shapes` gives those of the branch, with a new symbol for each
    extent that differs.
    """

    then: Graph
    otherwise: Graph
    shapes: tuple[tuple[Dimension, ...], ...] = ()

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(operands[:1] == (CONDITION,), "the condition must be a scalar of type bool")
        for body in (self.then, self.otherwise):
            _check_inputs(body, operands[1:])
        first, second = _results(self.then), _results(self.otherwise)
        require(len(first) == len(second), f"one body has {len(first)} results, and the other {len(second)}")
        results = _reshaped(first, self.shapes)
        for body in (self.then, self.otherwise):
            self.sizes_from(body, results)
        return results

    def defines(self, *operands: TensorType) -> list[Symbol]:
        return list(self.sizes_from(self.then, self.result_types(*operands)))

    def sizes_from(self, body: Graph, results: Sequence[TensorType]) -> dict[Symbol, Dimension]:
        """What the new symbols become when this body runs."""
        new = {*_differing(results, _results(self.then)), *_differing(results, _results(self.otherwise))}
        return _assignments(results, _results(body), new)


@dataclass(frozen=True)
class Loop(Control):
    """Runs a body `count` times; if it is `conditional`, only as long as the first carried value is true.

    The operands are the `carried` values at the start, then those that are `scanned`, of which each turn gets the next
    row, and then any others. The body gives the next carried values, and then rows. The loop gives the last carried
    values, and then each kind of row, stacked.

    `turn` is a symbol that counts from 0 in the body, and `turns` one that gets the number of turns made. The rows of a
    conditional loop need that. Where a carried value changes its shape, `shapes` has a new symbol for that extent.
    """

    body: Graph
    carried: int
    scanned: int = 0
    count: Dimension | None = None
    conditional: bool = False
    turn: Dimension | None = None
    turns: Dimension | None = None
    shapes: tuple[tuple[Dimension, ...], ...] = ()

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        _check_inputs(self.body, self.body_inputs(operands))
        results = _results(self.body)
        require(len(results) >= self.carried, f"the body must give the {self.carried} carried values first")
        self.sizes_from(results, operands)
        rows, length = results[self.carried :], self.turns if self.conditional else self.count
        require(length is not None or not rows, "to stack rows, a conditional loop needs turns")
        inner = {*self.sizes_from(operands, operands), *index.symbols(self.turn or 0)}
        for body_node in self.body.nodes:
            inner.update(defined_by(body_node))
        for row in rows:
            require(inner.isdisjoint(index.symbols(*row.shape)), f"rows of {row} would differ from turn to turn")
        stacked = (row.with_shape((length or 0, *row.shape)) for row in rows)
        return (*_reshaped(operands[: self.carried], self.shapes), *stacked)

    def body_inputs(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        end = self.carried + self.scanned
        require(0 <= self.carried <= end <= len(operands), "there are fewer operands than are carried and scanned")
        require(self.count is not None or self.conditional, "give a count, or make the loop conditional")
        require(self.count is None or index.at_most(0, self.count), "the count cannot be negative")
        require(
            not self.conditional or (self.carried and operands[0] == CONDITION),
            "the first carried value must be a scalar of type bool",
        )
        for size in (self.turn, self.turns):
            require(size is None or _symbol(size).low == 0, "the range of a count of turns must start at 0")
        scanned = operands[self.carried : end]
        require(
            all(operand.shape[:1] == (self.count,) for operand in scanned),
            "a scanned operand needs a row for each turn",
        )
        rows = (operand.with_shape(operand.shape[1:]) for operand in scanned)
        return (*_reshaped(operands[: self.carried], self.shapes), *rows, *operands[end:])

    def defines(self, *operands: TensorType) -> list[Symbol]:
        return [*self.sizes_from(operands, operands), *index.symbols(self.turns or 0)]

    def sizes_from(self, values: Sequence[TensorType], operands: Sequence[TensorType]) -> dict[Symbol, Dimension]:
        """What the new symbols become when the first of these values are carried into a turn."""
        carried = _reshaped(operands[: self.carried], self.shapes)
        return _assignments(carried, values[: self.carried], _differing(carried, operands[: self.carried]))


def with_constants_in_bodies(node: Node) -> Node:
    """The node, with the constants that it would pass to its bodies unchanged as constants of those."""
    if not node.bodies:
        return node
    loop = node.operator if isinstance(node.operator, Loop) else None
    own = loop.carried + loop.scanned if loop else 1
    passed = node.inputs[own:]

    def bind(body: Graph) -> Graph:
        formals = body.inputs[len(body.inputs) - len(passed) :]
        body = body.renamed({formal: value for formal, value in zip(formals, passed, strict=True) if value.is_constant})
        return replace(body, inputs=tuple(value for value in body.inputs if not value.is_constant))

    inputs = (*node.inputs[:own], *(value for value in passed if not value.is_constant))
    return replace(node.with_changed_bodies(bind), inputs=inputs)


def defined_by(node: Node) -> list[Symbol]:
    if not isinstance(node.operator, Control):
        return []
    return node.operator.defines(*(value.type for value in node.inputs))


def computed_symbols(graph: Graph) -> set[Symbol]:
    """All that control operators give values, in bodies too."""
    nodes = [node for part in graph.with_bodies() for node in part.nodes]
    turns = (node.operator.turn or 0 for node in nodes if isinstance(node.operator, Loop))
    return {*index.symbols(*turns), *(symbol for node in nodes for symbol in defined_by(node))}


def needed_nodes(nodes: Sequence[Node], results: Iterable[Value]) -> tuple[Node, ...]:
    """Those that the results depend on, through values or through symbols."""
    values, symbols, kept = set(results), set[Symbol](), []
    has_control = any(isinstance(node.operator, Control) for node in nodes)
    for node in reversed(nodes):
        if not values.isdisjoint(node.outputs) or not symbols.isdisjoint(defined_by(node)):
            kept.append(node)
            values.update(node.inputs)
            symbols.update(node.symbols if has_control else ())
    return tuple(reversed(kept))


def _symbol(size: Dimension) -> Symbol:
    symbol = index.symbol_named_by(size)
    if symbol is None or symbol.step != 1:
        raise ValidationError(f"{size} must be a dimension of its own, with a range and no step")
    return symbol


def _results(body: Graph) -> tuple[TensorType, ...]:
    return tuple(value.type for value in body.outputs.values())


def _check_inputs(body: Graph, types: Sequence[TensorType]) -> None:
    taken = tuple(value.type for value in body.inputs)
    require(taken == tuple(types), f"the body takes ({', '.join(map(str, taken))})")


def _reshaped(types: Sequence[TensorType], shapes: Sequence[Shape]) -> tuple[TensorType, ...]:
    require(len(shapes) in (0, len(types)), f"shapes needs {len(types)} entries")
    return tuple(map(TensorType.with_shape, types, shapes) if shapes else types)


def _differing(declared: Sequence[TensorType], actual: Sequence[TensorType]) -> set[Dimension]:
    """The declared extents that are not the actual ones."""
    shapes = ((ours.shape, theirs.shape) for ours, theirs in zip(declared, actual, strict=True))
    return {extent for ours, theirs in shapes for extent, given in zip(ours, theirs, strict=False) if extent != given}


def _assignments(
    declared: Sequence[TensorType], actual: Sequence[TensorType], new: set[Dimension]
) -> dict[Symbol, Dimension]:
    """The values of the `new` symbols with which the declared types are the actual ones."""
    sizes: dict[Symbol, Dimension] = {}
    for ours, theirs in zip(declared, actual, strict=True):
        problem = f"{theirs} does not fit {ours.dtype}{shape_text(ours.shape)}"
        require((ours.dtype, ours.rank) == (theirs.dtype, theirs.rank), problem)
        for extent, given in zip(ours.shape, theirs.shape, strict=True):
            is_open = extent in new and index.symbol_named_by(extent)
            require(given == (sizes.setdefault(_symbol(extent), given) if is_open else extent), problem)
    return sizes
