"""A `window` as tiles of a few neighbouring outputs along one axis, the run.

The run is split into borders and an interior, which tests nothing. Where a border's place is known now, its tiles
are written out with only the taps that fall inside. No padded copy is made.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from sketchfuse.ir import index, ops
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts, replace_at

from ...tile.operations import Axis, Window
from ...tir.code import Expr
from ...tir.elements import Elements
from ...tir.lowering import Point
from ...tir.memory import Registers
from ...tir.vectors import lanes
from ..loops import span
from .byte_window import ByteWindow
from .task import Task

LONGEST_UNROLLED_WINDOW = 11
MOST_BORDER_TILES = 3


class EmitTile(Protocol):
    def __call__(self, start: Index, count: int, is_inside: bool) -> None:
        """Given its first output, their count, and whether all that they read is inside."""


class Slider:
    def __init__(self, task: Task, window: Window) -> None:
        self.task, self.code, self.window, self.stencil = task, task.code, window, window.stencil
        self.run = next((axis for axis in window.axes if axis.variable == window.run), None)
        self.run_axis = window.at.index(self.run.position) if self.run else None

    def slide(self, point: Point) -> None:
        window, run = self.window, self.run
        if run is None:
            self.task.cover(window.axes, window.lanes, point, lambda here, _: self._tile([here], is_inside=False))
            return
        along = window.lanes
        inner = [axis for axis in window.axes if along and axis.variable == along.variable and axis is not run]

        def line(here: Point, _: int) -> None:
            def tile(start: Index, count: int, is_inside: bool) -> None:
                width = along.width if along and along.variable == run.variable else 1
                places = [start + offset + lanes(min(width, count - offset)) for offset in range(0, count, width)]

                def compute(lane: Point, _: int) -> None:
                    self._tile([lane.at(run.variable, place) for place in places], is_inside)

                self.task.cover(inner, along, here, compute)

            self._cover_run(run, here, tile)

        self.task.cover([axis for axis in window.axes if axis is not run and axis not in inner], None, point, line)

    def _cover_run(self, run: Axis, point: Point, tile: EmitTile) -> None:
        assert self.run_axis is not None
        code, sliding, axis, length = self.code, self.stencil.sliding, self.run_axis, self.window.pixels
        extent, limit = run.variable.extent, self.stencil.operand.shape[axis]
        start, count = self.task.bounds(run, point)
        start, count = code.in_range(start, extent + 1, "start"), code.in_range(count, run.range.most + 1, "count")
        full = count // length
        # The outputs from `first` to before `last` have all their taps inside.
        first = index.ceiling_divide(sliding.before[axis], sliding.stride[axis])
        last = (limit + sliding.before[axis] - sliding.span[axis]) // sliding.stride[axis] + 1
        leading = code.in_range(index.clamp(index.ceiling_divide(first - start, length), 0, full), full + 1)
        trailing = code.in_range(index.clamp((last - start) // length, leading, full), full + 1)

        def tiles(begin: Index, end: Index, is_inside: bool) -> None:
            most_written_out = 0 if is_inside else MOST_BORDER_TILES
            if isinstance(begin, int) and isinstance(end, int) and end - begin <= most_written_out:
                for border in range(begin, end):
                    tile(start + border * length, length, is_inside)
            elif index.largest(full) > 0 and begin != end:
                with code.loop("tile", end - begin, below=full) as number:
                    tile(code.in_range(start + (begin + number) * length, extent - length + 1), length, is_inside)

        tiles(0, leading, is_inside=False)
        tiles(leading, trailing, is_inside=True)
        tiles(trailing, full, is_inside=False)
        if isinstance(rest := count % length, int):
            if rest:
                tile(start + full * length, rest, is_inside=False)
        else:
            with span(code, "single", start + full * length, rest, extent) as position:
                tile(position, 1, is_inside=False)

    def _tile(self, points: list[Point], is_inside: bool) -> None:
        """The points differ only along the run."""
        elements = self.task.elements(self.window.formula, points[0])
        outputs = [point.subscripts(self.window.at) for point in points]
        if isinstance(self.stencil.root.operator, ops.ByteConvolve):
            of_bytes = ByteWindow(self.task, self.window, elements, self.run_axis, self._taps_along)
            totals = of_bytes.sums(outputs, is_inside)
        else:
            totals = self._totals(elements, outputs, is_inside)
        for point, total in zip(points, totals, strict=True):
            self.task.compute(self.window.epilogue, point.with_result(self.window.result, total[0]))

    def _totals(self, elements: Elements, outputs: list[Subscripts], is_inside: bool) -> list[Registers]:
        code, function, stencil, axis = self.code, self.task.function, self.stencil, self.run_axis
        operator, operand, dtype = stencil.root.operator, stencil.operand, self.window.result.dtype
        totals = [function.registers("total", dtype, lanes=max(map(code.width, at), default=1)) for at in outputs]
        fill = elements.constant(operator.identity(dtype) if isinstance(operator, ops.Window) else 0, dtype)
        for total in totals:
            total[0] = fill
        sums = [function.pairwise_sum(total, stencil.summed_taps) for total in totals]
        with self._taps_across(outputs[0]) as (source, taps), self._taps_along() as along:
            # Each input is read once, and goes to all the outputs that see it while it is in a register.
            users: defaultdict[Subscripts, list[tuple[int, Subscripts]]] = defaultdict(list)
            for number, output in enumerate(outputs):
                for step in along:
                    if axis is None:
                        users[source].append((number, taps))
                    else:
                        position = stencil.position(axis, output[axis], step)
                        users[replace_at(source, axis, position)].append((number, replace_at(taps, axis, step)))
            for at, using in users.items():
                if not is_inside and elements.inside(operand, at) is False:
                    continue
                element = elements.read(operand, at) if is_inside else elements.read_padded(operand, at, fill)
                for number, tap in using:
                    total = totals[number]
                    if isinstance(operator, ops.Window):
                        total[0] = elements.apply(operator.combiner, dtype, total[0], element)
                    else:
                        weight = self._weight(*tap[2:], outputs[number][1])
                        total[0] = elements.multiply_add(dtype, element, weight, total[0])
            for pairwise in sums:
                pairwise.advance(len(along))
        for pairwise in sums:
            pairwise.finish()
        return totals

    def _weight(self, *at: Index) -> Expr:
        assert self.window.weights is not None
        weights = self.task.function.tensor(self.window.weights)
        return self.code.remember((weights, at), lambda: weights.load(*at))

    @contextmanager
    def _taps_across(self, output: Subscripts) -> Iterator[tuple[Subscripts, Subscripts]]:
        """Loop over the window's other axes, skipping what lies outside. Gives the source's subscripts and the taps."""
        stencil, code = self.stencil, self.code
        source = [stencil.position(axis, place, 0) for axis, place in enumerate(output)]
        taps: list[Index] = [0] * len(output)
        with ExitStack() as stack:
            for axis in (moving for moving in stencil.moving if moving != self.run_axis):
                size, extent = stencil.sliding.size[axis], stencil.operand.shape[axis]
                taps[axis] = stack.enter_context(code.loop("tap", size, unroll=size <= 3))
                position = stencil.position(axis, output[axis], taps[axis])
                stack.enter_context(code.when(code.at_most((0, position), (position + 1, extent))))
                source[axis] = code.in_range(position, extent)
            yield tuple(source), tuple(taps)

    @contextmanager
    def _taps_along(self) -> Iterator[list[Index]]:
        size = 1 if self.run_axis is None else self.stencil.sliding.size[self.run_axis]
        if size <= LONGEST_UNROLLED_WINDOW:
            yield list(range(size))
        else:
            with self.code.loop("tap", size) as tap:
                yield [tap]
