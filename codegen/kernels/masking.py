"""Skips the chunks that a mask hides. The kernel looks at the mask as it runs, so any mask will do: a constant, a
comparison of subscripts, or an input."""

from dataclasses import dataclass

from sketchfuse.ir import ops
from sketchfuse.ir.fusion.masks import HIDING_GAP, Mask
from sketchfuse.ir.fusion.placement import Placement
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.tiling import Range, Tiling

from ..tile.operations import Axis, Formula, Place, Reduce, Skip, Statement, in_registers
from .scalars import Scalars, dense_element, lowest

_GREATEST = ops.Reduce("max", ())


@dataclass(frozen=True)
class Skipping:
    before: Statement
    """Finds the greatest of the mask in each row. A row that is masked alike everywhere hides nothing."""
    each_turn: tuple[Statement, ...]


def skipping(mask: Mask, tiling: Tiling) -> Skipping:
    stream, dtype = tiling.regions.stream, mask.value.dtype.arithmetic
    assert stream is not None
    rows = tuple(Axis(variable, tiling.range_of(variable)) for variable in mask.rows)

    result, scalars = in_registers("mask.greatest", dtype, rows), Scalars(dtype)
    finite = scalars.apply("mask.peak", ops.Maximum(), scalars.load(result.name, result), lowest(dtype))
    peak = dense_element(finite, rows, Place.SCRATCH)
    formula = Formula(mask.sketch, Placement({mask.value: mask.at}, frozenset()))
    everywhere = (Axis(stream, Range.whole(stream.extent)),)
    before = Reduce(_GREATEST, rows, everywhere, formula, mask.value, result, scalars.map(rows, [peak]))

    scalars = Scalars(dtype)
    wide = mask.value if mask.value.dtype == dtype else scalars.apply("mask.wide", ops.Cast(dtype), mask.value)
    gap = scalars.apply("mask.gap", ops.Sub(), wide, scalars.load(peak.tile.name, peak.tile, peak.at))
    sketch = Sketch((*mask.sketch.nodes, *scalars.nodes), ())
    formula = Formula(sketch, Placement({gap: mask.at}, frozenset()), loads=tuple(scalars.loads))

    result, scalars = in_registers("mask.nearest", dtype, ()), Scalars(dtype)
    is_hidden = scalars.apply("is_hidden", ops.LessEqual(), scalars.load(result.name, result), -HIDING_GAP)
    flag = dense_element(scalars.apply("mask.hides", ops.Cast(dtype), is_hidden), (), Place.SCRATCH)
    chunk = (*rows, Axis(stream, tiling.range_of(stream)))
    test = Reduce(_GREATEST, (), chunk, formula, gap, result, scalars.map((), [flag]))
    return Skipping(before, (test, Skip(flag.tile)))
