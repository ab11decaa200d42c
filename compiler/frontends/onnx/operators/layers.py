"""Matrix products, convolutions, pooling and resampling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.ops.components.reductions import Sliding
from sketchfuse.ir.ops.composites.terms import Term, real
from sketchfuse.ir.types import DType, normalise_axis, shape_text, static

from ....system.limits import checked_type
from ..call import Call, Translation
from ..limits import LONGEST_WINDOW
from ..refusals import Unsupported
from .elementwise import direct


def matrix_product(left: Term, right: Term) -> Term:
    """NumPy's matmul, in which a vector stands for one row or one column."""
    require(left.rank and right.rank, "cannot multiply a scalar")
    rows = left.reshape((1, *left.shape)) if left.rank == 1 else left
    columns = right.reshape((*right.shape, 1)) if right.rank == 1 else right
    return rows.apply(ops.MatMul(), columns).squeeze(axis for axis, each in ((-2, left), (-1, right)) if each.rank == 1)


def swap_last_axes(x: Term) -> Term:
    return x.transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2)) if x.rank >= 2 else x


def _gemm(call: Call) -> Term:
    left, right, *addend = call.operands
    require(right.rank == 2 and (left.rank == 2 or call.version >= 29), "A and B must be matrices")
    left, right = (swap_last_axes(each) if call[flag] else each for each, flag in ((left, "transA"), (right, "transB")))
    alpha, beta = call["alpha"], call["beta"] if addend else 0.0
    if left.dtype != left.dtype.arithmetic and (alpha, beta) != (1, 0):
        # A 16-bit product may overflow where the result does not. A linear layer is one operator, so one kernel
        # adds its bias before rounding, and its weights can stay in 16 bits.
        if (alpha, beta, left.rank) == (1, 1, 2) and addend[0].shape in (right.shape[1:], (1, right.shape[1])):
            return left.apply(ops.InnerProduct(), swap_last_axes(right), addend[0].reshape(right.shape[1:]))
        left, right = left.widened(), right.widened()
    product = matrix_product(left, right)
    dtype = product.dtype if product.dtype.is_float or (alpha.is_integer() and beta.is_integer()) else DType.F64
    result: Term = product.cast(dtype) * alpha
    if beta != 0:
        result += addend[0].cast(dtype) * beta
        require(result.shape == product.shape, "C must broadcast to the product's shape")
    return result.cast(call.x.dtype)


def _setting(call: Call, name: str, count: int, default: int) -> tuple[int, ...]:
    values: tuple[int, ...] = call[name] or (default,) * count
    require(len(values) == count, f"{name} needs {count} values, not {len(values)}")
    require(
        all(default <= each <= LONGEST_WINDOW for each in values), f"{name} must be from {default} to {LONGEST_WINDOW}"
    )
    return values


def _window(call: Call) -> Sliding:
    """The node's window as written, before any automatic padding."""
    rank = call.x.rank - 2
    require(rank >= 1, "the source needs a batch axis, a channel axis and at least one more")
    require(call["auto_pad"] in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "auto_pad has an unknown value")
    size = _setting(call, "kernel_shape", rank, 1)
    if weights := call.operand("W"):
        require(weights.rank == call.x.rank, "the source and the weights differ in rank")
        require(not call["kernel_shape"] or size == weights.shape[2:], "kernel_shape does not match the weights")
        size = static(weights.shape[2:], "the window")
    pads = (0,) * 2 * rank if call["auto_pad"] == "VALID" else _setting(call, "pads", 2 * rank, 0)
    return Sliding(
        size, _setting(call, "strides", rank, 1), _setting(call, "dilations", rank, 1), pads[:rank], pads[rank:]
    )


