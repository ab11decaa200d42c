"""The algebra that lets reductions which depend on one another share one loop, a chunk at a time.

A sum of `h(x) * k(r)`, where `r` is an earlier reduction, does not have to wait for `r`:

- A factor that is the same for every term is *deferred*: it multiplies the finished sum.
- `exp(x - r)`, where `r` is the maximum of `x`, uses the maximum so far. When that rises, the sum so far is
  *repaired*, by `exp(old - new)`. Deferring `exp(-r)` would be as exact, but would overflow.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from .. import index, ops
from ..graph import Node, Value
from ..ops.components.index_maps import IndexMap, Subscripts
from ..types import TensorType
from . import placement
from .sketch import Sketch, is_literal
from .verdict import Refusal


@dataclass(frozen=True)
class Element:
    value: Value
    at: Subscripts


@dataclass(frozen=True)
class Factor(Element):
    divides: bool


@dataclass(frozen=True)
class Term:
    """What a sum adds up, with the deferred factors taken out."""

    value: Value
    nodes: tuple[Node, ...] = ()
    """New nodes, which compute it from the sketch's values."""
    deferred: tuple[Factor, ...] = ()
    guarded: Element | None = None
    """The weights, if those that are NaN count as 0, as PyTorch has it for a row that is wholly masked."""


def defer_factors(stage: Sketch, operand: Element, along: index.Variable, results: Collection[Value]) -> Term:
    """Take out the factors that are among `results`, and that do not change `along` the sum."""
    value, node = operand.value, stage.producers.get(operand.value)
    if node is None:
        return Term(value)

    def inner(number: int) -> Term:
        return defer_factors(stage, Element(*placement.operands_at(node, operand.at)[number]), along, results)

    match node.operator:
        case ops.Cast() if value.dtype.arithmetic == node.inputs[0].dtype.arithmetic:
            # A kernel rounds to 16 bits only what it stores, so the cast goes with the factor before it.
            term = inner(0)
            return term if term.deferred else Term(value)
        case IndexMap():
            return _rebuilt(node, inner(0))
        case ops.Where() if _replaces_nan_with_zero(stage, node):
            term = inner(2)
            return replace(term, guarded=Element(term.value, operand.at)) if term.deferred else Term(value)
        case ops.Mul() | ops.Div() if value.dtype.is_float:
            divides = isinstance(node.operator, ops.Div)
            for kept, other in ((0, 1),) if divides else ((0, 1), (1, 0)):
                factor = _through_index_maps(stage, Element(*placement.operands_at(node, operand.at)[other]))
                is_fixed = along not in index.variables_in(*factor.at)
                if factor.value in results and is_fixed and node.inputs[kept].shape == value.shape:
                    term = inner(kept)
                    if not term.guarded:
                        return replace(term, deferred=(*term.deferred, Factor(factor.value, factor.at, divides)))
            # A mask or a scale may stand after the normalisation, and a thin product multiplies by its values here.
            for kept in (0,) if divides else (0, 1):
                if (term := inner(kept)).deferred and not (term.guarded and divides):
                    return _rebuilt(node, term, kept)
    return Term(value)


def running_maximum(sketch: Sketch, term: Element, unfinished: Collection[Value]) -> Element | None:
    """The maximum for which a sum of these terms is repaired; None if they need no `unfinished` value."""
    if term.value not in unfinished:
        return None
    node = sketch.producers[term.value]
    refusal = Refusal("stream", f"{term.value.name!r} needs the end of an earlier reduction")
    if not isinstance(node.operator, IndexMap | ops.Mul | ops.Div | ops.Exp):
        raise refusal
    operands = [Element(*operand) for operand in placement.operands_at(node, term.at)]
    waiting = [operand for operand in operands if operand.value in unfinished]
    if len(waiting) > 1 or (isinstance(node.operator, ops.Div) and waiting[0] is operands[1]):
        raise refusal
    if not isinstance(node.operator, ops.Exp):
        return running_maximum(sketch, waiting[0], unfinished)
    difference = sketch.producers[waiting[0].value]
    if isinstance(difference.operator, ops.Sub) and difference.inputs[0] not in unfinished:
        scores, maximum = (Element(*operand) for operand in placement.operands_at(difference, waiting[0].at))
        reduction = sketch.producers[maximum.value]
        if _is_reduction(reduction, "max") and reduction.inputs[0] is scores.value:
            return maximum
    raise refusal


def is_normalised(sketch: Sketch, term: Term, guarded: Element) -> bool:
    """Whether the term's only deferred factor divides these weights by their own sum."""
    if len(term.deferred) != 1:
        return False
    (factor,) = term.deferred
    node: Node | None = sketch.producers[factor.value]
    if node and not factor.divides:
        is_reciprocal = isinstance(node.operator, ops.Div) and _is_number(node.inputs[0], 1)
        node = sketch.producers.get(node.inputs[1]) if is_reciprocal else None
    weights = _through_index_maps(sketch, guarded).value
    is_positive = weights in sketch.producers and isinstance(sketch.producers[weights].operator, ops.Exp)
    return node is not None and _is_reduction(node, "sum") and node.inputs[0] is weights and is_positive


def _rebuilt(node: Node, operand: Term, position: int = 0) -> Term:
    """The node on an operand that has lost some factors."""
    if not operand.deferred:
        return Term(node.output)
    result = Value(f"{node.output.name}.unscaled", TensorType(operand.value.dtype, node.output.shape))
    inputs = (*node.inputs[:position], operand.value, *node.inputs[position + 1 :])
    return replace(operand, value=result, nodes=(*operand.nodes, replace(node, inputs=inputs, outputs=(result,))))


def _through_index_maps(sketch: Sketch, element: Element) -> Element:
    while (node := sketch.producers.get(element.value)) is not None and isinstance(node.operator, IndexMap):
        element = Element(*placement.operands_at(node, element.at)[0])
    return element


def _replaces_nan_with_zero(sketch: Sketch, where: Node) -> bool:
    condition, zero, kept = where.inputs
    negation = sketch.producers.get(condition)
    test = sketch.producers.get(negation.inputs[0]) if negation and isinstance(negation.operator, ops.Not) else None
    is_test = test is not None and isinstance(test.operator, ops.Equal) and test.inputs == (kept, kept)
    return is_test and _is_number(zero, 0) and kept.shape == where.output.shape


def _is_reduction(node: Node, kind: str) -> bool:
    return isinstance(node.operator, ops.Reduce) and node.operator.kind == kind


def _is_number(value: Value, number: float) -> bool:
    return is_literal(value) and bool(value.data == number)
