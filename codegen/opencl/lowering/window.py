"""A `window`: a work-item computes a few neighbouring outputs, and reads each input that they share once."""

import math
from collections import defaultdict
from contextlib import ExitStack

from sketchfuse.ir import ops
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts

from ...tile.operations import Window
from ...tir.code import Expr, convert, element_type
from ...tir.lowering import Point
from ..limits import profile
from .team import Team

LONGEST_UNROLLED_WINDOW = 11
MOST_UNROLLED_TAPS = 25
MOST_UNROLLED_PRODUCTS = 200
"""In a stretch, where no other work-group hides the latency of a loop's turns or of a branch around a load."""


def slide(team: Team, window: Window, point: Point) -> None:
    code, run = team.code, window.run
    with team.share(window.axes, window.lanes, point, team.members, {run: window.pixels} if run else {}) as first:
        points = [first.at(run, first.values[run] + pixel) for pixel in range(window.pixels)] if run else [first]
        for here, total in zip(points, _totals(team, window, points), strict=True):
            with code.when(code.at_most((here.values[run] + 1, run.extent)) if run else True):
                team.compute(window.epilogue, here.with_result(window.result, total))


def _totals(team: Team, window: Window, points: list[Point]) -> list[Expr]:
    code, function, stencil, dtype = team.code, team.function, window.stencil, window.result.dtype
    operator, size, operand = stencil.root.operator, stencil.sliding.size, stencil.operand
    elements, outputs = team.elements(window.formula, points[0]), [point.subscripts(window.at) for point in points]
    fill = elements.constant(operator.identity(dtype) if isinstance(operator, ops.Window) else 0, dtype)
    outside = elements.constant(operator.fill, dtype) if isinstance(operator, ops.Convolve) else fill
    width = window.lanes.width if window.lanes else 1
    is_in_stretch = profile(function.step.job).is_in_stretch

    def read(at: Subscripts) -> Expr:
        # Bytes are widened as they are read, and padded with their zero point.
        if is_in_stretch and not window.formula.held and operand.dtype.is_float:
            return elements.read_padded(operand, at, fill)
        borders = (pair for axis in stencil.moving for pair in ((0, at[axis]), (at[axis] + 1, operand.shape[axis])))
        return function.read_where(code.at_most(*borders), lambda: elements.read(operand, at), dtype, width, outside)

    totals = function.registers("total", dtype, len(points), width)
    for number in range(len(points)):
        totals[number] = fill
    pairwise = function.pairwise_sum(totals, stencil.summed_taps)
    # Along the run, the taps of a short window are written out, so that neighbouring outputs share their reads.
    run_axes = [window.at.index(axis.position) for axis in window.axes if axis.variable == window.run]
    written_out = next((axis for axis in run_axes if size[axis] <= LONGEST_UNROLLED_WINDOW), None)
    along = 1 if written_out is None else size[written_out]
    most_unrolled = max(MOST_UNROLLED_TAPS, MOST_UNROLLED_PRODUCTS // (len(points) * width) if is_in_stretch else 0)
    unroll = math.prod(size) <= most_unrolled
    with ExitStack() as stack:
        taps = [
            0 if axis == written_out else stack.enter_context(code.loop("tap", extent, unroll))
            for axis, extent in enumerate(size)
        ]
        users: defaultdict[Subscripts, list[tuple[int, tuple[Index, ...]]]] = defaultdict(list)
        for number, output in enumerate(outputs):
            for step in range(along):
                tap = tuple(step if axis == written_out else other for axis, other in enumerate(taps))
                users[tuple(map(stencil.position, range(len(tap)), output, tap))].append((number, tap))
        # Asking for everything before using any of it keeps all the loads in flight together.
        seen = {source: read(source) for source in users}
        used_taps = dict.fromkeys(tap for using in users.values() for _, tap in using)
        weights = function.tensor(window.weights) if window.weights else None
        factors = {tap: weights.load(*tap[2:], outputs[0][1]) for tap in used_taps} if weights else {}
        factors = {tap: convert(factor, element_type(fill)) for tap, factor in factors.items()}
        for source, using in users.items():
            for number, tap in using:
                if isinstance(operator, ops.Window):
                    totals[number] = elements.apply(operator.combiner, dtype, totals[number], seen[source])
                else:
                    totals[number] = elements.multiply_add(dtype, seen[source], factors[tap], totals[number])
        pairwise.advance(along)
    pairwise.finish()
    return [code.bind(totals[number]) for number in range(len(points))]
