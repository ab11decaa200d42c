"""Reductions, scans and normalisations."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.components.reductions import Kind
from sketchfuse.ir.ops.composites.normalisations import inverse_rms
from sketchfuse.ir.ops.composites.terms import Term, real
from sketchfuse.ir.types import DType, normalise_axis

from ...shaping import padded
from .. import bodies
from ..call import Call, Translation
from ..refusals import Unsupported
from ..tensors import element_type
from .elementwise import direct
from .shapes import flatten

Axes = Sequence[int]


def _reduction(formula: Callable[[Term, Axes], Term]) -> Translation:
    def translate(call: Call) -> Term:
        axes: Axes = call.integers("axes")
        if not axes and not call["noop_with_empty_axes"]:
            axes = range(call.x.rank)
        result = formula(call.x, axes).cast(call.x.dtype)
        return result if call["keepdims"] else result.squeeze(axes)

    return translate


def _plain(kind: Kind, x: Term, axes: Axes) -> Term:
    return (x.cast(DType.U8) if x.dtype == DType.BOOL else x).reduce(kind, axes)


def _real(x: Term) -> Term:
    return x.widened() if x.dtype.is_float else x.cast(DType.F64)


def _sum_of_squares(x: Term, axes: Axes) -> Term:
    return (x * x).reduce("sum", axes)


def _log_sum_exp(x: Term, axes: Axes) -> Term:
    x = _real(x)
    peak = x.reduce("max", axes)
    shift = (peak.apply(ops.Abs()) < math.inf).select(peak, 0)
    return (x - shift).apply(ops.Exp()).reduce("sum", axes).apply(ops.Log()) + shift


def _position(make: Callable[[int, bool], Operator], call: Call) -> Term:
    result = call.x.apply(make(call["axis"], bool(call["select_last_index"])))
    return result if call["keepdims"] else result.squeeze([call["axis"]])


def _cumulative(is_product: bool, call: Call) -> Term:
    axes = call.integers("axis")
    require(len(axes) == 1, "the axis must be one number")
    axis = normalise_axis(axes[0], call.x.rank)
    x, extent = call.x.flip(axis) if call["reverse"] else call.x, call.x.shape[axis]

    def delayed(x: Term, distance: int) -> Term:
        return padded(x, axis, distance, 0, 1 if is_product else None).slice(axis, 0, extent)

    x = delayed(x, 1) if call["exclusive"] else x
    if is_product:
        # Each round doubles the number of factors in every element.
        x = x.widened()
        for level in range(max(index.largest(extent) - 1, 0).bit_length()):
            x *= delayed(x, 1 << level)
    results = x.cast(call.x.dtype) if is_product else x.apply(ops.CumulativeSum(axis))
    return results.flip(axis) if call["reverse"] else results


def _determinant(call: Call) -> Term:
    """Gaussian elimination. Each turn takes the largest pivot of a column, among the rows that have given none."""
    require(call.x.rank >= 2, "takes matrices")
    *batch, _, size = call.x.shape
    matrices = real(call.builder, call.refit(call.x, (*batch, size, size)).value)
    rows = Term.positions(call.builder, size, 1)

    def eliminate(turn: Term, carried: Sequence[Term], _: Sequence[Term]) -> bodies.Turn:
        x, is_free, product = carried
        column = x.apply(ops.Gather(-1), turn.reshape((1,)))
        chosen = is_free.select(column.apply(ops.Abs()), -1).apply(ops.ArgMax(-2))
        is_pivot = rows.equals(chosen)
        pivot, row = (is_pivot.select(whole, 0).reduce("sum", [-2]) for whole in (column, x))
        passed = (is_free & (rows < chosen)).cast(DType.I32).reduce("sum", [-2])
        factors = pivot.equals(0).select(0, column / pivot)
        signed = passed.apply(ops.And(), 1).equals(1).select(-pivot, pivot)
        return bodies.Turn([x - factors * row, is_free & ~is_pivot, product * signed])

    initial = [
        matrices,
        call.term(True, DType.BOOL).broadcast((*batch, size, 1)),
        matrices.like(1).broadcast((*batch, 1, 1)),
    ]
    (*_, product), _ = bodies.loop(call.sizes, eliminate, initial, (), size) if size != 0 else (initial, [])
    return product.reshape(batch).cast(call.x.dtype)


def _along_axis(apply: Callable[[Term, int], Term], call: Call) -> Term:
    """Before opset 13, Softmax and its kin span `axis` and every axis after it."""
    x, axis = call.x, normalise_axis(call["axis"], call.x.rank)
    if call.version >= 13 or index.product(x.shape[axis + 1 :]) == 1:
        return apply(x, axis)
    return apply(flatten(x, axis), 1).reshape(x.shape)


def _hardmax(x: Term, axis: int) -> Term:
    if x.shape[axis] == 0:
        return x
    return Term.positions(x.builder, x.shape[axis], x.rank - axis - 1).equals(x.apply(ops.ArgMax(axis))).cast(x.dtype)


def _batch_norm(call: Call) -> Term:
    if call["training_mode"] or any(call.wanted[1:]):
        raise Unsupported("training is not supported; export the model in evaluation mode")
    x, *statistics = call.operands
    if x.rank == 1 or call["spatial"] == 0:
        # Then each element of a sample has statistics of its own.
        x, statistics = flatten(x, 1), [statistic.reshape((-1,)) for statistic in statistics]
    return x.apply(ops.BatchNorm(call["epsilon"]), *statistics).reshape(call.x.shape)


def _layer_norm(call: Call) -> list[Term]:
    result = call.x.apply(ops.LayerNorm(call["axis"], call["epsilon"]), *call.operands[1:])
    if not any(call.wanted[1:]):
        return [result]
    x, axes = call.x.widened(), range(call["axis"] % call.x.rank, call.x.rank)
    mean, stash = x.mean(axes), element_type(call["stash_type"])
    return [result, mean.cast(stash), inverse_rms(x - mean, axes, call["epsilon"]).cast(stash)]


def _mean_variance_norm(call: Call) -> Term:
    x, axes = real(call.builder, call.x.value), call["axes"] or range(call.x.rank)
    centred = x - x.mean(axes)
    epsilon = 1e-9 if call["epsilon"] is None else call["epsilon"]
    return (centred / ((centred * centred).mean(axes).apply(ops.Sqrt()) + epsilon)).cast(call.x.dtype)


def _rms_norm(call: Call) -> Term:
    x, scale = call.operands
    source = x if x.dtype == scale.dtype else x.widened()
    return source.apply(ops.RmsNorm(call["axis"], call["epsilon"]), scale).cast(scale.dtype)


def _group_norm(call: Call) -> Term:
    x, *affine = call.operands
    groups = call["num_groups"]
    if call.version < 21 and x.rank >= 2 and groups > 0:
        affine = [vector.repeat(0, x.shape[1] // groups) if vector.shape == (groups,) else vector for vector in affine]
    if _is_ranged_image(x, groups) and all(vector.shape == x.shape[1:2] for vector in affine):
        return _normalised_by_channel(x, groups, call["epsilon"], *affine)
    return x.apply(ops.GroupNorm(groups, call["epsilon"]), *affine)


def _instance_norm(call: Call) -> Term:
    """Before opset 18, a group norm is exported as an instance norm of a reshaped image."""
    x, scale, bias = call.operands
    node = call.builder.producers.get(x.value)
    if node and isinstance(node.operator, ops.Reshape) and x.rank == 3 and scale.shape == bias.shape == x.shape[1:2]:
        image, groups = Term(call.builder, node.inputs[0]), x.shape[1]
        if isinstance(groups, int) and _is_ranged_image(image, groups) and image.shape[0] == x.shape[0]:
            affine = (vector.repeat(0, image.shape[1] // groups) for vector in (scale, bias))
            return _normalised_by_channel(image, groups, call["epsilon"], *affine).reshape(x.shape)
    return x.apply(ops.InstanceNorm(call["epsilon"]), scale, bias)


def _is_ranged_image(x: Term, groups: int) -> bool:
    has_groups = x.rank >= 4 and isinstance(x.shape[1], int) and groups > 0 and x.shape[1] % groups == 0
    return has_groups and bool(index.symbols(*x.shape[2:]))


def _normalised_by_channel(image: Term, groups: int, epsilon: float, scale: Term, bias: Term) -> Term:
    """A group norm that sums each channel first, and never reshapes the image. Splitting the channels would leave
    vectors a few lanes, and merging them with the pixels would divide by a size of the run at every element."""
    x, (batch, channels), ones = real(image.builder, image.value), image.shape[:2], (1,) * (image.rank - 2)

    def group_mean(terms: Term) -> Term:
        by_group = terms.mean(range(2, x.rank)).reshape((batch, groups, channels // groups))
        return by_group.mean([2]).broadcast(by_group.shape).reshape((batch, channels, *ones))

    mean = group_mean(x)
    centred = x - mean
    gain, shift = (vector.widened().reshape((channels, *ones)) for vector in (scale, bias))
    gain /= (group_mean(centred * centred) + epsilon).apply(ops.Sqrt())
    # As `x - mean`, this would be shared with `centred`, which fusion might then store.
    return ((-mean + x) * gain + shift).cast(image.dtype)


TRANSLATIONS: dict[str, Translation] = {
    "ArgMax": partial(_position, ops.ArgMax),
    "ArgMin": partial(_position, ops.ArgMin),
    "BatchNormalization": _batch_norm,
    "CumProd": partial(_cumulative, True),
    "CumSum": partial(_cumulative, False),
    "Det": _determinant,
    "GroupNormalization": _group_norm,
    "Hardmax": partial(_along_axis, _hardmax),
    "InstanceNormalization": _instance_norm,
    "LRN": direct(ops.Lrn, "size", "alpha", "beta", "bias"),
    "LayerNormalization": _layer_norm,
    "LogSoftmax": partial(_along_axis, lambda x, axis: x.apply(ops.LogSoftmax(axis))),
    "LpNormalization": direct(ops.LpNorm, "axis", "p"),
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": _rms_norm,
    "ReduceL1": _reduction(lambda x, axes: x.apply(ops.Abs()).reduce("sum", axes)),
    "ReduceL2": _reduction(lambda x, axes: _sum_of_squares(_real(x), axes).apply(ops.Sqrt())),
    "ReduceLogSum": _reduction(lambda x, axes: _real(x).reduce("sum", axes).apply(ops.Log())),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMax": _reduction(partial(_plain, "max")),
    "ReduceMean": _reduction(lambda x, axes: x.apply(ops.Mean(tuple(axes))) if axes else x),
    "ReduceMin": _reduction(partial(_plain, "min")),
    "ReduceProd": _reduction(partial(_plain, "product")),
    "ReduceSum": _reduction(partial(_plain, "sum")),
    "ReduceSumSquare": _reduction(lambda x, axes: _sum_of_squares(x.widened(), axes)),
    "Softmax": partial(_along_axis, lambda x, axis: x.apply(ops.Softmax(axis))),
}
