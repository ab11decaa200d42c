"""Matrix products, convolutions and pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from sketchfuse.ir import fitting, index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.components.reductions import Sliding
from sketchfuse.ir.ops.composites.terms import Term, real
from sketchfuse.ir.types import DType, shape_text, static

from ....system.limits import checked_type
from ..call import Call, Translation
from ..known import NEEDS_FIXED_SIZES
from ..limits import LONGEST_WINDOW
from ..refusals import Unsupported
from .elementwise import direct


def matrix_product(left: Term, right: Term) -> Term:
    return as_matrices(left, right, lambda rows, columns: rows.apply(ops.MatMul(), columns))


def as_matrices(left: Term, right: Term, multiply: Callable[[Term, Term], Term]) -> Term:
    """As in NumPy's matmul, a vector stands for one row or one column."""
    require(left.rank and right.rank, "cannot multiply a scalar")
    rows = left.reshape((1, *left.shape)) if left.rank == 1 else left
    columns = right.reshape((*right.shape, 1)) if right.rank == 1 else right
    return multiply(rows, columns).squeeze(axis for axis, side in ((-2, left), (-1, right)) if side.rank == 1)


def swap_last_axes(x: Term) -> Term:
    return x.transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2)) if x.rank >= 2 else x


def gemm(call: Call) -> Term:
    left, right, *addend = call.operands
    require(right.rank == 2 and (left.rank == 2 or call.version >= 29), "A and B must be matrices")
    left, right = (swap_last_axes(x) if call[flag] else x for x, flag in ((left, "transA"), (right, "transB")))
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


def setting(call: Call, name: str, count: int, default: int) -> tuple[int, ...]:
    values: tuple[int, ...] = call[name] or (default,) * count
    require(len(values) == count, f"{name} needs {count} values, not {len(values)}")
    require(
        all(default <= value <= LONGEST_WINDOW for value in values),
        f"{name} must be from {default} to {LONGEST_WINDOW}",
    )
    return values


def sliding_of(call: Call, size: tuple[int, ...]) -> Sliding:
    """A window of this size, with the node's `strides`, `dilations` and `pads`."""
    rank = len(size)
    pads = (0,) * 2 * rank if call["auto_pad"] == "VALID" else setting(call, "pads", 2 * rank, 0)
    strides, dilations = setting(call, "strides", rank, 1), setting(call, "dilations", rank, 1)
    return Sliding(size, strides, dilations, pads[:rank], pads[rank:])


def window_of(call: Call, weights: Term | None = None) -> Sliding:
    """The node's window as written, before any automatic padding."""
    rank = call.x.rank - 2
    require(rank >= 1, "the source needs a batch axis, a channel axis and at least one more")
    require(call["auto_pad"] in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "auto_pad has an unknown value")
    size = setting(call, "kernel_shape", rank, 1)
    if weights:
        require(weights.rank == call.x.rank, "the source and the weights differ in rank")
        require(not call["kernel_shape"] or size == weights.shape[2:], "kernel_shape does not match the weights")
        size = static(weights.shape[2:], "the window")
    return sliding_of(call, size)


