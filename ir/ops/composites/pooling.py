"""Operators over a sliding window: pooling and local response normalisation."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ... import index
from ...builder import Builder
from ...errors import require
from ...fitting import simplified
from ...graph import Value
from ...operator import Composite
from ...types import Array, DType, Shape, static
from ..components.elementwise import Add, Div, Mul, Pow, Sqrt
from ..components.generators import Extent
from ..components.reductions import Kind, Reduce, Sliding, Window, window_of
from .activations import Clamp
from .composing import Layout, PerAxis, cast, channels_first, in_layout, padding, per_axis, widened
from .terms import Term, real

__all__ = ["Lrn", "Pool", "Pool2d"]

_MOST_WINDOWS = 1 << 26


@dataclass(frozen=True)
class Pool(Composite):
    """The maximum or mean of each window of `[N, C, *space]`. Without `size`, the window is all of the space."""

    kind: Literal["max", "average"]
    size: PerAxis | None = None
    stride: PerAxis = 1
    pad: PerAxis = 0
    dilation: PerAxis = 1
    ceil_mode: bool = False
    """Keep a last window that runs past the padding, unless it would also start past the data."""
    count_include_pad: bool = False

    def decompose(self, builder: Builder, x: Value) -> Value:
        require(x.rank >= 3, "the source needs a batch axis, a channel axis and at least one more")
        require(self.kind in ("max", "average"), f"kind must be max or average, not {self.kind!r}")
        if self.size is None:
            return self._whole(builder, x)
        if self.kind == "max":
            return self.combined(Term(builder, x), "max").value
        total, space = self.combined(real(builder, x), "sum"), x.shape[2:]
        sliding = self._sliding(self.size, space)
        if index.symbols(*space) and sliding.is_padded:
            return (total / self._counts_in_this_run(total, sliding, space)).cast(x.dtype).value
        share = 1 / np.maximum(self._counts(sliding, space), 1)
        return total.apply(Mul(), builder.constant(share, total.dtype, "share")).cast(x.dtype).value

    def combined(self, x: Term, kind: Kind) -> Term:
        """Each window's elements, without the padding."""
        assert self.size is not None
        sliding = self._sliding(self.size, x.shape[2:])
        result = x.apply(window_of(kind, sliding.with_batch_and_channels()))
        for axis, count in enumerate(self._rounded_up(sliding, x.shape[2:]) if self.ceil_mode else (), 2):
            result = result.slice(axis, 0, count)
        return result

    def _whole(self, builder: Builder, x: Value) -> Value:
        require((self.stride, self.pad, self.dilation) == (1, 0, 1), "stride, pad and dilation need a size")
        axes = tuple(range(2, x.rank))
        if self.kind == "max":
            return builder.add(Reduce("max", axes), x)
        total = builder.add(Reduce("sum", axes), widened(builder, x))
        count = index.product(x.shape[2:])
        if isinstance(count, int) and count:
            mean = builder.add(Mul(), total, builder.constant(1 / count, total.dtype))
        else:
            mean = builder.add(Div(), total, cast(builder, builder.add(Extent(count)), total.dtype))
        return cast(builder, mean, x.dtype)

    def _sliding(self, size: PerAxis, space: Shape) -> Sliding:
        axes = len(space)
        stride, dilation = per_axis(self.stride, axes, "stride"), per_axis(self.dilation, axes, "dilation")
        before, after = padding(self.pad, axes)
        sliding = Sliding(per_axis(size, axes, "size"), stride, dilation, before, after)
        if not self.ceil_mode or min(stride) < 1 or min(after) < 0:
            return sliding
        # The padding that lets the last window in. Over a range it is the most that any size needs.
        along = zip(self._rounded_up(sliding, space), space, sliding.span, stride, before, strict=True)
        needed = ((count - 1) * step + span - start - extent for count, extent, span, step, start in along)
        ends = (
            max(least if isinstance(least, int) else end + step - 1, 0)
            for least, end, step in zip(needed, after, stride, strict=True)
        )
        return Sliding(sliding.size, stride, dilation, before, tuple(ends))

    def _rounded_up(self, sliding: Sliding, space: Shape) -> Shape:
        """How many windows `ceil_mode` keeps along each axis."""
        counts = []
        for extent, span, step, start, end in zip(
            space, sliding.span, sliding.stride, *padding(self.pad, len(space)), strict=True
        ):
            count = index.ceiling_divide(start + extent + end - span, step) + 1
            # The last one goes if it starts past the data.
            counts.append(simplified(index.clamp(index.ceiling_divide(start + extent, step), count - 1, count)))
        return tuple(counts)

    def _counts_in_this_run(self, total: Term, sliding: Sliding, space: Shape) -> Term:
        """As `_counts`, for sizes that kernels are told."""
        before, after = padding(self.pad, len(space))
        counts = total.like(1)
        for axis, extent in enumerate(space):
            low, high = (-before[axis], extent + after[axis]) if self.count_include_pad else (0, extent)
            windows = Term.positions(total.builder, total.shape[2 + axis], len(space) - axis - 1).cast(DType.I32)
            starts, gap = windows * sliding.stride[axis] - before[axis], sliding.dilation[axis]
            first, stop = (
                ((starts.like(edge + gap - 1) - starts) / gap).apply(Clamp(0, sliding.size[axis]))
                for edge in (low, high)
            )
            counts *= (stop - first).cast(total.dtype)
        return counts.apply(Clamp(1))

    def _counts(self, sliding: Sliding, extents: Shape) -> Array:
        """How many elements each window averages. An axis along which that never varies has extent 1."""
        if not sliding.is_padded:
            return np.full((1,) * len(extents), math.prod(sliding.size))
        space = static(extents, "an axis of a padded average")
        before, after = padding(self.pad, len(space))
        # Along an axis without padding every window is whole, and one speaks for all.
        shape = static(sliding.result_shape(space))
        shape = tuple(count if sliding.before[axis] or sliding.after[axis] else 1 for axis, count in enumerate(shape))
        require(
            math.prod(shape) <= _MOST_WINDOWS, f"a padded average is limited to {_MOST_WINDOWS:,} windows a channel"
        )
        along = []
        for axis, windows in enumerate(shape):
            low, high = (-before[axis], space[axis] + after[axis]) if self.count_include_pad else (0, space[axis])
            starts, gap = np.arange(windows) * sliding.stride[axis] - before[axis], sliding.dilation[axis]
            first, stop = (np.clip((edge + gap - 1 - starts) // gap, 0, sliding.size[axis]) for edge in (low, high))
            counts = stop - first
            along.append(counts[:1] if (counts == counts[0]).all() else counts)
        return np.asarray(functools.reduce(np.multiply.outer, along))


@dataclass(frozen=True)
class Pool2d(Pool):
    """`Pool` over the height and width of NCHW or NHWC."""

    layout: Layout = "NCHW"

    def decompose(self, builder: Builder, x: Value) -> Value:
        require(x.rank == 4, "the source needs four axes")
        return in_layout(builder, super().decompose(builder, channels_first(builder, x, self.layout)), self.layout)


@dataclass(frozen=True)
class Lrn(Composite):
    """`x * scale ** -beta`, where `scale` is `k + alpha * mean(x * x)` over a window that is zero outside `x`.

    The window spans `size` channels, or `size` places along each spatial axis. An even one reaches further
    upwards. With `workspace`, `scale` is a second result.
    """

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    mode: Literal["across", "within"] = "across"
    layout: Layout = "NCHW"
    workspace: bool = False

    def decompose(self, builder: Builder, x: Value) -> tuple[Value, ...]:
        require(self.mode in ("across", "within"), f"mode must be across or within, not {self.mode!r}")
        require(self.size > 0, "size must be positive")
        least = 2 if self.mode == "across" else 3
        require(x.rank >= least, f"mode {self.mode} needs a source of at least {least} axes")
        wide = widened(builder, channels_first(builder, x, self.layout))
        axes = range(1, 2) if self.mode == "across" else range(2, x.rank)
        sizes = tuple(self.size if axis in axes else 1 for axis in range(x.rank))
        ones = (1,) * x.rank
        window = Window("sum", sizes, ones, ones, tuple((n - 1) // 2 for n in sizes), tuple(n // 2 for n in sizes))
        squares = builder.add(Mul(), wide, wide)
        # No window fits in an empty axis.
        squares = squares if x.type.elements == 0 else builder.add(window, squares)
        scale = builder.add(Mul(), squares, builder.constant(self.alpha / self.size ** len(axes), wide.dtype))
        scale = builder.add(Add(), scale, builder.constant(self.k, wide.dtype))
        normalised = self._normalised(builder, wide, scale)
        results = (normalised, scale) if self.workspace else (normalised,)
        return tuple(in_layout(builder, cast(builder, result, x.dtype), self.layout) for result in results)

    def _normalised(self, builder: Builder, x: Value, scale: Value) -> Value:
        if self.beta != 0.75:
            return builder.add(Mul(), x, builder.add(Pow(), scale, builder.constant(-self.beta, x.dtype)))
        # Nearly every network uses this exponent, and two square roots cost far less than a power.
        root = builder.add(Sqrt(), scale)
        return builder.add(Div(), x, builder.add(Mul(), root, builder.add(Sqrt(), root)))
