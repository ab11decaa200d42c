"""Operators that pick elements by their values. How many is measured in each run, or folded if it is known."""

import math
from collections.abc import Sequence

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis

from ...shaping import flat, stacked
from .. import bodies
from ..call import Call, Translation
from ..known import any_element
from .indexing import checked_positions
from .scattering import scatter


def _true_positions(call: Call, x: Term) -> Term:
    """The row-major positions of the elements that are not zero."""

    def find() -> Term:
        flags = flat(x).cast(DType.BOOL)
        everywhere = Term.positions(call.builder, flags.shape[0])
        flag = any_element(call.evaluator.describe(flags.value))
        if flag is None or flag.low:  # There are none, or all are sure to be true.
            return everywhere
        ones = flags.cast(DType.I64)
        count = call.sizes.measure(ones.reduce("sum", [0]), "its number of results", flags.shape[0])
        places = flags.select(ones.apply(ops.CumulativeSum(0)) - 1, -1)
        return scatter(call, ones.like(0).broadcast((count,)), places, everywhere, 0)

    # A mask is often used many times, and the results' sizes are then known to agree.
    return call.sizes.remember((_true_positions, x.value), find)


def _subscripts(positions: Term, shape: Sequence[Dimension]) -> list[Term]:
    """Of row-major positions."""
    quotients = (positions / stride for stride in index.dense_strides(shape))
    return [quotient.apply(ops.Mod(), shape[axis]) if axis else quotient for axis, quotient in enumerate(quotients)]


def _non_zero(call: Call) -> Term:
    positions = _true_positions(call, call.x)
    return call.folded(stacked(_subscripts(positions, call.x.shape or (1,))))


def _compress(call: Call) -> Term:
    x, condition = call.operands
    require(condition.rank == 1 and condition.dtype == DType.BOOL, "the condition must be a vector of bool")
    x, axis = (flat(x), 0) if call["axis"] is None else (x, normalise_axis(call["axis"], x.rank))
    condition = condition.slice(0, 0, index.minimum(condition.shape[0], x.shape[axis]))
    return x.apply(ops.Gather(axis), _true_positions(call, condition))


def _top(call: Call) -> list[Term]:
    x, axis = call.x, normalise_axis(call["axis"], call.x.rank)
    counts = call.dimensions("K", x.shape[axis]) if call["k"] is None else (call["k"],)
    require(len(counts) == 1 and index.at_most(0, counts[0]), "K must be one number, from 0 up")
    is_largest = call["largest"] != 0
    if counts == (1,) and is_largest and index.at_most(1, x.shape[axis]):
        positions = x.apply(ops.ArgMax(axis))
    else:
        positions = call.folded(x.apply(ops.ArgSort(axis, index.minimum(counts[0], x.shape[axis]), is_largest)))
        positions = call.refit(positions, replace_at(x.shape, axis, counts[0]))
    return [x.apply(ops.GatherElements(axis), positions), positions]


def _suppression(call: Call) -> Term:
    boxes, scores = call.operands[:2]
    require(boxes.rank == scores.rank == 3, "takes boxes [batch, N, 4] and scores [batch, classes, N]")
    total = scores.shape[2]
    boxes = call.refit(boxes, (scores.shape[0], total, 4))
    first, second = boxes.slice(2, 0, 2), boxes.slice(2, 2, 2)
    if call["center_point_box"]:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = first.apply(ops.Minimum(), second), first.apply(ops.Maximum(), second)
    limit = (call.operand("max_output_boxes_per_class") or call.term(0, DType.I64)).reshape(())
    count = call.sizes.measure(limit.apply(ops.Maximum(), 0).apply(ops.Minimum(), total), "its limit", total)
    overlap, floor = (
        (call.operand(name) or scores.like(default)).reshape(())
        for name, default in (("iou_threshold", 0), ("score_threshold", -math.inf))
    )
    kept = call.folded(low.apply(ops.Concat(2), high).apply(ops.Suppress(count), scores, overlap, floor))
    places = _true_positions(call, kept >= 0)
    image, kind, _ = (subscripts.reshape((*places.shape, 1)) for subscripts in _subscripts(places, kept.shape))
    return image.apply(ops.Concat(1), kind, flat(kept).apply(ops.Gather(), places).reshape(image.shape))


