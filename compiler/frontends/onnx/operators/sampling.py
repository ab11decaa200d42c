"""Operators that interpolate an image at places which are data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.resize import cubic_filter
from sketchfuse.ir.ops.composites.terms import Term, real
from sketchfuse.ir.types import DType, static

from .. import bodies
from ..call import Call, Translation
from .indexing import checked_positions
from .layers import sliding_of

_FARTHEST = 2.0**29
"""A place beyond this is moved in to it, so that it has an i32."""
_MOST_SAMPLES = 2**15
"""Along one side of a bin of RoiAlign, so that a region of absurd size still ends its loop."""


class _Taps(NamedTuple):
    """Along one axis. Both end in an axis of the few elements that each place blends."""

    positions: Term
    weights: Term


def _taps(places: Term, mode: str) -> _Taps:
    places = places.apply(ops.Clamp(-_FARTHEST, _FARTHEST)).reshape((*places.shape, 1))
    if mode == "nearest":
        return _Taps(places.apply(ops.Round()).cast(DType.I32), places.like(1).broadcast(places.shape))
    reach = 1 if mode == "linear" else 2
    positions = places.apply(ops.Floor()) + (Term.positions(places.builder, 2 * reach) + (1 - reach)).cast(places.dtype)
    distances = (positions - places).apply(ops.Abs())
    return _Taps(
        positions.cast(DType.I32), places.like(1) - distances if mode == "linear" else cubic_filter(distances, -0.75)
    )


def _nearest_inside(positions: Term, extent: Dimension) -> Term:
    return positions.apply(ops.Minimum(), extent - 1).apply(ops.Maximum(), 0)


def _with_zeros(taps: _Taps, extent: Dimension) -> _Taps:
    inside = _nearest_inside(taps.positions, extent)
    return _Taps(inside, inside.equals(taps.positions).select(taps.weights, 0))


def _reflected(taps: _Taps, extent: Dimension, about_centres: bool) -> _Taps:
    period = index.maximum(2 * extent - 2 * about_centres, 1)
    positions = taps.positions.apply(ops.Mod(), period)
    return _Taps(positions.apply(ops.Minimum(), positions.like(period - (not about_centres)) - positions), taps.weights)


def _terms(x: Term, images: Term, axes: Sequence[_Taps]) -> Term:
    """Each tap of `[N, C, *space]` times its weight, as `[*places, taps, C]`. `images` says where each place lies."""
    rows = images.cast(DType.I64).reshape((*images.shape, 1))
    weights = x.like(1).reshape((1,))
    for extent, taps in zip(x.shape[2:], axes, strict=True):
        rows = (rows * extent).reshape((*rows.shape, 1)) + _before_last(taps.positions.cast(DType.I64))
        weights = weights.reshape((*weights.shape, 1)) * _before_last(taps.weights)
        rows, weights = _merge_last_axes(rows), _merge_last_axes(weights)
    pixels = x.transpose((0, *range(2, x.rank), 1)).reshape((x.shape[0] * index.product(x.shape[2:]), x.shape[1]))
    weights = weights.reshape((*weights.shape, 1))
    # An element whose weight is zero takes no part, even if it is infinite or NaN.
    return weights.equals(0).select(0, pixels.apply(ops.Gather(), rows) * weights)


def _merge_last_axes(x: Term) -> Term:
    return x.reshape((*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _before_last(x: Term) -> Term:
    return x.reshape((*x.shape[:-1], 1, x.shape[-1]))


def _blend(x: Term, images: Term, axes: Sequence[_Taps]) -> Term:
    return _terms(x, images, axes).reduce("sum", [-2]).squeeze([-2])


def _grid_sample(call: Call) -> Term:
    x, grid = call.operands
    rank, mode, is_aligned = x.rank - 2, call["mode"].removeprefix("bi"), bool(call["align_corners"])
    require(rank >= 1 and grid.rank == x.rank, "takes [N, C, *space] and a grid of the same rank")
    require(mode in ("nearest", "linear", "cubic"), "mode must be nearest, linear or cubic")
    require(call["padding_mode"] in ("zeros", "border", "reflection"), "padding_mode has an unknown value")
    grid = real(call.builder, call.refit(grid, (x.shape[0], *grid.shape[1:-1], rank)).value)
    source = x.widened() if x.dtype.is_float or mode == "nearest" else x.cast(grid.dtype)
    axes = []
    for axis, extent in enumerate(x.shape[2:]):
        shifted = grid.slice(-1, rank - 1 - axis, 1).squeeze([-1]) + 1
        taps = _taps(shifted / 2 * (extent - 1) if is_aligned else (shifted * extent - 1) / 2, mode)
        taps = _Taps(taps.positions, taps.weights.cast(DType.U8 if x.dtype == DType.BOOL else source.dtype))
        if call["padding_mode"] == "reflection":
            axes.append(_reflected(taps, extent, is_aligned))
        else:
            zeroed = _with_zeros(taps, extent)
            axes.append(zeroed if call["padding_mode"] == "zeros" else _Taps(zeroed.positions, taps.weights))
    source = source.cast(axes[0].weights.dtype)
    result = _blend(source, Term.positions(call.builder, x.shape[0], rank), axes)
    return result.transpose((0, rank + 1, *range(1, rank + 1))).cast(x.dtype)


def _roi_align(call: Call) -> Term:
    """A loop takes one sample of every bin in each turn, since a region's size may decide how many it has."""
    x, regions, images = real(call.builder, call.x.value), *call.operands[1:]
    bins, ratio, is_mean = (call["output_height"], call["output_width"]), call["sampling_ratio"], call["mode"] == "avg"
    require(x.rank == 4 and regions.rank == 2 and min(*bins, ratio + 1) > 0, "takes [N, C, H, W], [R, 4] and [R]")
    require(is_mean or call["mode"] == "max", "mode must be avg or max")
    count, is_centred = regions.shape[0], call["coordinate_transformation_mode"] == "half_pixel"
    images = checked_positions(call.refit(images, (count,)), x.shape[0]).reshape((count, 1, 1))
    corners = (
        call.refit(regions, (count, 4)).widened().reshape((count, 1, 4)) * call["spatial_scale"] - 0.5 * is_centred
    )
    starts = [corners.slice(2, 1 - axis, 1) for axis in range(2)]
    sides = [corners.slice(2, 3 - axis, 1) - starts[axis] for axis in range(2)]
    steps = [(side if is_centred else side.apply(ops.Maximum(), 1)) / bins[axis] for axis, side in enumerate(sides)]
    grids = [
        call.term(ratio, DType.I64)
        if ratio
        else step.apply(ops.Ceil()).apply(ops.Clamp(0, _MOST_SAMPLES)).cast(DType.I64)
        for step in steps
    ]
    samples = (grids[0] * grids[1]).broadcast((count, 1, 1))

    def take(turn: Term, carried: Sequence[Term], _: Sequence[Term]) -> bodies.Turn:
        axes = []
        for axis, within in enumerate((turn / grids[1], turn.apply(ops.Mod(), grids[1]))):
            extent, bin_number = x.shape[2 + axis], Term.positions(call.builder, bins[axis], 1 - axis).cast(x.dtype)
            offset = (within.cast(x.dtype) + 0.5) * steps[axis] / grids[axis].cast(x.dtype)
            places = starts[axis] + bin_number * steps[axis] + offset
            taps = _taps(_nearest_inside(places, extent), "linear")
            is_near = ((places >= -1) & (places <= extent)).reshape((*places.shape, 1))
            axes.append(_Taps(_nearest_inside(taps.positions, extent), is_near.select(taps.weights, 0)))
        (total,), found = carried, _terms(x, images, axes).reduce("sum" if is_mean else "max", [-2]).squeeze([-2])
        following = total + found if is_mean else turn.equals(0).select(found, total.apply(ops.Maximum(), found))
        return bodies.Turn([(turn < samples).reshape((count, 1, 1, 1)).select(following, total)])

    zeros = x.like(0).broadcast((count, *bins, x.shape[1]))
    if ratio:
        (result,), _ = bodies.loop(call.sizes, take, [zeros], (), ratio * ratio)
    else:
        most = samples.reduce("max", [0]).reshape(())
        (result,), _ = bodies.conditional_loop(call.sizes, take, [zeros], (), None, limit=most)
    if is_mean:
        result /= samples.apply(ops.Maximum(), 1).cast(x.dtype).reshape((count, 1, 1, 1))
    return result.transpose((0, 3, 1, 2)).cast(call.x.dtype)