def _shared_out(call: Call, totals: Sequence[Dimension]) -> tuple[Dimension, ...]:
    """Each axis's total padding as every start and then every end."""
    before = [total // 2 if call["auto_pad"] == "SAME_UPPER" else total - total // 2 for total in totals]
    return (*before, *(total - start for total, start in zip(totals, before, strict=True)))


def same_padding(call: Call, space: Sequence[Dimension], window: Sliding) -> tuple[Dimension, ...]:
    """What SAME_UPPER or SAME_LOWER stands for."""
    axes = zip(space, window.span, window.stride, strict=True)
    totals = [
        index.maximum((index.ceiling_divide(extent, step) - 1) * step + span - extent, 0) for extent, span, step in axes
    ]
    return tuple(map(fitting.simplified, _shared_out(call, totals)))


def _padded(call: Call, x: Term, window: Sliding, fill: float = 0) -> tuple[Term, tuple[int, ...]]:
    """The source, and the padding that the window still has to add. One that varies with the size is added here."""
    rank = len(window.size)
    if not call["auto_pad"].startswith("SAME"):
        least = (
            span - before - after for span, before, after in zip(window.span, window.before, window.after, strict=True)
        )
        return call.sizes.at_least(x, (0, 0, *least)), window.before + window.after
    x = call.sizes.at_least(x, (0, 0, *[1] * rank))
    pads = same_padding(call, x.shape[2:], window)
    if all(isinstance(pad, int) for pad in pads):
        return x, static(pads)
    return x.apply(ops.Pad((0, 0, *pads[:rank]), (0, 0, *pads[rank:])), fill), (0,) * 2 * rank


def _brief(values: tuple[int, ...]) -> int | tuple[int, ...]:
    """A setting as a person would write it."""
    return values[0] if len(set(values)) == 1 else values


def convolution(call: Call, x: Term, weights: Term, bias: Term | None = None) -> Term:
    window = window_of(call, weights)
    channels = weights.shape[1] * call["group"]
    x, pads = _padded(call, call.try_refit(x, replace_at(x.shape, 1, channels)), window)
    stride, pad, dilation = map(_brief, (window.stride, pads, window.dilation))
    return x.apply(ops.Conv(stride, pad, dilation, call["group"]), weights, bias)


def _conv_transpose(call: Call) -> Term:
    _, weights, *bias = call.operands
    window = window_of(call, weights)
    x = call.sizes.at_least(call.x, (0, 0, *[1] * len(window.size)))
    space = x.shape[2:]
    extra = setting(call, "output_padding", len(space), 0)
    pads, wanted = window.before + window.after, (call["output_shape"] or ())[-len(space) :]
    if not wanted and call["auto_pad"].startswith("SAME"):
        wanted = tuple(extent * step for extent, step in zip(space, window.stride, strict=True))
    if wanted:
        require(len(wanted) == len(space), f"output_shape needs {len(space)} values")
        axes = zip(space, window.stride, window.span, extra, wanted, strict=True)
        excess = [(extent - 1) * step + span + more - size for extent, step, span, more, size in axes]
        totals = static(excess, "the padding that gives output_shape")
        # A result longer than the windows reach is lengthened at its end.
        pads = static(_shared_out(call, [max(total, 0) for total in totals]))
        extra = tuple(more - min(total, 0) for more, total in zip(extra, totals, strict=True))
    stride, pad, dilation, output_pad = map(_brief, (window.stride, pads, window.dilation, extra))
    # The operator has a faster form for weights that it can see to be finite.
    maker = call.builder.producers.get(weights.value)
    weights = weights if maker and isinstance(maker.operator, ops.DequantizeLinear) else call.folded(weights)
    return x.apply(ops.ConvTranspose(stride, pad, dilation, output_pad, call["group"]), weights, *bias)


def _pool(kind: Literal["max", "average"], call: Call) -> list[Term]:
    window = window_of(call)
    x, pads = _padded(call, call.x, window, ops.Reduce("max", ()).identity(call.x.dtype) if kind == "max" else 0)
    rank = len(window.size)
    checked_type(
        x.value.type.with_shape([extent + pads[at] + pads[rank + at] for at, extent in enumerate(x.shape[2:])])
    )
    size, stride, pad, dilation = map(_brief, (window.size, window.stride, pads, window.dilation))
    rounds_up = bool(call["ceil_mode"]) and not call["auto_pad"].startswith("SAME")
    pool = ops.Pool(kind, size, stride, pad, dilation, rounds_up, bool(call["count_include_pad"]))
    result = x.apply(pool)
    if call["auto_pad"].startswith("SAME") and not any(pads) and x.shape != call.x.shape:
        if call.wants(1):
            raise Unsupported(f"the padding behind its indices {NEEDS_FIXED_SIZES}")
        if kind == "average" and not call["count_include_pad"]:
            result /= _padded(call, x.like(1).broadcast((1, 1, *call.x.shape[2:])), window)[0].apply(pool)
    if rounds_up and call["count_include_pad"] and dilation != 1:
        rounded_down = ops.Pool(kind, size, stride, pad, dilation).result_types(x.value.type)
        if rounded_down[0] != result.value.type:
            raise Unsupported(
                "ONNX's reference and ONNX Runtime disagree on the divisor of a dilated window that ceil_mode lets "
                "run past the padding; pad the source instead, or clear count_include_pad"
            )
    return [result, _positions_of_maxima(call, result, window, pads)] if call.wants(1) else [result]


def _power_pool(is_global: bool, call: Call) -> Term:
    power = call["p"]
    require(power > 0 and call.x.rank >= 3, "p must be positive, and the source needs three axes or more")
    x = real(call.builder, call.x.value).apply(ops.Abs())
    x = x if power == 1 else x.apply(ops.Pow(), power)
    if is_global:
        sums = x.reduce("sum", range(2, x.rank))
    else:
        window = window_of(call)
        x, pads = _padded(call, x, window)
        rounds_up = bool(call["ceil_mode"]) and not call["auto_pad"].startswith("SAME")
        sums = ops.Pool("average", window.size, window.stride, pads, window.dilation, rounds_up).combined(x, "sum")
    return (sums.apply(ops.Sqrt()) if power == 2 else sums.apply(ops.Pow(), 1 / power)).cast(call.x.dtype)


def _positions_of_maxima(call: Call, maxima: Term, window: Sliding, pads: Sequence[int]) -> Term:
    """MaxPool's second output: the flat position of each window's first maximum."""
    seen, space, builder = call.x, call.x.shape[2:], call.builder
    rank, area = len(space), index.product(space)
    flat, inside = call.term(0, DType.I64), call.term(True, DType.BOOL)
    for axis in reversed(range(rank)):
        # Each spatial axis becomes two: the window, and the place in it.
        starts = Term.positions(builder, maxima.shape[2 + axis], 1) * window.stride[axis] - pads[axis]
        places = starts + Term.positions(builder, window.size[axis]) * window.dilation[axis]
        seen = seen.apply(ops.Gather(2 + axis), places.apply(ops.Minimum(), space[axis] - 1).apply(ops.Maximum(), 0))
        places = places.reshape((*places.shape, *(1, 1) * (rank - axis - 1)))
        flat += places * index.product(space[axis + 1 :])
        inside &= (places >= 0) & (places < space[axis])
    taps = range(3, seen.rank, 2)
    peaks = maxima.reshape(1 if axis in taps else extent for axis, extent in enumerate(seen.shape))
    found = ((seen.equals(peaks) | ~seen.equals(seen)) & inside).select(flat, area).reduce("min", taps).squeeze(taps)
    if call["storage_order"]:
        column_major = Term.positions(builder, area).reshape(space[::-1]).transpose(reversed(range(rank)))
        found = column_major.reshape((area,)).apply(ops.Gather(), found)
    planes = Term.positions(builder, index.product(maxima.shape[:2])).reshape((*maxima.shape[:2], *(1,) * rank))
    return planes * area + found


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
    "Conv": lambda call: convolution(call, *call.operands),
    "ConvTranspose": _conv_transpose,
    "Einsum": direct(ops.Einsum, "equation"),
    "Gemm": gemm,
    "GlobalAveragePool": direct(partial(ops.Pool, "average")),
    "GlobalLpPool": partial(_power_pool, True),
    "GlobalMaxPool": direct(partial(ops.Pool, "max")),
    "LpPool": partial(_power_pool, False),
    "MatMul": lambda call: matrix_product(*call.operands),
    "MaxPool": partial(_pool, "max"),
}
