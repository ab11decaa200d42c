"""The arrangements of several roots that can be one kernel. Each splits into parts with a domain of their own."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from .. import ops
from ..graph import Node, Value
from ..ops.components.contractions import Contraction
from ..ops.components.index_maps import Permutation
from . import placement
from .product import Product
from .sketch import Sketch, is_literal
from .verdict import Refusal


@dataclass(frozen=True)
class Siblings:
    """Products of one left operand: a single product with their columns side by side, and an epilogue each."""

    branches: tuple[Sketch, ...]


@dataclass(frozen=True)
class Chain:
    """Each stage's only output is the first operand of the next one's root, and is passed on a tile at a time."""

    stages: tuple[Sketch, ...]


@dataclass(frozen=True)
class Attention:
    """A softmax along the last axis, between two matmuls."""

    scores: Sketch
    """The first matmul with its scale and mask. Its only output is what the softmax takes."""
    context: Sketch
    """The second matmul and its epilogue. Its root's first operand is what the softmax gives."""
    zeroes_nan: bool = False
    """Whether a row of the softmax that is NaN counts as zeros, as PyTorch has it for a query that sees no key."""


Compound = Siblings | Chain | Attention


def compound(sketch: Sketch) -> Compound:
    """Split a sketch whose form is compound, or raise `Refusal`."""
    first, second = sketch.roots[:2]
    if any(isinstance(root.operator, ops.Reduce | ops.CumulativeSum) for root in sketch.roots):
        return _attention(sketch)
    return _siblings(sketch) if second.inputs[0] is first.inputs[0] else _chain(sketch)


def parts(sketch: Sketch) -> tuple[Sketch, ...]:
    """The pieces of any sketch that have one domain each."""
    if placement.form(sketch) is not placement.Form.COMPOUND:
        return (sketch,)
    match compound(sketch):
        case Siblings(pieces) | Chain(pieces):
            return pieces
        case Attention(scores, context):
            return scores, context


def _siblings(sketch: Sketch) -> Siblings:
    def shared(root: Node) -> object:
        if not isinstance(root.operator, Contraction) or Product.of(root).groups != 1:
            raise Refusal("siblings", "only ungrouped convolutions and matmuls can share their input")
        return root.operator, root.inputs[0], Product.of(root).window, root.output.rank

    if len(set(map(shared, sketch.roots))) > 1:
        raise Refusal("siblings", "the products do not read their input in the same way")
    branches = tuple(sketch.part(sketch.downstream([root.output]) & set(sketch.outputs)) for root in sketch.roots)
    if any(len(branch.roots) != 1 for branch in branches):
        raise Refusal("siblings", "the products' epilogues meet")
    _require_all_stored(sketch, branches)
    return Siblings(branches)


def _chain(sketch: Sketch) -> Chain:
    links = [root.inputs[0] for root in sketch.roots[1:]]
    wanted = [*([link] for link in links), sketch.outputs]
    stages = tuple(sketch.part(outputs, links[:number]) for number, outputs in enumerate(wanted))
    if any(stage.roots != (root,) for stage, root in zip(stages, sketch.roots, strict=True)):
        raise Refusal("depth-first", "each root must feed the next one, and nothing else")
    for number, (stage, following) in enumerate(pairwise(stages)):
        _require_in_place(stage)
        _require_sole_reader(sketch, links[number], following.roots[0], "depth-first")
    _require_all_stored(sketch, stages[-1:])
    return Chain(stages)


