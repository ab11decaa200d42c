"""The operators that hold graphs: If, Loop, Scan and SequenceMap."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx import GraphProto

from sketchfuse.ir import index
from sketchfuse.ir.errors import ValidationError, require
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis, static

from ..shaping import stacked
from . import bodies
from .call import Call
from .elements import Unknown, is_number
from .limits import LONGEST_SEQUENCE, MOST_COUNTED_TURNS
from .refusals import Unsupported
from .sequences import Held, Listed

ReadBody: TypeAlias = Callable[[GraphProto, Sequence[Held]], Sequence[Held]]
"""Appends a graph's nodes, given its inputs, and gives its outputs."""

Translation: TypeAlias = Callable[[Call, Sequence[Held | None], ReadBody], Sequence[Held | None]]


def _terms(call: Call, held: Sequence[Held | None]) -> list[Term]:
    if not all(isinstance(item, Value) for item in held):
        raise Unsupported("a sequence or an optional value cannot pass through it")
    return [Term(call.builder, item) for item in held if isinstance(item, Value)]


def _if(call: Call, operands: Sequence[Held | None], read: ReadBody) -> Sequence[Held | None]:
    condition, sides = call.required("cond"), (call["then_branch"], call["else_branch"])
    require(condition.dtype == DType.BOOL, f"the condition must be bool, not {condition.dtype}")
    require(
        all(len(side.output) == len(call.wanted) for side in sides), f"each branch needs {len(call.wanted)} outputs"
    )
    if is_number(truth := call.sizes.element(condition)):
        return read(sides[0] if truth else sides[1], ())
    # For each side that has been read, the length of each result that is a sequence.
    lengths: list[list[int | None]] = []

    def tensors_of(side: GraphProto) -> list[Term]:
        results = [result for position, result in enumerate(read(side, ())) if call.wants(position)]
        lengths.append([len(result.tensors) if isinstance(result, Listed) else None for result in results])
        if lengths[0] != lengths[-1]:
            raise Unsupported("its branches give sequences of two lengths", call.builder.inputs_behind(condition.value))
        groups = (result.tensors if isinstance(result, Listed) else [result] for result in results)
        return _terms(call, [item for group in groups for item in group])

    merged = bodies.branch(call.sizes, condition, lambda: tensors_of(sides[0]), lambda: tensors_of(sides[1]))
    values = (term.value for term in merged)
    held = (
        next(values) if count is None else Listed(tuple(next(values) for _ in range(count))) for count in lengths[0]
    )
    return [next(held) if is_wanted else None for is_wanted in call.wanted]


def _loop(call: Call, operands: Sequence[Held | None], read: ReadBody) -> Sequence[Held | None]:
    body, initial, starts = call["body"], operands[2:], call.operand("cond")
    require(None not in initial, "a carried value is missing")
    require(len(body.input) == 2 + len(initial) <= len(body.output) + 1, "the body does not match the carried values")
    require(len(call.wanted) < len(body.output), f"gives at most {len(body.output) - 1} outputs")
    wanted_rows = [at for at in range(len(initial), len(call.wanted)) if call.wants(at)]

    def turn(number: Term, carried: Sequence[Held]) -> tuple[Term, Sequence[Held], list[Term]]:
        # Within a turn the condition is true. A body may declare these two as vectors of one element.
        shapes = ((1,) * len(formal.type.tensor_type.shape.dim) for formal in body.input)
        given = (term.reshape(next(shapes)).value for term in (number, call.term(True, DType.BOOL)))
        goes_on, *results = read(body, [*given, *carried])
        return _terms(call, [goes_on])[0], results[: len(initial)], _terms(call, [results[at] for at in wanted_rows])

    def step(number: Term, carried: Sequence[Term], _: Sequence[Term]) -> bodies.Turn:
        goes_on, following, rows = turn(number, [term.value for term in carried])
        return bodies.Turn(_terms(call, following), rows, goes_on)

    if all(isinstance(start, Value) for start in initial):
        count, limit = _count_or_limit(call)
        last, rows = bodies.conditional_loop(call.sizes, step, _terms(call, initial), (), count, starts, limit)
        finals: Sequence[Held] = [term.value for term in last]
    else:
        finals, rows = _unrolled(call, turn, [start for start in initial if start])
    by_position = {at: row.value for at, row in zip(wanted_rows, rows, strict=True)}
    return [*finals, *(by_position.get(at) for at in range(len(initial), len(call.wanted)))]


def _count_or_limit(call: Call) -> tuple[Dimension | None, Term | None]:
    """`M` as a count if it follows from sizes, or as a limit if it is data. Neither if it is absent or huge."""
    if (given := call.operand("M")) is None:
        return None, None
    count = call.sizes.element(given)
    if isinstance(count, Unknown):
        return None, given.reshape(())
    return index.maximum(count, 0) if index.largest(count) <= MOST_COUNTED_TURNS else None, None


