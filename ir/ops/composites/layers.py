"""Operators with weights and an optional bias: convolutions and the inner product."""

from dataclasses import dataclass, replace

from ... import index
from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import Composite
from ...types import shape_text, static
from ..components.contractions import Convolve, MatMul
from ..components.elementwise import Add
from ..components.index_maps import Reshape, Transpose
from .composing import Layout, PerAxis, channels_first, in_layout, padding, per_axis

__all__ = ["Conv", "Conv2d", "DepthwiseConv2d", "InnerProduct"]

_VECTOR_WIDTHS = (1, 2, 3, 4, 8, 16)
_MOST_PIXELS = 8


@dataclass(frozen=True)
class Convolution(Composite):
    stride: PerAxis = 1
    pad: PerAxis = 0
    dilation: PerAxis = 1

    def _component(self, axes: int, groups: int) -> Convolve:
        stride, dilation = per_axis(self.stride, axes, "stride"), per_axis(self.dilation, axes, "dilation")
        return Convolve(stride, dilation, *padding(self.pad, axes), groups)


@dataclass(frozen=True)
class Conv(Convolution):
    """Convolves `[N, C, *space]` with weights `[O, C / groups, *window]`, over any number of axes."""

    groups: int = 1

    def decompose(self, builder: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
        require(x.rank >= 3, "the source needs a batch axis, a channel axis and at least one more")
        return _with_bias(builder, builder.add(self._component(x.rank - 2, self.groups), x, weights), bias)


@dataclass(frozen=True)
class Conv2d(Convolution):
    """Convolves NCHW with OIHW weights, or NHWC with OHWI weights."""

    groups: int = 1
    layout: Layout = "NCHW"
    fast_relaxed_math: bool = False
    descriptor: tuple[int, int, int] | None = None
    """The register tile (m0, n0, k0): output pixels, output channels, and input channels per step."""
    export_to_cl_image: bool = False

    def decompose(self, builder: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
        require(x.rank == weights.rank == 4, "the source and the weights need four axes each")
        self._check_settings(x)
        component = replace(
            self._component(2, self.groups),
            fast_relaxed_math=self.fast_relaxed_math,
            descriptor=self.descriptor,
            export_to_cl_image=self.export_to_cl_image,
        )
        operands = (channels_first(builder, operand, self.layout) for operand in (x, weights))
        return in_layout(builder, _with_bias(builder, builder.add(component, *operands), bias), self.layout)

    def _check_settings(self, x: Value) -> None:
        require(x.dtype.is_float or not self.fast_relaxed_math, f"fast_relaxed_math has no meaning for {x.dtype}")
        if self.descriptor is not None:
            require(len(self.descriptor) == 3, "the descriptor is (m0, n0, k0)")
            m0, n0, k0 = self.descriptor
            require(1 <= m0 <= _MOST_PIXELS, f"the descriptor's m0 must be from 1 to {_MOST_PIXELS}, not {m0}")
            for name, width in (("n0", n0), ("k0", k0)):
                require(width in _VECTOR_WIDTHS, f"the descriptor's {name} must be in {_VECTOR_WIDTHS}, not {width}")


@dataclass(frozen=True)
class DepthwiseConv2d(Convolution):
    """Convolves each of C channels alone, M times. Weights are `[C * M, 1, H, W]`; in NHWC, `[C * M, H, W, 1]`.

    NHWC also takes ACL's order, `[1, H, W, C * M]`.
    """

    layout: Layout = "NCHW"

    def decompose(self, builder: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
        require(x.rank == weights.rank == 4, "the source and the weights need four axes each")
        x = channels_first(builder, x, self.layout)
        if self.layout == "NHWC" and weights.shape[0] == 1:
            weights = builder.add(Transpose((3, 0, 1, 2)), weights)
        else:
            weights = channels_first(builder, weights, self.layout)
        channels, filters = static((x.shape[1], weights.shape[0]), "the channel counts")
        require(weights.shape[1] == 1, f"each filter must have one input channel, not {weights.shape[1]}")
        require(channels and filters % channels == 0, f"{filters} filters are not a multiple of {channels} channels")
        result = builder.add(self._component(2, channels), x, weights)
        return in_layout(builder, _with_bias(builder, result, bias), self.layout)


class InnerProduct(Composite):
    """`y[n, o] = bias[o] + sum(x[n, ...] * weights[o, ...])`, for a source of two to five axes."""

    def decompose(self, builder: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
        require(2 <= x.rank <= 5, "the source needs two to five axes")
        require(
            weights.shape[1:] == x.shape[1:],
            f"the weights must be {shape_text(x.shape[1:]).replace('[', '[outputs, ', 1)}, to match the source",
        )
        require(weights.type.elements != 0, "the weights are empty")
        if x.rank > 2:
            depth = index.product(x.shape[1:])
            x, weights = (builder.add(Reshape((operand.shape[0], depth)), operand) for operand in (x, weights))
        return _with_bias(builder, builder.add(MatMul(), x, builder.add(Transpose((1, 0)), weights)), bias)


def _with_bias(builder: Builder, result: Value, bias: Value | None) -> Value:
    if bias is None:
        return result
    wanted = result.type.with_shape(result.shape[1:2])
    require(bias.type == wanted, f"the bias must be {wanted}, one value for each output channel")
    if result.rank > 2:
        bias = builder.add(Reshape((*bias.shape, *[1] * (result.rank - 2))), bias)
    return builder.add(Add(), result, bias)