def _shared_out(call: Call, totals: Sequence[int]) -> tuple[int, ...]:
    """Each axis's total padding as every start and then every end."""
    before = [total // 2 if call["auto_pad"] == "SAME_UPPER" else total - total // 2 for total in totals]
    return (*before, *(total - start for total, start in zip(totals, before, strict=True)))


def _padding(call: Call, window: Sliding) -> tuple[int, ...]:
    if not call["auto_pad"].startswith("SAME"):
        return window.before + window.after
    axes = zip(static(call.x.shape[2:], "the source's spatial shape"), window.span, window.stride, strict=True)
    return _shared_out(
        call, [max((math.ceil(extent / step) - 1) * step + span - extent, 0) for extent, span, step in axes]
    )


def _brief(values: tuple[int, ...]) -> int | tuple[int, ...]:
    """A setting as a person would write it."""
    return values[0] if len(set(values)) == 1 else values


def _conv(call: Call) -> Term:
    window = _window(call)
    stride, pad, dilation = map(_brief, (window.stride, _padding(call, window), window.dilation))
    return call.x.apply(ops.Conv(stride, pad, dilation, call["group"]), *call.operands[1:])


def _conv_transpose(call: Call) -> Term:
    window, space = _window(call), static(call.x.shape[2:], "the source's spatial shape")
    extra = _setting(call, "output_padding", len(space), 0)
    pads, wanted = window.before + window.after, (call["output_shape"] or ())[-len(space) :]
    if not wanted and call["auto_pad"].startswith("SAME"):
        wanted = tuple(extent * step for extent, step in zip(space, window.stride, strict=True))
    if wanted:
        require(len(wanted) == len(space), f"output_shape needs {len(space)} values")
        axes = zip(space, window.stride, window.span, extra, wanted, strict=True)
        totals = [(extent - 1) * step + span + more - size for extent, step, span, more, size in axes]
        # A result longer than the windows reach is lengthened at its end.
        pads = _shared_out(call, [max(total, 0) for total in totals])
        extra = tuple(more - min(total, 0) for more, total in zip(extra, totals, strict=True))
    stride, pad, dilation, output_pad = map(_brief, (window.stride, pads, window.dilation, extra))
    # The operator has a faster form for weights that it can see to be finite.
    x, weights, *bias = call.operands
    makers = (node.operator for node in call.builder.nodes if weights.value in node.outputs)
    weights = weights if isinstance(next(makers, None), ops.DequantizeLinear) else call.folded(weights)
    return x.apply(ops.ConvTranspose(stride, pad, dilation, output_pad, call["group"]), weights, *bias)


def _pool(kind: Literal["max", "average"], call: Call) -> list[Term]:
    x, window = call.x, _window(call)
    pads, rank = _padding(call, window), len(window.size)
    checked_type(
        x.value.type.with_shape([extent + pads[at] + pads[rank + at] for at, extent in enumerate(x.shape[2:])])
    )
    size, stride, pad, dilation = map(_brief, (window.size, window.stride, pads, window.dilation))
    rounds_up = bool(call["ceil_mode"]) and not call["auto_pad"].startswith("SAME")
    result = x.apply(ops.Pool(kind, size, stride, pad, dilation, rounds_up, bool(call["count_include_pad"])))
    if rounds_up and call["count_include_pad"] and dilation != 1:
        rounded_down = ops.Pool(kind, size, stride, pad, dilation).result_types(x.value.type)
        if rounded_down[0] != result.value.type:
            raise Unsupported(
                "ONNX's reference and ONNX Runtime disagree on the divisor of a dilated window that ceil_mode lets "
                "run past the padding; pad the source instead, or clear count_include_pad"
            )
    return [result, _positions_of_maxima(call, result, window, pads)] if call.wants(1) else [result]


def _positions_of_maxima(call: Call, maxima: Term, window: Sliding, pads: Sequence[int]) -> Term:
    """MaxPool's second output: the flat position of each window's first maximum."""
    seen, space, builder = call.x, static(call.x.shape[2:]), call.builder
    rank, area = len(space), math.prod(space)
    flat, inside = call.term(0, DType.I64), call.term(True, DType.BOOL)
    for axis in reversed(range(rank)):
        # Each spatial axis becomes two: the window, and the place in it.
        starts = Term.positions(builder, maxima.shape[2 + axis], 1) * window.stride[axis] - pads[axis]
        places = starts + Term.positions(builder, window.size[axis]) * window.dilation[axis]
        seen = seen.apply(ops.Gather(2 + axis), places.apply(ops.Clamp(0, space[axis] - 1)))
        places = places.reshape((*places.shape, *(1, 1) * (rank - axis - 1)))
        flat += places * math.prod(space[axis + 1 :])
        inside &= (places >= 0) & (places < space[axis])
    taps = range(3, seen.rank, 2)
    peaks = maxima.reshape(1 if axis in taps else extent for axis, extent in enumerate(seen.shape))
    found = ((seen.equals(peaks) | ~seen.equals(seen)) & inside).select(flat, area).reduce("min", taps).squeeze(taps)
    if call["storage_order"]:
        column_major = np.arange(area).reshape(space[::-1]).transpose().ravel()
        found = call.term(column_major, DType.I64).apply(ops.Gather(), found)
    planes = Term.positions(builder, index.product(maxima.shape[:2])).reshape((*maxima.shape[:2], *(1,) * rank))
    return planes * area + found


def _resize(call: Call) -> Term:
    x = call.x
    axes = [normalise_axis(axis, x.rank) for axis in call["axes"] or range(x.rank)]
    scales, sizes = call.numbers("scales"), call.dimensions("sizes")
    require(len(sizes or scales) == len(axes), f"needs {len(axes)} scales or sizes")
    coordinates = call["coordinate_transformation_mode"] or "asymmetric"
    region = call.numbers("roi", decides_shape=False) if coordinates == "tf_crop_and_resize" else ()
    require(len(region) in (0, 2 * len(axes)), f"roi needs {2 * len(axes)} values")
    if sizes:
        scales, sizes = _keeping_aspect(call, sizes, [x.shape[axis] for axis in axes])
    changed = [
        at
        for at, axis in enumerate(axes)
        if (sizes and sizes[at] != x.shape[axis])
        or (scales and scales[at] != 1)
        or region[at :: len(axes)] not in ((), (0, 1))
    ]
    by_rounding = {call["nearest_mode"] or "floor": changed}
    if call["nearest_mode"] is None and call["mode"] == "nearest":
        # Before opset 11 the rounding was unwritten. Runtimes settled on rounding up along each axis that shrinks.
        by_rounding = {
            "ceil": [at for at in changed if scales[at] < 1],
            "floor": [at for at in changed if not scales[at] < 1],
        }
    for rounding, places in by_rounding.items():
        if not places:
            continue
        settings: dict[str, Any] = {
            "antialias": bool(call["antialias"]),
            "exclude_outside": bool(call["exclude_outside"]),
            "cubic_coefficient": call["cubic_coeff_a"],
            "fill": call["extrapolation_value"],
            "size": static([sizes[at] for at in places], "a resized axis") if sizes else None,
            "scale": tuple(scales[at] for at in places) if scales else None,
            "region": tuple(region[side + at] for side in (0, len(axes)) for at in places) if region else None,
            "axes": tuple(axes[at] for at in places),
            "mode": "linear" if call["mode"] == "bilinear" else call["mode"],
            "coordinates": coordinates,
            "rounding": rounding,
        }
        x = x.apply(ops.Resize(**{name: value for name, value in settings.items() if value is not None}))
    return x


def _keeping_aspect(
    call: Call, sizes: tuple[index.Dimension, ...], extents: Sequence[index.Dimension]
) -> tuple[tuple[float, ...], tuple[index.Dimension, ...]]:
    """The scales, if they are not simply the sizes over the extents, and the sizes that are really made."""
    policy = call["keep_aspect_ratio_policy"] or "stretch"
    require(policy in ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy has an unknown value")
    if policy == "stretch":
        return (), sizes
    old, new = static(extents, "a resized axis"), static(sizes, "a resized axis")
    require(0 not in old, "an empty tensor has no aspect ratio")
    scale = (min if policy == "not_larger" else max)(size / extent for size, extent in zip(new, old, strict=True))
    return (scale,) * len(old), tuple(int(scale * extent + 0.5) for extent in old)


def _affine_grid(call: Call) -> Term:
    theta, size = call.x, call.dimensions("size")
    require(len(size) in (4, 5), f"size needs 4 or 5 values, not {len(size)}")
    batch, _, *space = size
    rank = len(space)
    require(theta.shape == (batch, rank, rank + 1), f"theta must be {shape_text((batch, rank, rank + 1))}")
    matrices = real(call.builder, theta.value).reshape((batch, *(1,) * rank, rank, rank + 1))
    grid = matrices.slice(-1, rank, 1).squeeze([-1])
    # The columns of theta go with x, y and z, and x runs along the last axis.
    for column, extent in enumerate(reversed(space)):
        steps = Term.positions(call.builder, extent, column + 1).cast(grid.dtype) * 2
        places = steps / index.maximum(extent - 1, 1) if call["align_corners"] else (steps + 1) / extent
        grid += matrices.slice(-1, column, 1).squeeze([-1]) * (places - 1)
    return grid.cast(theta.dtype)


TRANSLATIONS: dict[str, Translation] = {
    "AffineGrid": _affine_grid,
    "AveragePool": partial(_pool, "average"),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": direct(ops.Einsum, "equation"),
    "Gemm": _gemm,
    "GlobalAveragePool": direct(partial(ops.Pool, "average")),
    "GlobalMaxPool": direct(partial(ops.Pool, "max")),
    "MatMul": lambda call: matrix_product(*call.operands),
    "MaxPool": partial(_pool, "max"),
    "Resize": _resize,
    "Upsample": _resize,
}
