"""What decompositions share: layouts, window settings, and arithmetic on 16-bit floats."""

from typing import Literal, TypeAlias, get_args

from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...types import DType
from ..components.elementwise import Cast
from ..components.index_maps import Transpose

Layout: TypeAlias = Literal["NCHW", "NHWC"]
PerAxis: TypeAlias = int | tuple[int, ...]
"""One value for every spatial axis, or a value each."""


def per_axis(setting: PerAxis, axes: int, what: str) -> tuple[int, ...]:
    if isinstance(setting, int):
        return (setting,) * axes
    require(len(setting) == axes, f"{what} takes one value or {axes}, not {len(setting)}")
    return tuple(setting)


def padding(pad: PerAxis, axes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding before and after each axis. Uneven padding lists every start and then every end, as ONNX does."""
    if isinstance(pad, int) or len(pad) == axes:
        return (per_axis(pad, axes, "pad"),) * 2
    require(len(pad) == 2 * axes, f"pad takes one value, {axes}, or {2 * axes} (starts, then ends), not {len(pad)}")
    return tuple(pad[:axes]), tuple(pad[axes:])


def check_layout(layout: Layout) -> None:
    require(layout in get_args(Layout), f"layout must be NCHW or NHWC, not {layout!r}")


def channels_first(builder: Builder, x: Value, layout: Layout) -> Value:
    """`x`, which is in `layout`, with its channels on axis 1. Components know only that order."""
    check_layout(layout)
    return x if layout == "NCHW" else builder.add(Transpose((0, x.rank - 1, *range(1, x.rank - 1))), x)


def in_layout(builder: Builder, x: Value, layout: Layout) -> Value:
    """The inverse of `channels_first`."""
    return x if layout == "NCHW" else builder.add(Transpose((0, *range(2, x.rank), 1)), x)


def cast(builder: Builder, x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else builder.add(Cast(dtype), x)


def widened(builder: Builder, x: Value) -> Value:
    """A float tensor in the type in which its sums can be formed without overflow."""
    require(x.dtype.is_float, f"takes a floating-point type, not {x.dtype}")
    return cast(builder, x, x.dtype.arithmetic)
