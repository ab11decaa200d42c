"""Operators that rescale a tensor by its statistics, or by stored ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import AclClass, Composite
from ...types import Shape, normalise_axis, shape_text, static
from ..components.elementwise import Abs, Exp, Log1p, Sqrt
from .composing import Layout, check_layout
from .terms import Term, real

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "LogSoftmax", "LpNorm", "RmsNorm"]


@dataclass(frozen=True)
class BatchNorm(Composite):
    """Inference with stored statistics. Each operand after the source has one value per channel."""

    epsilon: float = 1e-5
    layout: Layout = "NCHW"
    acl_class = AclClass.SIMPLE

    def decompose(self, builder: Builder, x: Value, scale: Value, bias: Value, mean: Value, variance: Value) -> Value:
        check_layout(self.layout)
        require(x.rank >= 2, "the source needs a batch axis and a channel axis")
        source = real(builder, x)
        axis = 1 if self.layout == "NCHW" else x.rank - 1
        gain, shift, centre, spread = (_per_channel(source, operand, axis) for operand in (scale, bias, mean, variance))
        # One multiplication and one addition on the source, which a convolution before it can absorb.
        factor = gain / (spread + self.epsilon).apply(Sqrt())
        return (source * factor + (shift - centre * factor)).cast(x.dtype).value


@dataclass(frozen=True)
class LayerNorm(Composite):
    """Zero mean and unit variance over `axis` and all after it; then a scale and a bias, which broadcast."""

    axis: int = -1
    epsilon: float = 1e-5
    acl_class = AclClass.UNFUSABLE

    def decompose(self, builder: Builder, x: Value, scale: Value | None = None, bias: Value | None = None) -> Value:
        axes = range(normalise_axis(self.axis, x.rank), x.rank)
        return _affine(_standardise(real(builder, x), axes, self.epsilon), scale, bias).cast(x.dtype).value


@dataclass(frozen=True)
class RmsNorm(Composite):
    """Unit root mean square over `axis` and all after it; then a scale, which broadcasts."""

    axis: int = -1
    epsilon: float = 1e-5
    acl_class = AclClass.UNFUSABLE

    def decompose(self, builder: Builder, x: Value, scale: Value | None = None) -> Value:
        source = real(builder, x)
        axes = range(normalise_axis(self.axis, x.rank), x.rank)
        return _affine(source * inverse_rms(source, axes, self.epsilon), scale, None).cast(x.dtype).value


@dataclass(frozen=True)
class GroupNorm(Composite):
    """Standardises each group of channels of each `[C, *space]` sample; then a scale and bias per channel."""

    groups: int
    epsilon: float = 1e-5
    acl_class = AclClass.UNFUSABLE

    def decompose(self, builder: Builder, x: Value, scale: Value, bias: Value) -> Value:
        require(x.rank >= 2, "the source needs a batch axis and a channel axis")
        (channels,) = static(x.shape[1:2], "the channel count")
        require(self.groups > 0 and channels % self.groups == 0, f"{self.groups} groups do not divide {channels}")
        source = real(builder, x)
        grouped = source.reshape((x.shape[0], self.groups, channels // self.groups, *x.shape[2:]))
        gain, shift = (
            _per_channel(source, operand, 1).reshape(_ones_after(grouped.shape[1:], 2)) for operand in (scale, bias)
        )
        result = _standardise(grouped, range(2, grouped.rank), self.epsilon) * gain + shift
        return result.cast(x.dtype).reshape(x.shape).value


@dataclass(frozen=True)
class InstanceNorm(Composite):
    """Standardises each channel of each `[C, *space]` sample; then a scale and bias per channel."""

    epsilon: float = 1e-5
    acl_class = AclClass.UNFUSABLE

    def decompose(self, builder: Builder, x: Value, scale: Value, bias: Value) -> Value:
        require(x.rank >= 2, "the source needs a batch axis and a channel axis")
        source = real(builder, x)
        gain, shift = (_per_channel(source, operand, 1) for operand in (scale, bias))
        return (_standardise(source, range(2, x.rank), self.epsilon) * gain + shift).cast(x.dtype).value


@dataclass(frozen=True)
class LpNorm(Composite):
    """Divides by the L1 or L2 norm along an axis. A row of zeros stays zero."""

    axis: int = -1
    p: int = 2
    acl_class = AclClass.UNFUSABLE

    def decompose(self, builder: Builder, x: Value) -> Value:
        require(self.p in (1, 2), "p must be 1 or 2")
        source = real(builder, x)
        # Bring the row near 1 first, or its squares could overflow or vanish.
        peak = source.apply(Abs()).reduce("max", [self.axis])
        row = source / ((peak > 0) & (peak < float("inf"))).select(peak, 1)
        total = (row * row if self.p == 2 else row.apply(Abs())).reduce("sum", [self.axis])
        norm = total.apply(Sqrt()) if self.p == 2 else total
        return (row / norm.equals(0).select(1, norm)).cast(x.dtype).value


@dataclass(frozen=True)
class LogSoftmax(Composite):
    axis: int = -1
    acl_class = AclClass.UNFUSABLE

    def decompose(self, builder: Builder, x: Value) -> Value:
        source = real(builder, x)
        shifted = source - source.reduce("max", [self.axis])
        # The peak's own 1 is kept out of the sum, so that a probability near 1 keeps its digits.
        is_peak = shifted.equals(0)
        others = is_peak.select(0, shifted.apply(Exp())).reduce("sum", [self.axis])
        ties = is_peak.cast(source.dtype).reduce("sum", [self.axis]) - 1
        return (shifted - (others + ties).apply(Log1p())).cast(x.dtype).value


def inverse_rms(x: Term, axes: Sequence[int], epsilon: float) -> Term:
    return 1 / ((x * x).mean(axes) + epsilon).apply(Sqrt())


def _standardise(x: Term, axes: Sequence[int], epsilon: float) -> Term:
    centred = x - x.mean(axes)
    return centred * inverse_rms(centred, axes, epsilon)


def _affine(x: Term, scale: Value | None, bias: Value | None) -> Term:
    result = x if scale is None else x * real(x.builder, scale).cast(x.dtype)
    result = result if bias is None else result + real(x.builder, bias).cast(x.dtype)
    require(result.shape == x.shape, "the scale and bias must broadcast to the source's shape")
    return result


def _per_channel(x: Term, values: Value, axis: int) -> Term:
    require(
        values.shape == x.shape[axis : axis + 1],
        f"needs one value for each of {x.shape[axis]} channels, but got {shape_text(values.shape)}",
    )
    return real(x.builder, values).cast(x.dtype).reshape(_ones_after(x.shape[axis:], 1))


def _ones_after(shape: Shape, kept: int) -> Shape:
    return (*shape[:kept], *(1,) * (len(shape) - kept))
