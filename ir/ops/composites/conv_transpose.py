"""Transposed convolution. It inserts no zeros that could meet an infinity or a NaN, and so spread one."""

import math
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ... import index
from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...index import Dimension
from ...operator import AclClass, Composite
from ...types import DType, Shape, static
from ..components.conditional_reads import Gather
from ..components.contractions import Convolve
from ..components.elementwise import Mod
from .composing import PerAxis, padding, per_axis
from .terms import Term

__all__ = ["ConvTranspose"]

_MOST_UNROLLED_TERMS = 4
"""Up to this many, a sum is elementwise, and so fuses with what reads it."""


@dataclass(frozen=True)
class ConvTranspose(Composite):
    """Spreads `[N, C, *space]` through weights `[C, O / groups, *window]`.

    Each setting is one number or one per axis. `pad` is cut from both ends of the result, and may also list
    every start and then every end. `output_pad` lengthens the result's end.
    """

    stride: PerAxis = 1
    pad: PerAxis = 0
    dilation: PerAxis = 1
    output_pad: PerAxis = 0
    groups: int = 1
    acl_class = AclClass.COMPLEX

    def decompose(self, builder: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
        require(x.rank >= 3 and weights.rank == x.rank, "the source and weights need the same rank, 3 or more")
        require(x.dtype == weights.dtype == (bias or x).dtype, "the element types differ; cast one operand")
        channels, per_group, *window = static(weights.shape, "the weights' shape")
        require(x.shape[1] == channels, f"the source has {x.shape[1]} channels, but the weights take {channels}")
        require(self.groups > 0 and channels % self.groups == 0, f"{self.groups} groups do not divide {channels}")
        outputs = self.groups * per_group
        require(bias is None or bias.shape == (outputs,), f"the bias needs {outputs} values")
        axes = self._axes(x.shape[2:], window)
        # A convolution multiplies its padding by the weights, which is harmless only if they are known to be finite.
        may_pad = weights.data is not None and np.isfinite(weights.data).all()
        is_exact = all(axis.has_equal_phases and (may_pad or axis.padding == (0, 0)) for axis in axes)
        method = self._by_phase if is_exact else self._overlap_add
        return method(Term(builder, x), Term(builder, weights), Term(builder, bias) if bias else None, axes).value

    def _axes(self, space: Shape, window: list[int]) -> list["Spread"]:
        rank = len(space)
        strides, dilations, extras = (
            per_axis(getattr(self, name), rank, name) for name in ("stride", "dilation", "output_pad")
        )
        before, after = padding(self.pad, rank)
        sizes = (*strides, *dilations, *window, *space)
        require(all(index.at_most(1, setting) for setting in sizes), "sizes, strides and dilations must be positive")
        axes = []
        for at, extent in enumerate(space):
            full = (extent - 1) * strides[at] + (window[at] - 1) * dilations[at] + 1 + extras[at]
            size = full - before[at] - after[at]
            require(index.at_most(1, size), f"the padding leaves none of {full} elements")
            axes.append(Spread(extent, window[at], strides[at], dilations[at], before[at], size))
        return axes

    def _by_phase(self, x: Term, weights: Term, bias: Term | None, axes: list["Spread"]) -> Term:
        """Results that are `stride` apart use the same taps. Each such phase becomes a set of output channels
        of one convolution, and index maps then interleave the phases."""
        rank, strides, per_group = len(axes), [axis.stride for axis in axes], weights.shape[1]
        before, after = zip(*(axis.padding for axis in axes), strict=True)
        convolve = Convolve((1,) * rank, tuple(axis.dilation for axis in axes), before, after, self.groups)
        result = x.apply(convolve, self._phase_weights(weights, axes))
        if bias:
            shift = bias.reshape((self.groups, per_group)).repeat(1, index.product(strides), whole=True)
            result += shift.reshape((result.shape[1], *(1,) * rank))
        counts = result.shape[2:]
        if set(strides) != {1}:
            result = result.reshape((x.shape[0], self.groups, *strides, per_group, *counts))
            result = result.transpose((0, 1, 2 + rank, *chain(*((3 + rank + at, 2 + at) for at in range(rank)))))
            lengths = (count * stride for count, stride in zip(counts, strides, strict=True))
            result = result.reshape((x.shape[0], self.groups * per_group, *lengths))
        for position, axis in enumerate(axes, 2):
            result = result.slice(position, axis.start - axis.first * axis.stride, axis.size)
        return result

    def _phase_weights(self, weights: Term, axes: list["Spread"]) -> Term:
        """The weights as `[groups * phases * O / groups, C / groups, *taps]`, with the taps reversed."""
        channels, per_group = weights.shape[:2]
        split = chain(*((axis.window // axis.stride, axis.stride) for axis in axes))
        weights = weights.reshape((self.groups, channels // self.groups, per_group, *split))
        taps, phases = range(3, weights.rank, 2), range(4, weights.rank, 2)
        for position in taps:
            weights = weights.flip(position)
        weights = weights.transpose((0, *phases, 2, 1, *taps))
        kept = weights.rank - len(axes) - 1
        return weights.reshape((index.product(weights.shape[:kept]), *weights.shape[kept:]))

    def _overlap_add(self, x: Term, weights: Term, bias: Term | None, axes: list["Spread"]) -> Term:
        """A pointwise convolution gives each source element's product with each tap. Each result then sums the
        products that land on it."""
        channels, per_group, *window = weights.shape
        rank, area, depth = len(axes), index.product(window), channels // self.groups
        ones, zeros = (1,) * rank, (0,) * rank
        filters = weights.widened().reshape((self.groups, depth, per_group, area)).transpose((0, 3, 2, 1))
        filters = filters.reshape((self.groups * area * per_group, depth, *ones))
        result = x.widened().apply(Convolve(ones, ones, zeros, zeros, self.groups), filters)
        result = result.reshape((x.shape[0], self.groups, *window, per_group, *x.shape[2:]))
        result = result.transpose((0, 1, 2 + rank, *chain(*((3 + rank + at, 2 + at) for at in range(rank)))))
        result = result.reshape((x.shape[0], self.groups * per_group, *(axis.extent * axis.window for axis in axes)))
        for position, axis in enumerate(axes, 2):
            result = _sum_at(result, position, *axis.products(x.builder))
        if bias:
            result += bias.widened().reshape((result.shape[1], *ones))
        return result.cast(x.dtype)


@dataclass(frozen=True)
class Spread:
    """One spatial axis. The result is `size` elements of the uncut one, from `start` on."""

    extent: Dimension
    window: int
    stride: int
    dilation: int
    start: int
    size: Dimension

    @property
    def has_equal_phases(self) -> bool:
        """Whether every phase has as many taps as the others, and reads the same source elements."""
        return self.stride == 1 or (self.dilation == 1 and self.window % self.stride == 0)

    @property
    def reach(self) -> int:
        """How many source elements a phase looks back."""
        return (self.window - 1) * self.dilation // self.stride

    @property
    def first(self) -> int:
        """The first group of `stride` results to compute. It is never so late that padding turns negative."""
        return min(self.start // self.stride, self.reach)

    @property
    def padding(self) -> tuple[int, int]:
        """How far the phases read before and after the source."""
        (beyond,) = static([(self.start + self.size - 1) // self.stride - (self.extent - 1)])
        return self.reach - self.first, max(beyond, 0)

    def products(self, builder: Builder) -> tuple[Term, Term]:
        """For each result, the products that may land on it, as `source * window + tap`, and which of them do.

        A product lands on `source * stride + tap * dilation`, so a result's taps are evenly spaced, and a
        modular inverse gives the first.
        """
        common = math.gcd(self.stride, self.dilation)
        spacing = self.stride // common
        place = Term.positions(builder, self.size) + self.start
        first = (place / common * pow(self.dilation // common, -1, spacing)).apply(Mod(), spacing)
        tap = first + Term.positions(builder, index.ceiling_divide(self.window, spacing), 1) * spacing
        source = (place - tap * self.dilation) / self.stride
        lands = (source * self.stride + tap * self.dilation).equals(place) & (tap < self.window)
        lands &= (source >= 0) & (source < self.extent)
        positions = lands.select(source * self.window + tap, 0)
        return positions.cast(DType.I32) if index.largest(self.extent) * self.window < 2**31 else positions, lands


def _sum_at(x: Term, axis: int, positions: Term, is_used: Term) -> Term:
    """For each column of `positions`, the sum of the elements of `x` that it names and `is_used` marks."""
    terms = is_used.reshape((*is_used.shape, *(1,) * (x.rank - axis - 1))).select(x.apply(Gather(axis), positions), 0)
    count = index.largest(positions.shape[0])
    if count > _MOST_UNROLLED_TERMS:
        return terms.reduce("sum", [axis]).squeeze([axis])
    first, *others = (terms.slice(axis, row, 1) for row in range(count))
    return sum(others, first).squeeze([axis])
