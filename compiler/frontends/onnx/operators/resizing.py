"""Resize and Upsample."""

import functools
from collections.abc import Sequence
from typing import Any

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, normalise_axis, static

from ..call import Call, Translation
from ..elements import is_number

Scales = Sequence[float | Term]
"""A term is a scale that only a run can tell."""


def _resize(call: Call) -> Term:
    x = call.x
    axes = [normalise_axis(axis, x.rank) for axis in call["axes"] or range(x.rank)]
    is_open = call["nearest_mode"] is not None or call["mode"] != "nearest"
    given = call.elements("scales") if is_open else call.numbers("scales")
    scales: Scales = [each if is_number(each) else call.item("scales", at) for at, each in enumerate(given)]
    sizes, extents = call.dimensions("sizes"), [x.shape[axis] for axis in axes]
    require(len(sizes or scales) == len(axes), f"needs {len(axes)} scales or sizes")
    coordinates = call["coordinate_transformation_mode"] or "asymmetric"
    region = call.numbers("roi") if coordinates == "tf_crop_and_resize" else ()
    require(len(region) in (0, 2 * len(axes)), f"roi needs {2 * len(axes)} values")
    if sizes:
        scales, sizes = _keeping_aspect(call, sizes, extents)
    elif not all(isinstance(extent, int) for extent in extents) or any(isinstance(each, Term) for each in scales):
        sizes = tuple(_scaled(call, extent, scale) for extent, scale in zip(extents, scales, strict=True))
    changed = [
        at
        for at, extent in enumerate(extents)
        if (sizes and sizes[at] != extent)
        or (scales and scales[at] != 1)
        or region[at :: len(axes)] not in ((), (0, 1))
    ]
    by_rounding = {call["nearest_mode"] or "floor": changed}
    if not is_open:
        # Before opset 11 the rounding was unwritten. Runtimes settled on rounding up along each axis that shrinks.
        by_rounding = {
            "ceil": [at for at in changed if given[at] < 1],
            "floor": [at for at in changed if not given[at] < 1],
        }
    for rounding, places in by_rounding.items():
        if not places:
            continue
        chosen, computed = [scales[at] for at in places] if scales else [], None
        if any(isinstance(each, Term) for each in chosen):
            first, *others = (call.term(each, DType.F32).reshape((1,)) for each in chosen)
            computed = first.apply(ops.Concat(0), *others)
        settings: dict[str, Any] = {
            "antialias": bool(call["antialias"]),
            "exclude_outside": bool(call["exclude_outside"]),
            "cubic_coefficient": call["cubic_coeff_a"],
            "fill": call["extrapolation_value"],
            "size": tuple(sizes[at] for at in places) if sizes else None,
            "scale": tuple(chosen) if chosen and not computed else None,
            "region": tuple(region[side + at] for side in (0, len(axes)) for at in places) if region else None,
            "axes": tuple(axes[at] for at in places),
            "mode": "linear" if call["mode"] == "bilinear" else call["mode"],
            "coordinates": coordinates,
            "rounding": rounding,
        }
        x = x.apply(ops.Resize(**{name: value for name, value in settings.items() if value is not None}), computed)
    return x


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
