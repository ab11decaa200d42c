"""Resize and Upsample."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis, static

from ..call import Call, Translation
from ..elements import is_number

Scales = Sequence[float | Term]
"""A term is a scale that only a run can tell."""


class _Axis(NamedTuple):
    """What a node asks of one axis."""

    number: int
    size: Dimension | None
    scale: float | Term | None
    region: tuple[float, ...]
    """Its start and its end, or nothing."""


def _resize(call: Call) -> Term:
    x = call.x
    axes = [normalise_axis(axis, x.rank) for axis in call["axes"] or range(x.rank)]
    # Before opset 11 the rounding was unwritten. Runtimes settled on rounding up along each axis that shrinks.
    rounds_by_scale = call["mode"] == "nearest" and call["nearest_mode"] is None
    given = call.numbers("scales") if rounds_by_scale else call.elements("scales")
    scales: Scales = [scale if is_number(scale) else call.item("scales", at) for at, scale in enumerate(given)]
    sizes, extents = call.dimensions("sizes"), [x.shape[axis] for axis in axes]
    require(len(sizes or scales) == len(axes), f"needs {len(axes)} scales or sizes")
    region = call.numbers("roi") if call["coordinate_transformation_mode"] == "tf_crop_and_resize" else ()
    require(len(region) in (0, 2 * len(axes)), f"roi needs {2 * len(axes)} values")
    if sizes:
        scales, sizes = _keeping_aspect(call, sizes, extents)
    elif index.symbols(*extents) or any(isinstance(scale, Term) for scale in scales):
        sizes = tuple(_scaled(call, extent, scale) for extent, scale in zip(extents, scales, strict=True))
    by_rounding: dict[str, list[_Axis]] = {"ceil": [], "floor": []}
    for at, number in enumerate(axes):
        axis = _Axis(number, sizes[at] if sizes else None, scales[at] if scales else None, region[at :: len(axes)])
        if axis.size not in (None, extents[at]) or axis.scale not in (None, 1) or axis.region not in ((), (0, 1)):
            rounding = "ceil" if rounds_by_scale and given[at] < 1 else call["nearest_mode"] or "floor"
            by_rounding.setdefault(rounding, []).append(axis)
    for rounding, changed in by_rounding.items():
        x = _resized(call, x, changed, rounding) if changed else x
    return x


def _resized(call: Call, x: Term, axes: Sequence[_Axis], rounding: str) -> Term:
    scales, computed = tuple(axis.scale for axis in axes if axis.scale is not None), None
    if any(isinstance(scale, Term) for scale in scales):
        first, *others = (call.term(scale, DType.F32).reshape((1,)) for scale in scales)
        scales, computed = (), first.apply(ops.Concat(0), *others)
    settings: dict[str, Any] = {
        "antialias": bool(call["antialias"]),
        "exclude_outside": bool(call["exclude_outside"]),
        "cubic_coefficient": call["cubic_coeff_a"],
        "fill": call["extrapolation_value"],
        "size": tuple(axis.size for axis in axes if axis.size is not None) or None,
        "scale": scales or None,
        "region": tuple(axis.region[side] for side in (0, 1) for axis in axes if axis.region) or None,
        "axes": tuple(axis.number for axis in axes),
        "mode": "linear" if call["mode"] == "bilinear" else call["mode"],
        "coordinates": call["coordinate_transformation_mode"] or "asymmetric",
        "rounding": rounding,
    }
    return x.apply(ops.Resize(**{name: value for name, value in settings.items() if value is not None}), computed)


def _scaled(call: Call, extent: Dimension, scale: float | Term, rounding: float = 0) -> Dimension:
    if scale == 1:
        return extent
    size = call.term(extent, DType.F32) * scale
    return call.sizes.measure((size + rounding if rounding else size).cast(DType.I64), "its size")


def _keeping_aspect(
    call: Call, sizes: tuple[Dimension, ...], extents: Sequence[Dimension]
) -> tuple[Scales, tuple[Dimension, ...]]:
    """The scales, if they are not simply the sizes over the extents, and the sizes that are really made."""
    policy = call["keep_aspect_ratio_policy"] or "stretch"
    require(policy in ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy has an unknown value")
    if policy == "stretch":
        return (), sizes
    require(0 not in extents, "an empty tensor has no aspect ratio")
    if index.symbols(*sizes, *extents):
        choose = ops.Minimum() if policy == "not_larger" else ops.Maximum()
        ratios = (call.term(size, DType.F32) / extent for size, extent in zip(sizes, extents, strict=True))
        ratio = functools.reduce(lambda left, right: left.apply(choose, right), ratios)
        return (ratio,) * len(extents), tuple(_scaled(call, extent, ratio, 0.5) for extent in extents)
    old, new = static(extents), static(sizes)
    scale = (min if policy == "not_larger" else max)(size / extent for size, extent in zip(new, old, strict=True))
    return (scale,) * len(old), tuple(int(scale * extent + 0.5) for extent in old)


TRANSLATIONS: dict[str, Translation] = {"Resize": _resize, "Upsample": _resize}
