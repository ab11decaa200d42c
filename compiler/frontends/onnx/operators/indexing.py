"""Operators that cut, join, pad or look up."""

from collections.abc import Sequence

from sketchfuse.ir import fitting, index, ops
from sketchfuse.ir.errors import ValidationError, require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.components.conditional_reads import PadMode
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis, static

from ...shaping import joined
from ..call import Call, Translation
from ..elements import Unknown
from .elementwise import direct

_BEYOND_ANY_AXIS = 2**40


def _slice(call: Call) -> Term:
    result, starts, ends = call.x, call.elements("starts"), call.elements("ends")
    axes = [normalise_axis(axis, result.rank) for axis in call.integers("axes") or range(len(starts))]
    steps = call.elements("steps") or (1,) * len(starts)
    require(all(bounds.dtype.is_integer for bounds in call.operands[1:]), "starts, ends and steps must hold integers")
    require(len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length")
    require(len(set(axes)) == len(axes) and 0 not in steps, "an axis is named twice, or a step is zero")
    for at, (axis, start, end, step) in enumerate(zip(axes, starts, ends, steps, strict=True)):
        if isinstance(start, Unknown) or isinstance(end, Unknown) or not isinstance(step, int):
            result = _slice_by_data(call, result, axis, at, (start, step) == (0, 1))
            continue
        extent = result.shape[axis]
        low, high = (0, extent) if step > 0 else (-1, extent - 1)
        start, end = _from_start(start, extent), _from_start(end, extent)
        first = index.clamp(start, 0, high)
        # An end that overshoots the other one gives a count of 0 unclamped. Each clamp would repeat the extent, and
        # so double the size of its expression at every slice of a range.
        distance = index.minimum(end, high) - index.maximum(start, 0) if step > 0 else first - index.maximum(end, low)
        count = index.maximum(index.ceiling_divide(distance, min(abs(step), _BEYOND_ANY_AXIS)), 0)
        first, count = fitting.simplified(first), fitting.simplified(count)
        try:
            result = result.slice(axis, 0 if count == 0 else first, count, 1 if count in (0, 1) else step)
        except ValidationError:
            # It lies within the axis, but over several wide ranges the proof may give up. A lookup needs none.
            result = result.apply(ops.Gather(axis), Term.positions(call.builder, count) * step + first)
    return result


def _slice_by_data(call: Call, x: Term, axis: int, at: int, is_prefix: bool) -> Term:
    """Kernels work out where the slice starts and how long it is, and the length is measured."""
    extent = x.shape[axis]
    step = (call.item("steps", at) if call.operand("steps") else call.term(1, DType.I64)).cast(DType.I64)
    step = step.apply(ops.Clamp(-_BEYOND_ANY_AXIS, _BEYOND_ANY_AXIS))
    backwards = (step < 0).cast(DType.I64)

    def edge(name: str, least: Term) -> Term:
        given = call.item(name, at).cast(DType.I64)
        position = (given < 0).select(given + extent, given)
        return position.apply(ops.Maximum(), least).apply(ops.Minimum(), step.like(extent) - backwards)

    first, end = edge("starts", step.like(0)), edge("ends", -backwards)
    length = ((end - first + step - step.apply(ops.Sign())) / step).apply(ops.Maximum(), 0)
    count = call.sizes.measure(length, "its length", extent)
    if is_prefix:
        return x.slice(axis, 0, index.minimum(count, extent))
    return x.apply(ops.Gather(axis), first + Term.positions(call.builder, count) * step)


def _from_start(position: Dimension, extent: Dimension) -> Dimension:
    """A negative position counts from the end. With a range of sizes, it may be negative in some runs only."""
    return position + extent * index.clamp(-position, 0, 1)


def _split(call: Call) -> list[Term]:
    axis, parts = normalise_axis(call["axis"], call.x.rank), len(call.wanted)
    extent, sizes = call.x.shape[axis], call.dimensions("split", call.x.shape[axis])
    require(call["num_outputs"] in (None, parts), f"num_outputs is not the {parts} outputs that the node has")
    if not sizes:
        size = index.ceiling_divide(extent, parts)
        sizes = (*(size,) * (parts - 1), size if call.version < 18 else index.maximum(extent - size * (parts - 1), 0))
    require(len(sizes) == parts, f"the sizes do not cut {extent} elements into {parts} parts")
    return split(call, call.x, axis, sizes)


def split(call: Call, x: Term, axis: int, sizes: Sequence[Dimension]) -> list[Term]:
    whole = call.try_refit(x, replace_at(x.shape, axis, sum(sizes)))
    require(whole.shape[axis] == sum(sizes), f"the sizes do not cut {x.shape[axis]} elements into {len(sizes)} parts")
    return [whole.slice(axis, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


def _pad(call: Call) -> Term:
    x, pads = call.x, call.dimensions("pads")
    axes = [normalise_axis(axis, x.rank) for axis in (call.integers("axes") if call.operand("axes") else range(x.rank))]
    require(len(pads) == 2 * len(axes), f"needs {2 * len(axes)} pads, not {len(pads)}")
    before: list[Dimension] = [0] * x.rank
    after = before.copy()
    for axis, start, end in zip(axes, pads, pads[len(axes) :], strict=False):
        before[axis], after[axis] = start, end

    def grow(x: Term, *operands: Term | None) -> Term:
        starts, ends = (tuple(index.maximum(count, 0) for count in side) for side in (before, after))
        # A result that stays empty needs nothing to copy from.
        mode: PadMode = "constant" if (0, 0, 0) in zip(starts, x.shape, ends, strict=True) else call["mode"]
        return x.apply(ops.Pad(starts, ends, mode), *operands) if set(starts + ends) - {0} else x

    def cut(x: Term) -> Term:
        for axis in axes:
            start, end = index.maximum(-before[axis], 0), index.maximum(-after[axis], 0)
            x = call.refit(x, replace_at(x.shape, axis, index.maximum(x.shape[axis], start + end)))
            x = x.slice(axis, start, fitting.simplified(x.shape[axis] - start - end))
        return x

    # Negative padding cuts. It may cut into a constant fill, whereas the other modes copy from what is left.
    if call["mode"] != "constant":
        return grow(cut(x))
    fill = x.like(call["value"]) if call["value"] else call.operand("constant_value")
    return cut(grow(x, None if fill is None or 0 in fill.shape else fill.reshape(())))


def _gather_nd(call: Call) -> Term:
    x, tuples = call.operands
    batch = call["batch_dims"] or 0
    require(0 <= batch < min(x.rank, tuples.rank), "batch_dims must be below the rank of both operands")
    (depth,) = static(tuples.shape[-1:], "the length of an index")
    require(1 <= depth <= x.rank - batch, f"an index cannot have {depth} subscripts")
    tuples = call.refit(tuples, (*x.shape[:batch], *tuples.shape[batch:]))
    rows = rows_named_by(call, tuples, x.shape[batch : batch + depth])
    if batch:
        first = Term.positions(call.builder, index.product(x.shape[:batch])) * index.product(x.shape[batch:][:depth])
        rows += first.reshape((*x.shape[:batch], *(1,) * (tuples.rank - 1 - batch)))
    return x.reshape((index.product(x.shape[: batch + depth]), *x.shape[batch + depth :])).apply(ops.Gather(), rows)


def checked_positions(positions: Term, extent: Dimension) -> Term:
    """Looking indices up among an axis's positions wraps the negative ones, and checks them all."""
    return Term.positions(positions.builder, extent).apply(ops.Gather(), positions)


def rows_named_by(call: Call, tuples: Term, shape: Sequence[Dimension]) -> Term:
    """The row-major position in `shape` of each tuple of subscripts along the last axis."""
    rows = call.term(0, DType.I64)
    for place, extent in enumerate(shape):
        subscripts = checked_positions(_part(call, tuples, tuples.rank - 1, place).squeeze([-1]), extent)
        rows = rows * extent + subscripts if place else subscripts
    return rows


def _part(call: Call, x: Term, axis: int, position: int) -> Term:
    """One slice. Subscripts have often just been joined, and taking the part that went in saves storing them."""
    node = call.builder.producers.get(x.value)
    operands = [Term(call.builder, value) for value in node.inputs] if node else []
    match node and node.operator:
        case ops.Transpose(order):
            return _part(call, operands[0], order[axis], position).transpose(order)
        case ops.Concat(along) if along % x.rank == axis and all(part.shape[axis] == 1 for part in operands):
            return operands[position]
    return x.slice(axis, position, 1)


def _triangle(call: Call) -> Term:
    x, diagonal = call.x, call.operand("k")
    require(x.rank >= 2, "needs at least two axes")
    offsets = Term.positions(call.builder, x.shape[-1]) - Term.positions(call.builder, x.shape[-2], 1)
    edge = 0 if diagonal is None else diagonal.reshape(()).cast(DType.I64)
    return (offsets >= edge if call["upper"] else offsets <= edge).select(x, 0)


TRANSLATIONS: dict[str, Translation] = {
    "Concat": lambda call: joined(call.operands, call["axis"]),
    "Gather": direct(ops.Gather, "axis"),
    "GatherElements": direct(ops.GatherElements, "axis"),
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Trilu": _triangle,
}