def _unrolled(
    call: Call, turn: Callable[[Term, Sequence[Held]], tuple[Term, Sequence[Held], list[Term]]], carried: Sequence[Held]
) -> tuple[Sequence[Held], list[Term]]:
    """A sequence has its length only while compiling, so a loop that carries one runs then."""
    count, *_ = call.integers("M") or (LONGEST_SEQUENCE + 1,)
    goes_on, rows = call.operand("cond"), []
    for number in range(count):
        truth = call.sizes.element(goes_on) if goes_on else True
        if goes_on and not is_number(truth):
            problem = "it carries a sequence, so its number of turns must be known while compiling"
            raise Unsupported(problem, call.builder.inputs_behind(goes_on.value))
        if not truth:
            break
        require(number < LONGEST_SEQUENCE, f"a loop that carries a sequence may make {LONGEST_SEQUENCE} turns at most")
        goes_on, carried, row = turn(call.term(number, DType.I64), carried)
        rows.append(row)
    if not rows and any(call.wanted[len(carried) :]):
        raise Unsupported("it makes no turn, so its stacked outputs have no shape")
    return carried, list(map(stacked, zip(*rows, strict=True)))


def _scan(call: Call, operands: Sequence[Held | None], read: ReadBody) -> Sequence[Held | None]:
    if call.version >= 9:
        return [term.value for term in _scan_one(call, _terms(call, operands), read)]
    # In opset 8 every operand has a batch axis too.
    if operands[0] is not None:
        raise Unsupported("sequence_lens is not supported; it left Scan in opset 9")
    terms = _terms(call, operands[1:])
    (batch,) = static(terms[0].shape[:1], "the batch")
    require(0 < batch <= LONGEST_SEQUENCE, f"the batch must be from 1 to {LONGEST_SEQUENCE}")
    results = [_scan_one(call, [term.slice(0, at, 1).squeeze([0]) for term in terms], read) for at in range(batch)]
    return [stacked(rows).value for rows in zip(*results, strict=True)]


def _scan_one(call: Call, operands: Sequence[Term], read: ReadBody) -> list[Term]:
    body, states = call["body"], len(operands) - call["num_scan_inputs"]
    require(0 <= states < len(operands) == len(body.input), "the body does not match the states and scanned inputs")
    require(states <= len(body.output), "the body must give every state")

    def setting(name: str, count: int) -> Sequence[int]:
        require(len(call[name] or ()) in (0, count), f"{name} needs {count} values")
        return call[name] or (0,) * count

    scanned, output_count = [], len(body.output) - states
    directions = setting("scan_input_directions" if call.version >= 9 else "directions", len(operands) - states)
    for x, axis, is_reversed in zip(
        operands[states:], setting("scan_input_axes", len(directions)), directions, strict=True
    ):
        axis = normalise_axis(axis, x.rank)
        x = x.transpose((axis, *range(axis), *range(axis + 1, x.rank)))
        scanned.append(x.flip(0) if is_reversed else x)
    count = min((x.shape[0] for x in scanned), key=index.size)
    scanned = [call.refit(x, replace_at(x.shape, 0, count)) for x in scanned]

    def step(_: Term, carried: Sequence[Term], rows: Sequence[Term]) -> bodies.Turn:
        results = _terms(call, read(body, [term.value for term in (*carried, *rows)]))
        return bodies.Turn(results[:states], results[states:])

    results, outputs = bodies.loop(call.sizes, step, operands[:states], scanned, count)
    for y, axis, is_reversed in zip(
        outputs, setting("scan_output_axes", output_count), setting("scan_output_directions", output_count), strict=True
    ):
        axis = normalise_axis(axis, y.rank)
        results.append((y.flip(0) if is_reversed else y).transpose((*range(1, axis + 1), 0, *range(axis + 1, y.rank))))
    return results


def _sequence_map(call: Call, operands: Sequence[Held | None], read: ReadBody) -> Sequence[Held | None]:
    lengths = {len(operand.tensors) for operand in operands if isinstance(operand, Listed)}
    if not isinstance(operands[0], Listed) or len(lengths) != 1:
        raise ValidationError("its first input must be a sequence, and any other sequences as long")
    rows = []
    for at in range(lengths.pop()):
        given = [operand.tensors[at] if isinstance(operand, Listed) else operand for operand in operands if operand]
        rows.append([term.value for term in _terms(call, read(call["body"], given))])
    return [Listed(tuple(row[at] for row in rows)) for at in range(len(call["body"].output))]


TRANSLATIONS: dict[str, Translation] = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