def _deformable_convolution(call: Call) -> Term:
    x, weights, offsets = (real(call.builder, operand.value) for operand in call.operands[:3])
    rank, groups, fields = x.rank - 2, call["group"], call["offset_group"]
    require(rank >= 1 and weights.rank == offsets.rank == x.rank, "X, W and offset need one rank, 3 or more")
    outputs, per_group, *window = static(weights.shape, "the weights' shape")
    (batch, channels), space, area = x.shape[:2], offsets.shape[2:], math.prod(window)
    require(min(groups, fields) > 0 and channels == per_group * groups, "the groups do not match the channels")
    require(channels % fields == 0 and outputs % groups == 0, "the groups do not divide the channels")
    sliding = sliding_of(call, tuple(window))
    offsets = call.refit(offsets, (batch, fields * area * rank, *space)).reshape(
        (batch * fields, *window, rank, *space)
    )
    axes = []
    for axis, extent in enumerate(x.shape[2:]):
        taps = Term.positions(call.builder, window[axis], 2 * rank - axis - 1) * sliding.dilation[axis]
        starts = Term.positions(call.builder, space[axis], rank - axis - 1) * sliding.stride[axis]
        regular = taps + starts - sliding.before[axis]
        places = offsets.slice(1 + rank, axis, 1).squeeze([1 + rank]) + regular.cast(x.dtype)
        axes.append(_with_zeros(_taps(places, "linear"), extent))
    source = x.reshape((batch * fields, channels // fields, *x.shape[2:]))
    pixels = index.product(space)
    columns = _blend(source, Term.positions(call.builder, batch * fields, 2 * rank), axes)
    columns = columns.reshape((batch, fields, area, pixels, channels // fields))
    if mask := call.operand("mask"):
        columns *= call.refit(mask, (batch, fields * area, *space)).widened().reshape((*columns.shape[:-1], 1))
    columns = columns.transpose((0, 1, 4, 2, 3)).reshape((batch, channels * area, *space))
    bias = call.operand("B")
    filters = weights.reshape((outputs, per_group * area, *[1] * rank))
    return columns.apply(ops.Conv(groups=groups), filters, bias and bias.widened()).cast(call.x.dtype)


TRANSLATIONS: dict[str, Translation] = {
    "DeformConv": _deformable_convolution,
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
}
