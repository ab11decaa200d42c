"""Operators that make tensors from shapes, shapes from tensors, or change a shape alone."""

import math
from collections.abc import Sequence

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, broadcast_shapes, normalise_axis

from ..call import Call, Translation
from ..known import NEEDS_FIXED_SIZES
from ..refusals import Unsupported
from .elementwise import direct


def _constant(call: Call) -> Term:
    require(len(call.attributes) == 1, "needs exactly one value")
    ((name, value),) = call.attributes.items()
    if name.startswith("value_string"):
        raise Unsupported("strings are not supported")
    dtype = DType.F32 if name.startswith("value_float") else DType.I64 if name.startswith("value_int") else None
    return Term(call.builder, call.builder.constant(value, dtype))


def _constant_of_shape(call: Call) -> Term:
    fill = np.float32(0) if call["value"] is None else call["value"]
    require(fill.size == 1, "the value must be one element")
    return Term(call.builder, call.builder.constant(fill.reshape(()))).broadcast(call.dimensions("input"))


def _shape(call: Call) -> Term:
    extents = call.x.shape[call["start"] : call["end"]]
    if all(isinstance(extent, int) for extent in extents):
        return call.term(np.array(extents), DType.I64)
    first, *others = (call.term(extent, DType.I64).reshape((1,)) for extent in extents)
    return first.apply(ops.Concat(0), *others)


def _range(call: Call) -> Term:
    ends = [call.elements(name) or () for name in ("start", "limit")] + [call.numbers("delta")]
    require(all(len(each) == 1 for each in ends), "start, limit and delta must be scalars")
    (start,), (limit,), (step,) = ends
    numbers = [each for each in (start, limit, step) if not isinstance(each, index.Expression)]
    require(step != 0 and all(map(math.isfinite, numbers)), "the bounds must be finite, and delta not zero")
    if all(each == int(each) for each in numbers):
        first, last = (each if isinstance(each, index.Expression) else int(each) for each in (start, limit))
        count = index.ceiling_divide((last - first) * (1 if step > 0 else -1), abs(int(step)))
    elif len(numbers) == 3:
        count = math.ceil(max(min((limit - start) / step, 2.0**62), 0))
    else:
        raise Unsupported(f"a fractional range {NEEDS_FIXED_SIZES}")
    dtype = call.x.dtype
    steps: Term = Term.positions(call.builder, index.maximum(count, 0)).cast(dtype.arithmetic) * step
    if start != 0:
        steps += start
    return steps.cast(dtype)


def _reshape(call: Call) -> Term:
    shape = list(call.dimensions("shape"))
    kept = [axis for axis, extent in enumerate(shape) if extent == 0 and not call["allowzero"]]
    for axis in kept:
        require(axis < call.x.rank, f"the source has no axis {axis} whose size a 0 could stand for")
        shape[axis] = call.x.shape[axis]
    if 0 in shape and shape.count(-1) == 1:
        # In an empty tensor -1 could be any size. It takes the one that it has when the kept axes are not empty.
        elements, others = (
            index.product(extent for axis, extent in enumerate(extents) if axis not in kept and extent != -1)
            for extents in (call.x.shape, shape)
        )
        require(others != 0 and elements % others == 0, "no size for -1 follows from an empty tensor")
        shape[shape.index(-1)] = elements // others
    return call.x.reshape(shape)


def flatten(x: Term, axis: int) -> Term:
    """As a matrix, with the axes before `axis` for rows."""
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for a tensor of rank {x.rank}")
    return x.reshape((index.product(x.shape[:axis]), index.product(x.shape[axis:])))


def _squeeze(call: Call) -> Term:
    axes: Sequence[int] = call.integers("axes")
    if not axes:
        if any(extent != 1 and index.bounds(extent)[0] <= 1 <= index.largest(extent) for extent in call.x.shape):
            raise Unsupported(f"which axes have one element {NEEDS_FIXED_SIZES}")
        axes = [axis for axis, extent in enumerate(call.x.shape) if extent == 1]
    return call.x.squeeze(axes)


def _unsqueeze(call: Call) -> Term:
    given = call.integers("axes")
    axes = {normalise_axis(axis, call.x.rank + len(given)) for axis in given}
    require(len(axes) == len(given), "an axis is named twice")
    shape: list[Dimension] = list(call.x.shape)
    for axis in sorted(axes):
        shape.insert(axis, 1)
    return call.x.reshape(shape)


def _transpose(call: Call) -> Term:
    order = reversed(range(call.x.rank)) if call["perm"] is None else call["perm"]
    return call.x.transpose(normalise_axis(axis, call.x.rank) for axis in order)


def _tile(call: Call) -> Term:
    result, repeats = call.x, call.dimensions("repeats")
    require(len(repeats) == result.rank, f"needs {result.rank} repeats, not {len(repeats)}")
    for axis, times in enumerate(repeats):
        result = result.repeat(axis, times, whole=True)
    return result


TRANSLATIONS: dict[str, Translation] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": direct(lambda block, mode: ops.DepthToSpace(block, mode or "DCR"), "blocksize", "mode"),
    "Expand": lambda call: call.x.broadcast(broadcast_shapes(call.x.shape, call.dimensions("shape"))),
    "Flatten": lambda call: flatten(call.x, call["axis"]),
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call: call.term(call.x.value.type.elements, DType.I64),
    "SpaceToDepth": direct(lambda block, mode: ops.SpaceToDepth(block, mode or "DCR"), "blocksize", "mode"),
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
