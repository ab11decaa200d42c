"""Rearrangements of terms that the ONNX importer and the NumPy tracer share."""

from collections.abc import Iterable

from sketchfuse.ir import ops
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.components.conditional_reads import PadMode
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.composites.terms import Operand, Term


def flat(x: Term) -> Term:
    return x.reshape((x.value.type.elements,))


def joined(parts: Iterable[Term], axis: int) -> Term:
    first, *others = parts
    return first.apply(ops.Concat(axis), *others) if others else first


def stacked(parts: Iterable[Term], axis: int = 0) -> Term:
    """Joined along a new axis, which must count from the start."""
    return joined((part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts), axis)


def padded(
    x: Term, axis: int, before: Dimension, after: Dimension, fill: "Operand | None" = None, mode: PadMode = "constant"
) -> Term:
    """Along one axis."""
    zeros = (0,) * x.rank
    return x.apply(ops.Pad(replace_at(zeros, axis, before), replace_at(zeros, axis, after), mode), fill)
