"""Sequences and optional values whose length is known while compiling. They leave no trace in the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import ValidationError, require
from sketchfuse.ir.graph import Value
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis

from ..shaping import joined, stacked
from .call import Call
from .known import NEEDS_FIXED_SIZES
from .limits import LONGEST_SEQUENCE
from .operators.indexing import split
from .refusals import Unsupported


@dataclass(frozen=True, eq=False)
class Listed:
    tensors: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Nothing:
    """An optional value that is empty. One that is not is simply its element."""


Held: TypeAlias = Value | Listed | Nothing
"""What a name in a model stands for."""

Translation: TypeAlias = Callable[[Call, Sequence[Held | None]], Held]
"""Given the operands as they are. In the call, those that are not tensors count as left out."""


def _sequence(operands: Sequence[Held | None]) -> list[Value]:
    if not isinstance(operands[0], Listed):
        raise ValidationError("its first input must be a sequence")
    return list(operands[0].tensors)


def _listed(tensors: Sequence[Value]) -> Listed:
    require(len(tensors) <= LONGEST_SEQUENCE, f"a sequence may hold {LONGEST_SEQUENCE} tensors at most")
    return Listed(tuple(tensors))


def _position(call: Call, length: int, last: int) -> int:
    (position, *others) = call.integers("position") or (last,)
    require(not others and -length <= position <= last, f"a sequence of {length} has no position {position}")
    return position + length if position < 0 else position


def _at(call: Call, operands: Sequence[Held | None]) -> Held:
    tensors, position = _sequence(operands), call.operand("position")
    is_uniform = len({tensor.type for tensor in tensors}) == 1
    if position and is_uniform and not isinstance(call.sizes.element(position), int):
        return _joined(call, tensors, 0, True).apply(ops.Gather(), position.reshape(())).value
    return tensors[_position(call, len(tensors), len(tensors) - 1)]


def _insert(call: Call, operands: Sequence[Held | None]) -> Held:
    tensors, tensor = _sequence(operands), call.required("tensor")
    tensors.insert(_position(call, len(tensors), len(tensors)), tensor.value)
    return _listed(tensors)


def _erase(call: Call, operands: Sequence[Held | None]) -> Held:
    tensors = _sequence(operands)
    require(tensors, "the sequence is empty")
    del tensors[_position(call, len(tensors), len(tensors) - 1)]
    return _listed(tensors)


def _joined(call: Call, tensors: Sequence[Value], axis: int, is_new: bool) -> Term:
    require(tensors, "the sequence is empty")
    terms = [Term(call.builder, tensor) for tensor in tensors]
    axis = normalise_axis(axis, terms[0].rank + is_new)
    return stacked(terms, axis) if is_new else joined(terms, axis)


def _split(call: Call, operands: Sequence[Held | None]) -> Held:
    x, given = call.required("input"), call.operand("split")
    axis = normalise_axis(call["axis"], x.rank)
    if given and given.rank:
        return _listed([part.value for part in split(call, x, axis, call.dimensions("split"))])
    (size,), extent = call.dimensions("split") or (1,), x.shape[axis]
    require(index.at_most(1, size), "the parts cannot be empty")
    count = index.ceiling_divide(extent, size)
    if not isinstance(count, int):
        raise Unsupported(f"the length of its sequence {NEEDS_FIXED_SIZES}")
    require(count <= LONGEST_SEQUENCE, f"a sequence may hold {LONGEST_SEQUENCE} tensors at most")
    parts = split(call, x, axis, [index.minimum(size, extent - at * size) for at in range(count)])
    return _listed([(part if given or call["keepdims"] else part.squeeze([axis])).value for part in parts])


def _is_present(operands: Sequence[Held | None]) -> bool:
    return any(isinstance(operand, Value | Listed) for operand in operands)


def _element(call: Call, operands: Sequence[Held | None]) -> Held:
    require(_is_present(operands), "the optional value is empty")
    return operands[0] or Nothing()


TRANSLATIONS: dict[str, Translation] = {
    "ConcatFromSequence": lambda call, held: _joined(call, _sequence(held), call["axis"], bool(call["new_axis"])).value,
    "Optional": lambda call, held: next(filter(None, held), Nothing()),
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda call, held: call.term(_is_present(held), DType.BOOL).value,
    "SequenceAt": _at,
    "SequenceConstruct": lambda call, held: _listed([term.value for term in call.operands]),
    "SequenceEmpty": lambda call, held: Listed(()),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda call, held: call.term(len(_sequence(held)), DType.I64).value,
    "SplitToSequence": _split,
}
