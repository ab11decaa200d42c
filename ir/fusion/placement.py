"""How a sketch's nodes hang on its loops.

A kernel walks one domain. What depends on a root is *placed*: it is computed forwards, from the root's element
in hand, at subscripts that follow from the domain's. Everything else is *pulled*: computed backwards from
wherever it is asked for. Prologues are pulled, and epilogues are placed.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

from .. import index
from ..graph import Node, Value
from ..ops.components.conditional_reads import Concat, Lookup, Pad
from ..ops.components.contractions import Contraction
from ..ops.components.elementwise import Elementwise
from ..ops.components.generators import Generator
from ..ops.components.index_maps import Broadcast, IndexMap, Permutation, Subscripts, replace_at
from ..ops.components.reductions import CumulativeSum, Reduce, Window
from ..types import Shape, broadcast_subscripts
from .horizontal import independent_parts
from .sketch import Sketch, is_root
from .verdict import Refusal

DATA_POSITION = "position"
"""The name of the variable that stands for a position which is data."""

LARGEST_SUBSCRIPT = 96
"""In atoms. Each reshape that splits an axis anew nests its subscripts deeper, and can double their size."""

LARGEST_SUBSCRIPT_TERM = 1 << 30
"""Their factors multiply too. This leaves room in 64 bits for a schedule's own arithmetic."""


@dataclass(frozen=True)
class Placement:
    at: Mapping[Value, Subscripts]
    """The subscripts of each placed value and each output."""
    forwards: frozenset[Value]
    """The placed values. An output that is not among them is pulled."""


class Form(Enum):
    MAP = "map"
    """No root."""
    ROWS = "rows"
    """Reductions over the same axes of one domain, with elementwise work between them."""
    SCAN = "scan"
    WINDOW = "window"
    PRODUCT = "product"
    """One convolution or matmul."""
    COMPOUND = "compound"
    """Several stages, each with loops of its own."""
    HORIZONTAL = "horizontal"
    """Independent maps, of different shapes."""


def form(sketch: Sketch) -> Form:
    """A sketch is compound unless all its results can be computed while one domain's element is at hand."""
    simple = _form_of_roots(sketch)
    if simple is Form.MAP and len({value.shape for value in sketch.outputs}) > 1:
        return Form.HORIZONTAL if len(independent_parts(sketch)) > 1 else simple
    if simple in (Form.COMPOUND, Form.MAP):
        return simple
    # The commonest proposals in a large graph need no subscripts.
    keeps_subscripts = all(isinstance(node.operator, Elementwise) or is_root(node) for node in sketch.nodes)
    if keeps_subscripts and simple is not Form.ROWS:
        (root,) = sketch.roots
        placed = sketch.downstream([root.output])
        if placed.issuperset(sketch.outputs) and all(value.shape == root.output.shape for value in placed):
            return simple
    try:
        place(sketch, variables(anchor(sketch).shape))
    except Refusal:
        return Form.COMPOUND
    return simple


def _form_of_roots(sketch: Sketch) -> Form:
    operators = [root.operator for root in sketch.roots]
    match operators:
        case []:
            return Form.MAP
        case [Contraction()]:
            return Form.PRODUCT
        case [Window()]:
            return Form.WINDOW
        case [CumulativeSum()]:
            return Form.SCAN
    return Form.ROWS if all(isinstance(operator, Reduce) for operator in operators) else Form.COMPOUND


def anchor(sketch: Sketch) -> Value:
    """The tensor whose shape is the domain. A compound sketch has one for each of its stages instead."""
    if not sketch.roots:
        return sketch.outputs[0]
    root = sketch.roots[0]
    return root.inputs[0] if isinstance(root.operator, Reduce) else root.output


def reduced_axes(sketch: Sketch) -> tuple[int, ...]:
    """The axes of the domain that a sketch of rows reduces."""
    root = sketch.roots[0]
    assert isinstance(root.operator, Reduce)
    return root.operator.reduced_axes(root.output.rank)


