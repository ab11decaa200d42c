"""Resampling, one axis at a time, at positions that are worked out while compiling."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import AclClass, Composite
from ...types import Array, DType, normalise_axis, static
from ..components.elementwise import Maximum, Minimum, Round
from ..components.index_maps import Gather
from .composing import Layout, PerAxis
from .terms import Term

__all__ = ["Resize"]

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

LONGEST_AXIS = 2**22
"""Each resized axis has a table of positions, which this keeps small."""
_MOST_UNROLLED_TAPS = 4
_NEARLY_A_TIE = 1e-6
"""A place this close to a half is a half that the division missed."""
_NEARLY_ZERO = 1e-12


@dataclass(frozen=True)
class Resize(Composite):
    """Resamples the spatial axes, or those in `axes`, to a `size` or by a `scale`: one number, or one per axis.

    Given both, `size` is the result's and `scale` places the samples. The other settings are those of ONNX's
    Resize; `region` (every start, then every end) and `fill` go with `tf_crop_and_resize`.
    """

    size: PerAxis | None = None
    scale: float | tuple[float, ...] | None = None
    mode: Mode = "nearest"
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    layout: Layout = "NCHW"
    axes: tuple[int, ...] | None = None
    antialias: bool = False
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    region: tuple[float, ...] | None = None
    fill: float = 0.0
    acl_class = AclClass.COMPLEX

    def decompose(self, builder: Builder, x: Value) -> Value:
        for name, choices in (("mode", Mode), ("coordinates", Coordinates), ("rounding", Rounding), ("layout", Layout)):
            require(getattr(self, name) in get_args(choices), f"{name} must be one of {', '.join(get_args(choices))}")
        result = Term(builder, x)
        if self.mode != "nearest":
            require(x.dtype != DType.BOOL, f"mode {self.mode} takes numbers; cast bool first")
            result = result.widened() if x.dtype.is_float else result.cast(DType.F32 if x.dtype.size < 4 else DType.F64)
        samplings = self._samplings(x)
        # Shrink first, and among equals take the last axis first, since its reads are the scattered ones.
        for sampling in sorted(samplings, key=lambda each: (each.scale, -each.axis)):
            if not sampling.size:
                result = result.slice(sampling.axis, 0, 0)
            else:
                result = self._pick(result, sampling) if self.mode == "nearest" else self._blend(result, sampling)
        for sampling in samplings if self.coordinates == "tf_crop_and_resize" else ():
            places = self._places(sampling, np.float64)
            outside = ((places < 0) | (places > sampling.extent - 1)).reshape(_along(result, sampling.axis, places))
            if outside.any():
                result = Term.of(builder, outside, DType.BOOL).select(self.fill, result)
        if result.dtype != x.dtype and x.dtype.is_integer:
            limits = np.iinfo(x.dtype.numpy)
            result = result.apply(Round()).apply(Maximum(), float(limits.min)).apply(Minimum(), float(limits.max))
        return result.cast(x.dtype).value

    def _samplings(self, x: Value) -> list["Sampling"]:
        require(self.size is not None or self.scale is not None, "give a size or a scale")
        spatial = range(2, x.rank) if self.layout == "NCHW" else range(1, x.rank - 1)
        require(spatial or self.axes is not None, "the source needs batch, channel and spatial axes; or give axes")
        axes = [normalise_axis(axis, x.rank) for axis in (spatial if self.axes is None else self.axes)]
        require(len(set(axes)) == len(axes), "an axis is named twice")
        region = self.region or (0.0,) * len(axes) + (1.0,) * len(axes)
        require(len(region) == 2 * len(axes), f"the region needs {2 * len(axes)} values")
        require(all(abs(edge) <= LONGEST_AXIS for edge in region), "the region is far outside the source")
        sizes, scales = _each("size", self.size, len(axes)), _each("scale", self.scale, len(axes))
        extents = static([x.shape[axis] for axis in axes], "a resized axis")
        samplings = []
        for place, (axis, extent, size, scale) in enumerate(zip(axes, extents, sizes, scales, strict=True)):
            require(scale is None or 1 / LONGEST_AXIS <= scale <= LONGEST_AXIS, f"cannot scale by {scale}")
            size = int(np.float32(scale) * np.float32(extent)) if size is None else size
            require(0 <= size <= LONGEST_AXIS, f"a resized axis may have 0 to {LONGEST_AXIS} elements, not {size}")
            require(extent or not size, "an empty axis cannot grow")
            window = region[place], region[place + len(axes)]
            samplings.append(Sampling(axis, extent, size, scale or size / max(extent, 1), window))
        return samplings

    def _places(self, sampling: "Sampling", number: type[np.floating[Any]]) -> Any:
        """Where in the source each element of the result lies."""
        at: Array = np.arange(sampling.size, dtype=number)
        scale: Any = number(sampling.scale)
        last, steps = sampling.extent - 1, max(sampling.size - 1, 1)
        match self.coordinates:
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "align_corners":
                return at * last / steps
            case "tf_crop_and_resize":
                start, end = sampling.region
                return start * last + (at if sampling.size > 1 else at + 0.5) * (end - start) * last / steps
            case "pytorch_half_pixel" if sampling.size == 1:
                return at
            case "half_pixel_symmetric" if sampling.size:
                offset = sampling.extent / 2 * (1 - sampling.size / (scale * sampling.extent))
                return (offset + (at.astype(np.float64) + 0.5) / scale - 0.5).astype(number)
        return (at + 0.5) / scale - 0.5

    def _pick(self, x: Term, sampling: "Sampling") -> Term:
        # In f32, as the training frameworks and ONNX Runtime do: a tie can round the other way in f64.
        places = self._places(sampling, np.float32).astype(np.float64)
        rounded = {
            "floor": np.floor(places),
            "ceil": np.ceil(places),
            "round_prefer_floor": np.ceil(places - 0.5 - _NEARLY_A_TIE),
            "round_prefer_ceil": np.floor(places + 0.5 + _NEARLY_A_TIE),
        }[self.rounding]
        return _take(x, sampling.axis, rounded.clip(0, sampling.extent - 1).astype(np.int32))

    def _blend(self, x: Term, sampling: "Sampling") -> Term:
        places, axis = self._places(sampling, np.float64), sampling.axis
        stretch = min(sampling.scale, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / stretch)
        require(reach * sampling.size <= 4 * LONGEST_AXIS, "the antialiasing filter is too wide")
        taps = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self._filter(np.abs(taps - places) * stretch)
        if self.exclude_outside:
            weights[(taps < 0) | (taps >= sampling.extent)] = 0
        totals = weights.sum(0)
        weights /= np.where(totals == 0, 1, totals)
        weights[np.abs(weights) <= _NEARLY_ZERO] = 0
        used = weights.any(1) if weights.any() else slice(1)
        taps, weights = taps[used].clip(0, sampling.extent - 1).astype(np.int32), weights[used]
        if len(taps) > _MOST_UNROLLED_TAPS:
            gathered = x.apply(Gather(axis), x.builder.constant(taps))
            return _weighted(gathered, weights.reshape(_along(x, axis, weights))).reduce("sum", [axis]).squeeze([axis])
        if len(taps) == 1 and (weights == 1).all():
            return _take(x, axis, taps[0])
        parts = [
            _weighted(_take(x, axis, at), by.reshape(_along(x, axis, by))) for at, by in zip(taps, weights, strict=True)
        ]
        return sum(parts[1:], parts[0])

    def _filter(self, distance: Array) -> Any:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        slope = self.cubic_coefficient
        require(math.isfinite(slope), "the cubic coefficient must be finite")
        near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
        far = slope * (((distance - 5) * distance + 8) * distance - 4)
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@dataclass(frozen=True)
class Sampling:
    """What happens to one axis."""

    axis: int
    extent: int
    size: int
    scale: float
    region: tuple[float, float]


def _each(name: str, setting: Any, count: int) -> tuple[Any, ...]:
    values = tuple(setting) if isinstance(setting, tuple | list) else (setting,) * count
    require(len(values) == count, f"{name} needs one value, or {count}")
    return values


def _along(x: Term, axis: int, table: Array) -> tuple[int, ...]:
    """The shape in which a table's last axis lines up with an axis of `x`."""
    return (*table.shape, *(1,) * (x.rank - axis - 1))


def _weighted(x: Term, weights: Array) -> Term:
    """An element whose weight is zero takes no part, even if it is infinite or NaN."""
    product: Term = x * weights
    return product if weights.all() else Term.of(x.builder, weights != 0, DType.BOOL).select(product, 0)


def _take(x: Term, axis: int, positions: Array) -> Term:
    """A gather, as plain address arithmetic where the positions are regular."""
    (extent,), count = static([x.shape[axis]]), len(positions)
    if count % extent == 0 and np.array_equal(positions, np.arange(count) // (count // extent)):
        return x.repeat(axis, count // extent)
    steps = set(np.diff(positions).tolist()) or {1}
    if len(steps) == 1 and 0 not in steps:
        return x.slice(axis, int(positions[0]), count, steps.pop())
    return x.apply(Gather(axis), x.builder.constant(positions))
