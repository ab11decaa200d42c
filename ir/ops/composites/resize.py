"""Resampling, one axis at a time, at positions that are worked out while compiling, or else by kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from ... import fitting, index
from ...builder import Builder
from ...errors import ValidationError, require
from ...graph import Value
from ...index import Dimension
from ...operator import AclClass, Composite
from ...types import Array, DType, Shape, TensorType, normalise_axis, static
from ..components.conditional_reads import Gather
from ..components.elementwise import Abs, Ceil, Floor, Maximum, Minimum, Round
from .composing import Layout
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
_RADII = {"linear": 1, "cubic": 2}
"""Of each mode's filter, in elements of the source."""
_MOST_UNROLLED_TAPS = 4
"""Up to this many, a sum is elementwise, and so fuses with what reads it."""
_NEARLY_A_TIE = 1e-6
"""A place this close to a half is a half that the division missed."""
_NEARLY_ZERO = 1e-12


@dataclass(frozen=True)
class Resize(Composite):
    """Resamples the spatial axes, or those in `axes`, to a `size` or by a `scale`: one number, or one per axis.

    Given both, `size` is the result's and `scale` places the samples. The other settings are those of ONNX's
    Resize; `region` (every start, then every end) and `fill` go with `tf_crop_and_resize`. A second operand takes the
    place of `scale` where only a run can tell that. It has an f32 for each axis, and needs `size`.
    """

    size: Dimension | tuple[Dimension, ...] | None = None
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

    def decompose(self, builder: Builder, x: Value, scales: Value | None = None) -> Value:
        for name, choices in (("mode", Mode), ("coordinates", Coordinates), ("rounding", Rounding), ("layout", Layout)):
            require(getattr(self, name) in get_args(choices), f"{name} must be one of {', '.join(get_args(choices))}")
        result = Term(builder, x)
        if self.mode != "nearest":
            require(x.dtype != DType.BOOL, f"mode {self.mode} takes numbers; cast bool first")
            result = result.widened() if x.dtype.is_float else result.cast(DType.F32 if x.dtype.size < 4 else DType.F64)
        samplings = self._samplings(x, Term(builder, scales) if scales else None)
        # Shrink first, and among equals take the last axis first, since its reads are the scattered ones.
        for sampling in sorted(samplings, key=lambda sampling: (sampling.likely_scale, -sampling.axis)):
            if sampling.size == 0:
                result = result.slice(sampling.axis, 0, 0)
            else:
                result = sampling.pick(result) if self.mode == "nearest" else sampling.blend(result)
        for sampling in samplings if self.coordinates == "tf_crop_and_resize" else ():
            if outside := sampling.outside(builder):
                result = outside.reshape(_along(result, sampling.axis, outside)).select(self.fill, result)
        if result.dtype != x.dtype and x.dtype.is_integer:
            low, high = x.dtype.limits
            result = result.apply(Round()).apply(Maximum(), float(low)).apply(Minimum(), float(high))
        return result.cast(x.dtype).value

    def _samplings(self, x: Value, computed: Term | None) -> list[Sampling | OpenSampling]:
        require(self.size is not None or self.scale is not None, "give a size or a scale")
        spatial = range(2, x.rank) if self.layout == "NCHW" else range(1, x.rank - 1)
        require(spatial or self.axes is not None, "the source needs batch, channel and spatial axes; or give axes")
        axes = [normalise_axis(axis, x.rank) for axis in (spatial if self.axes is None else self.axes)]
        require(len(set(axes)) == len(axes), "an axis is named twice")
        region = self.region or (0.0,) * len(axes) + (1.0,) * len(axes)
        require(len(region) == 2 * len(axes), f"the region needs {2 * len(axes)} values")
        require(all(abs(edge) <= LONGEST_AXIS for edge in region), "the region is far outside the source")
        sizes, scales = _one_per_axis("size", self.size, len(axes)), _one_per_axis("scale", self.scale, len(axes))
        if computed:
            require(self.size is not None and self.scale is None, "with an operand of scales, give a size and no scale")
            require(computed.value.type == TensorType(DType.F32, (len(axes),)), f"the scales must be f32[{len(axes)}]")
        samplings: list[Sampling | OpenSampling] = []
        for place, (axis, size, scale) in enumerate(zip(axes, sizes, scales, strict=True)):
            extent = x.shape[axis]
            require(scale is None or 1 / LONGEST_AXIS <= scale <= LONGEST_AXIS, f"cannot scale by {scale}")
            size = _scaled(extent, scale) if size is None else size
            require(
                index.at_most(0, size) and index.at_most(size, LONGEST_AXIS),
                f"a resized axis may have 0 to {LONGEST_AXIS} elements, not {size}",
            )
            require(extent != 0 or size == 0, "an empty axis cannot grow")
            window = region[place], region[place + len(axes)]
            if isinstance(extent, int) and isinstance(size, int) and not computed:
                samplings.append(Sampling(self, axis, extent, size, scale or size / max(extent, 1), window))
                continue
            if scale is None and not computed and isinstance(ratio := size // extent, int) and size == ratio * extent:
                scale = ratio
            given = computed.slice(0, place, 1).reshape(()) if computed else scale
            samplings.append(OpenSampling(self, axis, extent, size, given, window))
        return samplings


@dataclass(frozen=True)
class Sampling:
    """What happens to one axis whose sizes and scale are known, so that positions and weights are constants."""

    resize: Resize
    axis: int
    extent: int
    size: int
    scale: float
    region: tuple[float, float]

    @property
    def likely_scale(self) -> float:
        return self.scale

    def places(self, number: type[np.floating[Any]] = np.float64) -> Any:
        """Where in the source each element of the result lies."""
        at: Array = np.arange(self.size, dtype=number)
        scale: Any = number(self.scale)
        last, steps = self.extent - 1, max(self.size - 1, 1)
        match self.resize.coordinates:
            case "tf_crop_and_resize":
                start, end = self.region
                return start * last + (at if self.size > 1 else at + 0.5) * (end - start) * last / steps
            case "pytorch_half_pixel" if self.size == 1:
                return at
            case "half_pixel_symmetric" if self.size:
                offset = self.extent / 2 * (1 - self.size / (scale * self.extent))
                return (offset + (at.astype(np.float64) + 0.5) / scale - 0.5).astype(number)
        return _usual_places(self.resize.coordinates, at, scale, last, steps)

    def outside(self, builder: Builder) -> Term | None:
        """Which elements of the result lie outside the source. None if none does."""
        places = self.places()
        outside = (places < 0) | (places > self.extent - 1)
        return Term.of(builder, outside, DType.BOOL) if outside.any() else None

    def nearest(self) -> Array:
        # In f32, as the training frameworks and ONNX Runtime do: a tie can round the other way in f64.
        places = self.places(np.float32).astype(np.float64)
        rounded = {
            "floor": np.floor(places),
            "ceil": np.ceil(places),
            "round_prefer_floor": np.ceil(places - 0.5 - _NEARLY_A_TIE),
            "round_prefer_ceil": np.floor(places + 0.5 + _NEARLY_A_TIE),
        }[self.resize.rounding]
        return np.asarray(rounded.clip(0, self.extent - 1), np.int32)

    def pick(self, x: Term) -> Term:
        return _take(x, self.axis, self.nearest())

    def blend(self, x: Term) -> Term:
        axis, (taps, weights) = self.axis, self._taps_and_weights()

        def weighted(elements: Term, by: Array) -> Term:
            """An element whose weight is zero takes no part, even if it is infinite or NaN."""
            by = by.reshape(static(_along(x, axis, by)))
            product: Term = elements * by
            return product if by.all() else Term.of(x.builder, by != 0, DType.BOOL).select(product, 0)

        if len(taps) > _MOST_UNROLLED_TAPS:
            gathered = x.apply(Gather(axis), x.builder.constant(taps))
            return weighted(gathered, weights).reduce("sum", [axis]).squeeze([axis])
        if len(taps) == 1 and (weights == 1).all():
            return _take(x, axis, taps[0])
        first, *others = (weighted(_take(x, axis, at), by) for at, by in zip(taps, weights, strict=True))
        return sum(others, first)

    def _taps_and_weights(self) -> tuple[Array, Array]:
        """Both are `[taps, size]`: the source's positions that each element of the result blends, and their shares."""
        places = self.places()
        stretch = min(self.scale, 1) if self.resize.antialias else 1
        reach = math.ceil(_RADII[self.resize.mode] / stretch)
        require(reach * self.size <= 4 * LONGEST_AXIS, "the antialiasing filter is too wide")
        taps = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self._filter(np.abs(taps - places) * stretch)
        if self.resize.exclude_outside:
            weights[(taps < 0) | (taps >= self.extent)] = 0
        totals = weights.sum(0)
        weights /= np.where(totals == 0, 1, totals)
        weights[np.abs(weights) <= _NEARLY_ZERO] = 0
        used = weights.any(1) if weights.any() else slice(1)
        return taps[used].clip(0, self.extent - 1).astype(np.int32), weights[used]

    def _filter(self, distance: Array) -> Any:
        if self.resize.mode == "linear":
            return np.maximum(1 - distance, 0)
        slope = self.resize.cubic_coefficient
        require(math.isfinite(slope), "the cubic coefficient must be finite")
        near, far = _cubic_pieces(distance, slope)
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@dataclass(frozen=True)
class OpenSampling:
    """The same where only a run tells the sizes or the scale, so that kernels work out positions and weights."""

    resize: Resize
    axis: int
    extent: Dimension
    size: Dimension
    scale: float | Term | None
    """None stands for the size over the extent."""
    region: tuple[float, float]

    @property
    def likely_scale(self) -> float:
        return index.likely(self.size) / index.likely(self.extent)

    def places(self, builder: Builder) -> Any:
        """In f32, since a device may have nothing wider."""
        at, scale = Term.positions(builder, self.size).cast(DType.F32), self._scale_in_run(builder)
        last, steps, is_single = self.extent - 1, index.maximum(self.size - 1, 1), at.like(self.size) < 2
        match self.resize.coordinates:
            case "tf_crop_and_resize":
                start, end = self.region
                return at.like(last) * start + is_single.select(0.5, at) * (end - start) * last / steps
            case "pytorch_half_pixel" if not index.at_most(2, self.size):
                return is_single.select(at, (at + 0.5) / scale - 0.5)
            case "half_pixel_symmetric":
                return (at.like(self.extent) - at.like(self.size) / scale) / 2 + (at + 0.5) / scale - 0.5
        return _usual_places(self.resize.coordinates, at, scale, last, steps)

    def outside(self, builder: Builder) -> Term:
        places: Term = self.places(builder)
        return (places < 0) | (places > self.extent - 1)

    def pick(self, x: Term) -> Term:
        if times := self._repeats():
            return x.repeat(self.axis, times)
        places, rounding = self.places(x.builder), self.resize.rounding
        below = places.apply(Floor())
        if rounding in ("floor", "ceil"):
            rounded = below if rounding == "floor" else places.apply(Ceil())
        else:
            tie = 0.5 + (_NEARLY_A_TIE if rounding == "round_prefer_floor" else -_NEARLY_A_TIE)
            rounded = below + (places - below > tie).cast(DType.F32)
        return x.apply(Gather(self.axis), _within(rounded, self.extent))

    def blend(self, x: Term) -> Term:
        axis, (taps, weights) = self.axis, self._taps_and_weights(x.builder)
        weights, count = weights.cast(x.dtype), taps.shape[0]

        def weighted(at: Term, by: Term) -> Term:
            by = by.reshape(_along(x, axis, by))
            return by.equals(0).select(0, x.apply(Gather(axis), at) * by)

        def row(table: Term, tap: int) -> Term:
            return table.slice(0, tap, 1).squeeze([0])

        if not isinstance(count, int) or count > _MOST_UNROLLED_TAPS:
            return weighted(taps, weights).reduce("sum", [axis]).squeeze([axis])
        first, *others = (weighted(row(taps, tap), row(weights, tap)) for tap in range(count))
        return sum(others, first)

    def _taps_and_weights(self, builder: Builder) -> tuple[Term, Term]:
        resize, places, reach = self.resize, self.places(builder), self._reach()
        require(
            index.largest(reach) * index.largest(self.size) <= 64 * LONGEST_AXIS, "the antialiasing filter is too wide"
        )
        taps = places.apply(Floor()) + (Term.positions(builder, 2 * reach, 1) + (1 - reach)).cast(DType.F32)
        distances = (taps - places).apply(Abs())
        if resize.antialias:
            distances *= self._scale_in_run(builder).apply(Minimum(), 1)
        weights = self._filter(distances)
        if resize.exclude_outside:
            weights = ((taps >= 0) & (taps < self.extent)).select(weights, 0)
        if resize.antialias or resize.exclude_outside:
            totals = weights.reduce("sum", [0])
            weights /= totals.equals(0).select(1, totals)
        return _within(taps, self.extent), weights

    def _filter(self, distance: Term) -> Term:
        slope = self.resize.cubic_coefficient
        require(math.isfinite(slope), "the cubic coefficient must be finite")
        return (-distance + 1).apply(Maximum(), 0) if self.resize.mode == "linear" else cubic_filter(distance, slope)

    def _repeats(self) -> int | None:
        """The number of times that nearest sampling repeats each element, if that is all that it does."""
        times = self.scale
        depends_on_extent = self.resize.coordinates in ("align_corners", "tf_crop_and_resize")
        if depends_on_extent or not isinstance(times, int | float) or self.size != int(times) * self.extent:
            return None
        extent, size = index.largest(self.extent), index.largest(self.size)
        longest = Sampling(self.resize, self.axis, extent, size, times, self.region)
        is_regular = np.array_equal(longest.nearest(), np.arange(size) // max(int(times), 1))
        return int(times) if is_regular and times == int(times) else None

    def _scale_in_run(self, builder: Builder) -> Term:
        if self.scale is None:
            return Term.of(builder, self.size, DType.F32) / self.extent
        return Term.of(builder, self.scale, DType.F32)

    def _reach(self) -> Dimension:
        """How many elements to each side the filter covers. Against aliasing it is stretched."""
        radius = _RADII[self.resize.mode]
        if not self.resize.antialias:
            return radius
        if isinstance(self.scale, int | float):
            return math.ceil(radius / min(self.scale, 1))
        # A size that was rounded from a scale may be half an element more than the scale gives.
        halves = 2 * self.size - (self.scale is not None)
        return index.maximum(index.ceiling_divide(2 * radius * self.extent, index.maximum(halves, 1)), radius)


def _usual_places(coordinates: Coordinates, at: Any, scale: Any, last: Dimension, steps: Dimension) -> Any:
    """The formulas that arrays and terms spell alike.

    `at` holds the result's positions, of which `steps` is the last, or else 1. `last` is the source's last position.
    """
    match coordinates:
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "align_corners":
            return at * last / steps
    return (at + 0.5) / scale - 0.5


def _cubic_pieces(distance: Any, slope: float) -> tuple[Any, Any]:
    """Keys's filter up to a distance of 1, and from there to 2."""
    near = (distance * (slope + 2) - (slope + 3)) * (distance * distance) + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * slope


def cubic_filter(distance: Term, slope: float) -> Term:
    near, far = _cubic_pieces(distance, slope)
    return (distance < 1).select(near, (distance < 2).select(far, 0))


def _within(positions: Term, extent: Dimension) -> Term:
    return positions.apply(Minimum(), extent - 1).apply(Maximum(), 0).cast(DType.I32)


def _scaled(extent: Dimension, scale: float) -> Dimension:
    """In f32, as the training frameworks and ONNX Runtime do."""
    if isinstance(extent, int):
        return int(np.float32(scale) * np.float32(extent))
    table = fitting.table_of(extent)
    sizes = None if table is None else np.floor(np.float32(scale) * table.astype(np.float32))
    size = None if sizes is None else fitting.fitted(fitting.argument_of(extent), sizes.astype(np.float64))
    if size is None:
        raise ValidationError(f"no formula gives {extent} times {scale} over its whole range; give the size too")
    return size


def _one_per_axis(name: str, setting: Any, count: int) -> tuple[Any, ...]:
    values = tuple(setting) if isinstance(setting, tuple | list) else (setting,) * count
    require(len(values) == count, f"{name} needs one value, or {count}")
    return values


def _along(x: Term, axis: int, table: Array | Term) -> Shape:
    """The shape in which a table's last axis lines up with an axis of `x`."""
    return (*table.shape, *(1,) * (x.rank - axis - 1))


def _take(x: Term, axis: int, positions: Array) -> Term:
    """A gather, as plain address arithmetic where the positions are regular."""
    (extent,), count = static([x.shape[axis]]), len(positions)
    if count % extent == 0 and np.array_equal(positions, np.arange(count) // (count // extent)):
        return x.repeat(axis, count // extent)
    steps = set(np.diff(positions).tolist()) or {1}
    if len(steps) == 1 and 0 not in steps:
        return x.slice(axis, int(positions[0]), count, steps.pop())
    return x.apply(Gather(axis), x.builder.constant(positions))