def _attention(sketch: Sketch) -> Attention:
    match [root.operator for root in sketch.roots]:
        case [ops.MatMul(), ops.Reduce(kind="max"), ops.Reduce(kind="sum"), ops.MatMul()]:
            first, largest, total, second = sketch.roots
        case _:
            raise Refusal("one-root", "a reduction shares a kernel with a product only in attention")
    logits, weights = largest.inputs[0], second.inputs[0]
    shares, rearrangements, zeroes_nan = _trace_weights(sketch, weights)
    if not _is_softmax(sketch, logits, largest, total, shares):
        raise Refusal("attention", "what lies between the two matmuls is not a softmax along the last axis")
    scores, context = sketch.part([logits]), sketch.part(sketch.outputs, [weights])
    if scores.roots != (first,) or context.roots != (second,):
        raise Refusal("attention", "the scores or their softmax are needed elsewhere")
    if second.output.shape[:-1] != weights.shape[:-1]:
        raise Refusal("attention", "the values broadcast the scores")
    if len({value.dtype.arithmetic for value in (first.output, logits, weights)}) > 1:
        raise Refusal("attention", "the products and the softmax are not computed in one type")
    # The softmax may see the heads in another shape, if its rows are the same and they are put back.
    at = placement.variables(first.output.shape)
    reached = placement.place(scores, at).at[logits]
    keeps_rows = (reached[-1], logits.shape[-1]) == (at[-1], first.output.shape[-1]) and shares.shape == logits.shape
    for operator, operand in rearrangements:
        reached = placement.require_simple(operator.destination(reached, operand.shape), operand)
    if not keeps_rows or (reached, weights.shape) != (at, first.output.shape):
        raise Refusal("attention", f"{logits.name!r} is rearranged between the roots")
    _require_sole_reader(sketch, weights, second, "attention")
    _require_all_stored(sketch, (context,))
    return Attention(scores, context, zeroes_nan)


def _trace_weights(sketch: Sketch, value: Value) -> tuple[Value, list[tuple[Permutation, Value]], bool]:
    """Go back through what exporters put after a softmax: rearrangements, a cast to 16 bits, and zeros for NaN.

    Gives the value reached, each rearrangement since with its operand, and whether NaN became zero.
    """
    rearrangements: list[tuple[Permutation, Value]] = []
    zeroes_nan = False
    while (node := sketch.producers.get(value)) is not None:
        operand = node.inputs[-1] if node.inputs else value
        if isinstance(node.operator, Permutation):
            rearrangements.insert(0, (node.operator, operand))
        elif _zeroes_nan(sketch, value):
            zeroes_nan = True
        elif not isinstance(node.operator, ops.Cast) or value.dtype.arithmetic != operand.dtype:
            break
        value = operand
    return value, rearrangements, zeroes_nan


def _zeroes_nan(sketch: Sketch, value: Value) -> bool:
    match _operands(sketch, value, ops.Where):
        case (condition, zero, kept) if is_literal(zero) and zero.data == 0 and kept.shape == value.shape:
            tests = [_operands(sketch, each, ops.Equal) for each in _operands(sketch, condition, ops.Not)]
            return tests == [(kept, kept)]
    return False


def _operands(sketch: Sketch, value: Value, operator: type) -> tuple[Value, ...]:
    """Of the node that computes a value, if it has this operator."""
    node = sketch.producers.get(value)
    return node.inputs if node is not None and isinstance(node.operator, operator) else ()


def _is_softmax(sketch: Sketch, logits: Value, largest: Node, total: Node, weights: Value) -> bool:
    operands = partial(_operands, sketch)

    def is_reciprocal(value: Value) -> bool:
        match operands(value, ops.Div):
            case (one, divisor):
                return divisor is total.output and is_literal(one) and bool(one.data == 1)
        return False

    (powers,) = total.inputs
    scaled = operands(weights, ops.Mul)
    return (
        largest.output.shape == total.output.shape == (*logits.shape[:-1], 1)
        and [operands(each, ops.Sub) for each in operands(powers, ops.Exp)] == [(logits, largest.output)]
        and (
            operands(weights, ops.Div) == (powers, total.output)
            or (powers in scaled and any(map(is_reciprocal, scaled)))
        )
    )


def _require_in_place(stage: Sketch) -> None:
    domain, (link,) = placement.anchor(stage), stage.outputs
    at = placement.variables(domain.shape)
    if link.shape != domain.shape or placement.place(stage, at).at[link] != at:
        raise Refusal("depth-first", f"{link.name!r} is rearranged between the roots")


def _require_sole_reader(sketch: Sketch, link: Value, root: Node, rule: str) -> None:
    uses = sum(node.inputs.count(link) for node in sketch.nodes)
    if uses != 1 or link in sketch.outputs:
        raise Refusal(rule, f"{link.name!r} is needed by more than {root.output.name!r}")


def _require_all_stored(sketch: Sketch, pieces: tuple[Sketch, ...]) -> None:
    if sum(len(piece.outputs) for piece in pieces) != len(sketch.outputs):
        raise Refusal("one-domain", "a tensor would be stored, but the kernel's loops do not cover it")
