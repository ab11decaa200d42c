"""Operators that make tensors from shapes, shapes from tensors, or change a shape alone."""

import math
from collections.abc import Sequence

import numpy as np

from sketchfuse.ir import fitting, index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, broadcast_shapes, normalise_axis

from ..call import Call, Translation
from ..elements import Unknown, is_number, limits
from ..known import NEEDS_FIXED_SIZES
from ..refusals import Unsupported
from ..tensors import element_type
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
    return Term(call.builder, call.builder.constant(fill.reshape(()))).broadcast(call.extents("input"))


def _shape(call: Call) -> Term:
    extents = call.x.shape[call["start"] : call["end"]]
    if all(isinstance(extent, int) for extent in extents):
        return call.term(np.array(extents), DType.I64)
    first, *others = (call.term(extent, DType.I64).reshape((1,)) for extent in extents)
    return first.apply(ops.Concat(0), *others)


def _range(call: Call) -> Term:
    require(
        all(operand.value.type.elements == 1 for operand in call.operands), "start, limit and delta must be scalars"
    )
    start, limit, step = (call.sizes.element(operand) for operand in call.operands)
    numbers, dtype = list(filter(is_number, (start, limit, step))), call.x.dtype
    require(step != 0 and all(map(math.isfinite, numbers)), "the bounds must be finite, and delta not zero")
    first, last, stride = (operand.reshape(()).widened() for operand in call.operands)
    is_whole = all(number == int(number) for number in numbers)
    if is_whole and is_number(step) and not isinstance(start, Unknown) and not isinstance(limit, Unknown):
        low, high = (int(end) if is_number(end) else end for end in (start, limit))
        count = index.ceiling_divide((high - low) * (1 if step > 0 else -1), abs(int(step)))
    elif len(numbers) == 3:
        count = math.ceil(max(min((limit - start) / step, 2.0**62), 0))
    else:
        count = call.sizes.measure(_length_of_range(call, last if start == 0 else last - first, stride), "its length")
    steps = Term.positions(call.builder, fitting.simplified(index.maximum(count, 0))).cast(dtype.arithmetic)
    steps *= step if is_number(step) else stride
    if start != 0:
        steps += first if isinstance(start, Unknown) else start
    return steps.cast(dtype)


def _length_of_range(call: Call, distance: Term, step: Term) -> Term:
    """It is the distance itself wherever it can be, so that other uses of that number get the same size."""
    if distance.dtype.is_float:
        length = (distance / step).apply(ops.Ceil()).cast(DType.I64)
    else:
        distance, step = distance.cast(DType.I64), step.cast(DType.I64)
        length = distance if call.sizes.element(step) == 1 else (distance + step - step.apply(ops.Sign())) / step
    return length if limits(call.sizes.element(length))[0] >= 0 else length.apply(ops.Maximum(), 0)


def _wanted_shape(call: Call) -> list[Dimension]:
    """Reshape's. Where an extent is data, kernels first work out what a 0 or a -1 stands for."""
    elements, x = call.elements("shape"), call.x
    unknown = [element for element in elements if isinstance(element, Unknown)]
    most = x.value.type.elements if len(unknown) == 1 else None
    if all(element.low >= 1 for element in unknown):
        return list(call.dimensions("shape", most))
    given = [call.item("shape", at).cast(DType.I64) for at in range(len(elements))]
    if not call["allowzero"]:
        given[: x.rank] = (size.equals(0).select(extent, size) for size, extent in zip(given, x.shape, strict=False))
    # With a -1 among them, the product is minus that of the others.
    rest = given[0].like(x.value.type.elements) / -math.prod(given[1:], start=given[0])
    return [
        call.sizes.measure(term.equals(-1).select(rest, term), "its 'shape'", most)
        if isinstance(element, Unknown)
        else element
        for element, term in zip(elements, given, strict=True)
    ]


def _reshape(call: Call) -> Term:
    require(call.required("shape").dtype.is_integer, "'shape' must hold integers")
    shape = _wanted_shape(call)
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
    # A formula that is negative only for sizes which the model cannot take must still give a type.
    return call.x.reshape(extent if isinstance(extent, int) else index.maximum(extent, 0) for extent in shape)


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
    dropped = {normalise_axis(axis, call.x.rank) for axis in axes}
    shape = tuple(1 if axis in dropped else extent for axis, extent in enumerate(call.x.shape))
    return call.try_refit(call.x, shape).squeeze(axes)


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
    result, repeats = call.x, call.extents("repeats")
    require(len(repeats) == result.rank, f"needs {result.rank} repeats, not {len(repeats)}")
    for axis, times in enumerate(repeats):
        result = result.repeat(axis, times, whole=True)
    return result


def _expand(call: Call) -> Term:
    x, wanted = call.x, call.extents("shape")
    own = (1,) * (len(wanted) - x.rank) + x.shape
    wanted = (1,) * (x.rank - len(wanted)) + wanted
    fixed = (tuple(extent if isinstance(extent, int) else 1 for extent in shape) for shape in (own, wanted))
    broadcast_shapes(*fixed)  # For its refusal.
    # A size from data may be 1 to keep an axis. A fixed extent is also simpler than one that must equal it.
    keeps = (
        new == 1 or (old != 1 and isinstance(old, int) and not isinstance(new, int))
        for old, new in zip(own, wanted, strict=True)
    )
    return x.broadcast(old if is_kept else new for old, new, is_kept in zip(own, wanted, keeps, strict=True))


def _space_to_depth(call: Call) -> Term:
    block = call["blocksize"]
    whole = (*call.x.shape[:2], *(extent - extent % max(block, 1) for extent in call.x.shape[2:]))
    return call.try_refit(call.x, whole).apply(ops.SpaceToDepth(block, call["mode"] or "DCR"))


def _eye(call: Call) -> Term:
    require(call.x.rank == 2, "takes a matrix")
    rows, columns = call.x.shape
    offsets = Term.positions(call.builder, columns) - Term.positions(call.builder, rows, 1)
    return offsets.equals(call["k"]).cast(call.x.dtype if call["dtype"] is None else element_type(call["dtype"]))


TRANSLATIONS: dict[str, Translation] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": direct(lambda block, mode: ops.DepthToSpace(block, mode or "DCR"), "blocksize", "mode"),
    "Expand": _expand,
    "EyeLike": _eye,
    "Flatten": lambda call: flatten(call.x, call["axis"]),
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call: call.term(call.x.value.type.elements, DType.I64),
    "SpaceToDepth": _space_to_depth,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