def _row_order(call: Call, rows: Term) -> Term:
    """The positions of a matrix's rows in lexicographic order: a stable sort by each column, from the last."""

    def by_column(order: Term, column: Term) -> Term:
        return order.apply(ops.Gather(), call.folded(column.apply(ops.Gather(), order).apply(ops.ArgSort())))

    order, columns = Term.positions(call.builder, rows.shape[0]), rows.transpose((1, 0)).flip(0)
    if isinstance(count := columns.shape[0], int) and not call.builder.depends_on_data(rows.value):
        for at in range(count):
            order = by_column(order, columns.slice(0, at, 1).squeeze([0]))
        return order
    (order,), _ = bodies.loop(
        call.sizes, lambda _, carried, row: bodies.Turn([by_column(*carried, *row)]), [order], [columns], count
    )
    return order


def _unique(call: Call) -> list[Term]:
    x, axis = (flat(call.x), 0) if call["axis"] is None else (call.x, normalise_axis(call["axis"], call.x.rank))
    total, others = x.shape[axis], [at for at in range(x.rank) if at != axis]
    rows = x.transpose((axis, *others)).reshape((total, index.product(x.shape[at] for at in others)))
    rows = rows.cast(DType.U8) if x.dtype == DType.BOOL else rows
    order, everywhere = _row_order(call, rows), Term.positions(call.builder, total)
    ordered = rows.apply(ops.Gather(), order)
    earlier = ordered.apply(ops.Gather(), (everywhere - 1).apply(ops.Maximum(), 0))
    is_same = ordered.equals(earlier) | ~(ordered.equals(ordered) | earlier.equals(earlier))
    is_new = ~is_same.cast(DType.U8).reduce("min", [1]).cast(DType.BOOL).reshape((total,)) | everywhere.equals(0)
    starts = _true_positions(call, is_new)
    firsts = order.apply(ops.Gather(), starts)
    counts = starts.apply(ops.Pad((0,), (1,)), total).slice(0, 1, starts.shape[0]) - starts
    groups = is_new.cast(DType.I64).apply(ops.CumulativeSum(0)) - 1
    inverse = scatter(call, groups.like(0).broadcast((total,)), order, groups, 0)
    if not call["sorted"]:
        by_appearance = call.folded(firsts.apply(ops.ArgSort()))
        firsts, counts = (vector.apply(ops.Gather(), by_appearance) for vector in (firsts, counts))
        inverse = call.folded(by_appearance.apply(ops.ArgSort())).apply(ops.Gather(), inverse)
    return [x.apply(ops.Gather(axis), firsts), firsts, inverse, counts]


def _one_hot(call: Call) -> Term:
    positions, depth, values = call.operands
    count = call.sizes.measure(depth.cast(DType.I64), "its 'depth'")
    axis, positions = normalise_axis(call["axis"], positions.rank + 1), positions.cast(DType.I64)
    positions = positions.reshape((*positions.shape[:axis], 1, *positions.shape[axis:]))
    if call.version >= 11:
        positions = (positions < 0).select(positions + count, positions)
    off, on = (call.refit(flat(values), (2,)).slice(0, at, 1).reshape(()) for at in range(2))
    return Term.positions(call.builder, count, positions.rank - axis - 1).equals(positions).select(on, off)


def _reverse_sequence(call: Call) -> Term:
    x, lengths = call.operands
    batch, time = call["batch_axis"], call["time_axis"]
    require(x.rank >= 2 and {batch, time} == {0, 1}, "batch_axis and time_axis must be the first two axes")
    lengths = checked_positions(call.refit(lengths, (x.shape[batch],)), x.shape[time] + 1)
    lengths = lengths.reshape((x.shape[batch], *[1] * (x.rank - batch - 1)))
    places = Term.positions(call.builder, x.shape[time], x.rank - time - 1)
    return x.apply(ops.GatherElements(time), (places < lengths).select(lengths - 1 - places, places).broadcast(x.shape))


TRANSLATIONS: dict[str, Translation] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppression,
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "TopK": _top,
    "Unique": _unique,
}
