"""Operators that cut, join, pad or look up."""

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.components.index_maps import PadMode
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis, static

from ..call import Call, Translation
from ..known import NEEDS_FIXED_SIZES
from ..refusals import Unsupported
from .elementwise import direct

_BEYOND_ANY_AXIS = 2**40


def _slice(call: Call) -> Term:
    result, starts, ends = call.x, call.dimensions("starts"), call.dimensions("ends")
    axes = [normalise_axis(axis, result.rank) for axis in call.integers("axes") or range(len(starts))]
    steps = call.integers("steps") or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length")
    require(len(set(axes)) == len(axes) and 0 not in steps, "an axis is named twice, or a step is zero")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = result.shape[axis]
        low, high = (0, extent) if step > 0 else (-1, extent - 1)
        start, end = _from_start(start, extent), _from_start(end, extent)
        first = index.clamp(start, 0, high)
        # An end that overshoots the other one gives a count of 0 unclamped. Each clamp would repeat the extent, and
        # so double the size of its expression at every slice of a range.
        distance = index.minimum(end, high) - index.maximum(start, 0) if step > 0 else first - index.maximum(end, low)
        count = index.maximum(index.ceiling_divide(distance, min(abs(step), _BEYOND_ANY_AXIS)), 0)
        result = result.slice(axis, 0 if count == 0 else first, count, 1 if count in (0, 1) else step)
    return result


def _from_start(position: Dimension, extent: Dimension) -> Dimension:
    """A negative position counts from the end. With a range of sizes, it may be negative in some runs only."""
    return position + extent * index.clamp(-position, 0, 1)


def _split(call: Call) -> list[Term]:
    axis, parts = normalise_axis(call["axis"], call.x.rank), len(call.wanted)
    extent, sizes = call.x.shape[axis], call.dimensions("split")
    require(call["num_outputs"] in (None, parts), f"num_outputs is not the {parts} outputs that the node has")
    if not sizes:
        each = index.ceiling_divide(extent, parts)
        if call.version < 18 and each * parts != extent:
            require(not isinstance(extent, int), f"{extent} elements do not make {parts} equal parts")
            raise Unsupported(f"whether {extent} elements make {parts} equal parts {NEEDS_FIXED_SIZES}")
        sizes = (*(each,) * (parts - 1), extent - each * (parts - 1))
    require(len(sizes) == parts and sum(sizes) == extent, f"the sizes do not cut {extent} elements into {parts} parts")
    results: list[Term] = []
    start: Dimension = 0
    for size in sizes:
        results.append(call.x.slice(axis, start, size))
        start += size
    return results


def _concat(call: Call) -> Term:
    first, *others = call.operands
    return first.apply(ops.Concat(call["axis"]), *others) if others else first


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
            x = x.slice(axis, start, x.shape[axis] - start - end)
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
    require(x.shape[:batch] == tuples.shape[:batch], "the operands' batch axes differ")
    row = Term.positions(call.builder, index.product(x.shape[:batch]))
    row = row.reshape((*x.shape[:batch], *(1,) * (tuples.rank - 1 - batch)))
    for place, extent in enumerate(x.shape[batch : batch + depth]):
        # Looking a subscript up among its axis's positions wraps a negative one, and checks each on its own.
        subscript = Term.positions(call.builder, extent).apply(ops.Gather(), tuples.slice(-1, place, 1).squeeze([-1]))
        row = row * extent + subscript if batch or place else subscript
    return x.reshape((index.product(x.shape[: batch + depth]), *x.shape[batch + depth :])).apply(ops.Gather(), row)


def _triangle(call: Call) -> Term:
    x, diagonal = call.x, call.operand("k")
    require(x.rank >= 2, "needs at least two axes")
    offsets = Term.positions(call.builder, x.shape[-1]) - Term.positions(call.builder, x.shape[-2], 1)
    edge = 0 if diagonal is None else diagonal.reshape(()).cast(DType.I64)
    return (offsets >= edge if call["upper"] else offsets <= edge).select(x, 0)


TRANSLATIONS: dict[str, Translation] = {
    "Concat": _concat,
    "Gather": direct(ops.Gather, "axis"),
    "GatherElements": direct(ops.GatherElements, "axis"),
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Trilu": _triangle,
}
