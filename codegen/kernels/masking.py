"""Skips the chunks that a mask hides. The kernel looks at the mask as it runs, so any mask will do: a constant, a
comparison of subscripts, or an input."""

from dataclasses import dataclass

from sketchfuse.ir import ops
from sketchfuse.ir.fusion.masks import HIDING_GAP, Mask
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.tiling import Range, Tiling

from ..tile.operations import Axis, Element, Formula, Place, Reduce, Skip, Statement, in_registers
from .scalars import Scalars, dense_element, lowest

_GREATEST = ops.Reduce("max", ())


@dataclass(frozen=True)
class Skipping:
    before: Statement
    """Finds the greatest of the mask in each row. A row that is masked alike everywhere hides nothing."""
    each_turn: tuple[Statement, ...]


def skipping(mask: Mask, tiling: Tiling) -> Skipping:
    stream = tiling.regions.stream
    assert stream is not None
    rows = tuple(Axis(variable, tiling.range_of(variable)) for variable in mask.rows)
    finding, peak = _peak_of_each_row(mask, rows, Axis(stream, Range.whole(stream.extent)))
    testing, flag = _test_of_chunk(mask, (*rows, Axis(stream, tiling.range_of(stream))), peak)
    return Skipping(finding, (testing, Skip(flag.tile)))


def _peak_of_each_row(mask: Mask, rows: tuple[Axis, ...], stream: Axis) -> tuple[Reduce, Element]:
    """The reduction, and where it leaves the greatest of a row's mask, made finite."""
    dtype = mask.value.dtype.arithmetic
    result, scalars = in_registers("mask.greatest", dtype, rows), Scalars(dtype)
    finite = scalars.apply("mask.peak", ops.Maximum(), scalars.load(result.name, result), lowest(dtype))
    peak = dense_element(finite, rows, Place.SCRATCH)
    formula = Formula.of(mask.sketch, {mask.value: mask.at})
    return Reduce(_GREATEST, rows, (stream,), formula, mask.value, result, scalars.map(rows, [peak])), peak


def _test_of_chunk(mask: Mask, chunk: tuple[Axis, ...], peak: Element) -> tuple[Reduce, Element]:
    """The reduction, and the flag that it sets if all the chunk's mask is far below the peaks of its rows."""
    dtype = mask.value.dtype.arithmetic
    terms = Scalars(dtype)
    wide = mask.value if mask.value.dtype == dtype else terms.apply("mask.wide", ops.Cast(dtype), mask.value)
    gap = terms.apply("mask.gap", ops.Sub(), wide, terms.load(peak.tile.name, peak.tile, peak.at))
    formula = Formula.of(Sketch((*mask.sketch.nodes, *terms.nodes), ()), {gap: mask.at}, terms.loads)

    result, after = in_registers("mask.nearest", dtype, ()), Scalars(dtype)
    is_hidden = after.apply("is_hidden", ops.LessEqual(), after.load(result.name, result), -HIDING_GAP)
    flag = dense_element(after.apply("mask.hides", ops.Cast(dtype), is_hidden), (), Place.SCRATCH)
    return Reduce(_GREATEST, (), chunk, formula, gap, result, after.map((), [flag])), flag
