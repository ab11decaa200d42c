"""Operators that write at positions which are data."""

import math

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.components.serial import Update
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis, static

from ..call import Call, Translation
from ..limits import LARGEST_FOLD
from .indexing import checked_positions, rows_named_by
from .layers import setting, sliding_of

_KINDS: dict[str, Update] = {
    "none": "replace",
    "add": "sum",
    "mul": "product",
    "max": "max",
    "min": "min",
    "mean": "sum",
}


def scatter(call: Call, x: Term, positions: Term, updates: Term, axis: int, kind: Update = "replace") -> Term:
    """As `ops.Scatter`, but as a lookup where the positions are known, since that fuses."""
    positions, extent = call.folded(positions), x.shape[axis]
    known, count = positions.value.data, updates.shape[axis]
    is_list = count != 0 and positions.shape == replace_at((1,) * x.rank, axis, count)
    replaces_slices = is_list and kind == "replace" and replace_at(updates.shape, axis, extent) == x.shape
    if known is None or not replaces_slices or not isinstance(extent, int) or extent > LARGEST_FOLD:
        return call.folded(x.apply(ops.Scatter(axis, kind), positions, updates))
    sources, (landing,) = np.full(extent, -1), np.nonzero((known.ravel() >= 0) & (known.ravel() < extent))
    sources[known.ravel()[landing]] = landing
    is_updated = call.term((sources >= 0).reshape(-1, *[1] * (x.rank - axis - 1)), DType.BOOL)
    return is_updated.select(updates.apply(ops.Gather(axis), call.term(np.maximum(sources, 0), DType.I32)), x)


def _reduced(call: Call, x: Term, positions: Term, updates: Term, axis: int) -> Term:
    reduction = call["reduction"] or "none"
    require(reduction in _KINDS, f"reduction must be one of {', '.join(_KINDS)}")
    if reduction == "none":
        return scatter(call, x, positions, updates, axis)
    wide = DType.I64 if x.dtype == DType.BOOL or (reduction == "mean" and x.dtype.is_integer) else x.dtype.arithmetic
    result = scatter(call, x.cast(wide), positions, updates.cast(wide), axis, _KINDS[reduction])
    if reduction == "mean":
        one = result.like(1)
        counts = scatter(call, one.broadcast(x.shape), positions, one.broadcast(updates.shape), axis, "sum")
        # A mean of integers is rounded down.
        result = (result - result.apply(ops.Mod(), counts) if wide.is_integer else result) / counts
    return result.cast(x.dtype)


def _scatter_elements(call: Call) -> Term:
    x, positions, updates = call.operands
    axis = normalise_axis(call["axis"], x.rank)
    require(positions.rank == x.rank, "the indices must have the data's rank")
    shape = replace_at(tuple(map(index.minimum, positions.shape, x.shape)), axis, positions.shape[axis])
    positions = checked_positions(call.refit(positions, shape), x.shape[axis])
    return _reduced(call, x, positions, call.refit(updates, shape), axis)


def _scatter_nd(call: Call) -> Term:
    x, tuples, updates = call.operands
    require(tuples.rank >= 1, "the indices need an axis")
    (depth,) = static(tuples.shape[-1:], "the length of an index")
    require(depth <= x.rank, f"an index cannot have {depth} subscripts")
    rows, inner = rows_named_by(call, tuples, x.shape[:depth]), index.product(x.shape[depth:])
    count = index.product(tuples.shape[:-1])
    updates = call.refit(updates, (*tuples.shape[:-1], *x.shape[depth:])).reshape((count, inner))
    table = x.reshape((index.product(x.shape[:depth]), inner))
    return _reduced(call, table, rows.broadcast(tuples.shape[:-1]).reshape((count, 1)), updates, 0).reshape(x.shape)


def _tensor_scatter(call: Call) -> Term:
    cache, update = call.operands[:2]
    axis, starts = normalise_axis(call["axis"], cache.rank), call.operand("write_indices")
    require(axis > 0 and call["mode"] in ("linear", "circular"), "the axis cannot be 0, and mode is linear or circular")
    require(update.rank == cache.rank, "the update must have the cache's rank")
    length = update.shape[axis]
    update = call.refit(update, replace_at(cache.shape, axis, length))
    if length == 0:
        return cache
    sources = Term.positions(call.builder, cache.shape[axis], cache.rank - axis - 1)
    if starts:
        sources -= call.refit(starts, cache.shape[:1]).reshape((-1, *[1] * (cache.rank - 1)))
    if call["mode"] == "circular":
        sources = sources.apply(ops.Mod(), cache.shape[axis])
    nearest = sources.apply(ops.Minimum(), length - 1).apply(ops.Maximum(), 0)
    return sources.equals(nearest).select(update.apply(ops.GatherElements(axis), nearest.broadcast(cache.shape)), cache)


def _max_unpool(call: Call) -> Term:
    x, positions = call.operands[:2]
    rank = x.rank - 2
    require(rank >= 1, "the source needs a batch axis, a channel axis and at least one more")
    window = sliding_of(call, setting(call, "kernel_shape", rank, 1))
    axes = zip(x.shape[2:], window.stride, window.size, window.before, window.after, strict=True)
    space = ((extent - 1) * stride + size - before - after for extent, stride, size, before, after in axes)
    shape = call.dimensions("output_shape") or (*x.shape[:2], *space)
    total = index.product(shape)
    positions = checked_positions(call.refit(positions, x.shape).reshape((x.value.type.elements,)), total)
    return scatter(call, x.like(0).broadcast((total,)), positions, x.reshape(positions.shape), 0).reshape(shape)


def _columns_to_image(call: Call) -> Term:
    x, space, window = call.x, call.dimensions("image_shape"), call.integers("block_shape")
    rank = len(space)
    require(x.rank == 3 and len(window) == rank > 0, "takes [N, C * window, blocks], and a block size for each axis")
    sliding = sliding_of(call, window)
    require(min(window) > 0 and x.shape[1] % math.prod(window) == 0, "the block does not divide the second axis")
    # Its axes are those of the window, and then those along which it moves.
    positions, is_inside = call.term(0, DType.I64), call.term(True, DType.BOOL)
    for at, extent in enumerate(space):
        stride, before = sliding.stride[at], sliding.before[at]
        count: Dimension = (before + extent + sliding.after[at] - sliding.span[at]) // stride + 1
        taps = Term.positions(call.builder, window[at], 2 * rank - at - 1) * sliding.dilation[at]
        places = taps + Term.positions(call.builder, count, rank - at - 1) * stride - before
        positions, is_inside = positions * extent + places, is_inside & (places >= 0) & (places < extent)
    channels, listed = x.shape[1] // math.prod(window), positions.value.type.elements
    planes = x.shape[0] * channels
    updates = call.refit(x, (*x.shape[:2], listed // math.prod(window))).reshape((planes, listed)).widened()
    positions = is_inside.select(positions, -1).reshape((1, listed))
    image = scatter(call, updates.like(0).broadcast((planes, index.product(space))), positions, updates, 1, "sum")
    return image.reshape((x.shape[0], channels, *space)).cast(x.dtype)


TRANSLATIONS: dict[str, Translation] = {
    "Col2Im": _columns_to_image,
    "MaxUnpool": _max_unpool,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
}