@lru_cache(maxsize=1024)
def variables(shape: Shape, prefix: str = "axis") -> Subscripts:
    """Subscripts that stand for any element."""
    return tuple(index.variable(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def are_simple(at: Subscripts, value: Value) -> bool:
    """Whether a kernel can afford these subscripts of a value. If not, a tensor on the way to it is stored."""
    limit = max(LARGEST_SUBSCRIPT_TERM, 8 * index.largest(value.type.elements))
    return all(index.size(subscript) <= LARGEST_SUBSCRIPT and index.magnitude(subscript) <= limit for subscript in at)


def require_simple(at: Subscripts, value: Value) -> Subscripts:
    if not are_simple(at, value):
        raise Refusal("subscripts", f"the subscripts of {value.name!r} would pass through too many index maps")
    return at


def place(sketch: Sketch, at: Subscripts) -> Placement:
    """Where the roots, their dependants and the outputs are, when the loops are `at` this point of the domain.

    Raises `Refusal` if they cannot all be computed there.
    """
    return _moved(_place(sketch, anywhere := variables(anchor(sketch).shape)), anywhere, at)


def place_epilogue(epilogue: Sketch, root: Value, at: Subscripts) -> Placement:
    """The same for nodes that follow a root's result, which is `at` this element."""
    placed = {root: (anywhere := variables(root.shape))}
    for node in epilogue.nodes:
        if not placed.keys().isdisjoint(node.inputs):
            placed[node.output] = place_dependant(node, placed)
    return _moved(Placement(placed, frozenset(placed)), anywhere, at)


def _moved(general: Placement, anywhere: Subscripts, at: Subscripts) -> Placement:
    # Two paths that meet are compared at any point, since a schedule's own subscripts may hide that they agree.
    if at == anywhere:
        return general
    values: dict[index.Symbol | index.Variable, index.Index] = {
        leaf: given for axis, given in zip(anywhere, at, strict=True) for leaf in index.leaves(axis)
    }
    here = {old: tuple(index.substitute(subscript, values) for subscript in old) for old in set(general.at.values())}
    return Placement({value: here[old] for value, old in general.at.items()}, general.forwards)


def _place(sketch: Sketch, at: Subscripts) -> Placement:
    domain = anchor(sketch)
    is_rows = _form_of_roots(sketch) is Form.ROWS
    placed: dict[Value, Subscripts] = {} if is_rows else {domain: at}
    for node in sketch.nodes:
        if isinstance(node.operator, Reduce):
            placed[node.output] = _place_reduction(sketch, node, placed, at)
        elif not placed.keys().isdisjoint(node.inputs):
            placed[node.output] = place_dependant(node, placed, domain.shape if is_rows else None, at)
    forwards = frozenset(placed)
    for value in sketch.outputs:
        if value not in placed:
            if value.shape != domain.shape or (sketch.roots and not is_rows):
                raise Refusal("one-domain", f"{value.name!r} would be stored, but the kernel's loops do not cover it")
            placed[value] = at
    return Placement(placed, forwards)


def _place_reduction(sketch: Sketch, node: Node, placed: Mapping[Value, Subscripts], at: Subscripts) -> Subscripts:
    (operand,) = node.inputs
    first = sketch.roots[0]
    has_same_shapes = (operand.shape, node.output.shape) == (first.inputs[0].shape, first.output.shape)
    if not has_same_shapes or placed.get(operand, at) != at:
        raise Refusal("same-rows", f"{node.output.name!r} and {first.output.name!r} reduce different rows")
    return broadcast_subscripts(at, node.output.shape)


def place_dependant(
    node: Node, placed: Mapping[Value, Subscripts], rows: Shape | None = None, at: Subscripts = ()
) -> Subscripts:
    """Only in a sketch of `rows` may a result be broadcast, back to the domain, where it is `at` that point."""
    operator, result = node.operator, node.output
    if isinstance(operator, Permutation):
        return require_simple(operator.destination(placed[node.inputs[0]], node.inputs[0].shape), result)
    if not isinstance(operator, Elementwise | Broadcast):
        raise Refusal("one-to-one", f"{operator.name} {result.name!r} does not use each element of the tile once")
    operands = [value for value in node.inputs if value in placed]
    whole = [placed[value] for value in operands if value.shape == result.shape]
    # Failing that, an operand that only gains leading axes of one element.
    leading = [
        (0,) * (result.rank - value.rank) + placed[value]
        for value in operands
        if not whole and value.type.elements == result.type.elements
    ]
    if not whole and not leading and result.shape != rows:
        raise Refusal("no-enlarging", f"{operator.name} {result.name!r} broadcasts the tile to a larger shape")
    subscripts = (*whole, *leading, at)[0]
    for value in operands:
        if placed[value] != broadcast_subscripts(subscripts, value.shape):
            raise Refusal("same-element", f"{result.name!r} needs an element of {value.name!r} from another tile")
    return subscripts


def operands_at(node: Node, at: Subscripts) -> Sequence[tuple[Value, Subscripts]]:
    """What a node that is not a root reads for one element. A position that is data becomes a variable."""
    operator, inputs = node.operator, node.inputs
    if isinstance(operator, Generator):
        return []
    if isinstance(operator, IndexMap | Pad):
        return [(inputs[0], operator.source(at, inputs[0].shape)), *((fill, ()) for fill in inputs[1:])]
    if isinstance(operator, Concat):
        # Each of these counts only where it lies within its operand.
        extents = [value.shape[operator.axis] for value in inputs]
        places = (at[operator.axis] - sum(extents[:number]) if own != 1 else 0 for number, own in enumerate(extents))
        return [(value, replace_at(at, operator.axis, place)) for value, place in zip(inputs, places, strict=True)]
    if isinstance(operator, Lookup):
        table, positions = inputs
        consulted = operator.position(at, table.rank, positions.rank)
        # The position moves unevenly with whatever its own subscripts move with.
        extent = table.shape[operator.axis]
        unknown = index.of(index.Variable(DATA_POSITION, extent)) + index.ravel(consulted, positions.shape)
        uneven = index.of(index.Minimum(unknown, extent - 1))
        return [(table, operator.source(at, table.rank, uneven)), (positions, consulted)]
    return [(value, broadcast_subscripts(at, value.shape)) for value in inputs]


def pulls(sketch: Sketch, wanted: Sequence[tuple[Value, Subscripts]]) -> Iterator[tuple[Value, Subscripts]]:
    """Every element that goes into the wanted ones, back to the sketch's inputs and the results of its roots."""
    pending, seen = list(reversed(wanted)), set()
    while pending:
        element = pending.pop()
        if element not in seen:
            seen.add(element)
            yield element
            node = sketch.producers.get(element[0])
            if node is not None and not is_root(node):
                pending += reversed(operands_at(node, element[1]))
