"""A depthwise convolution of bytes, on the same instructions as a product.

Taps that lie across the run share a word: for a 3x3 window, the three lines of one column. Each word of input is built
once, and one instruction then multiplies it by a whole column of weights. A line in the padding is read from the
nearest real one and gets weights of 0. What the padding adds is in the sums from the start.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from sketchfuse.ir import index, ops
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts, replace_at
from sketchfuse.ir.types import DType

from ...tile.operations import Window
from ...tir.code import Expr, convert
from ...tir.cpu import words
from ...tir.elements import Elements
from ...tir.memory import Registers
from ..microkernels import window_kernel
from .task import Task

MOST_UNROLLED_WORDS = 4

TapsAlong = Callable[[], AbstractContextManager[list[Index]]]


@dataclass(frozen=True)
class _Line:
    """One position of the window across the run."""

    taps: Subscripts
    source: Subscripts
    """Within the operand."""
    is_inside: Expr | bool
    is_real: Expr | bool
    """False past the last line, where a loop over words fills up the last one."""


class ByteWindow:
    def __init__(self, task: Task, window: Window, elements: Elements, run_axis: int | None, along: TapsAlong) -> None:
        operator = window.stencil.root.operator
        assert isinstance(operator, ops.ByteConvolve) and window.weights is not None
        self.function, self.code, self.elements, self.stencil = task.function, task.code, elements, window.stencil
        self.run_axis, self.along, self.fill = run_axis, along, operator.fill
        self.weights = self.function.tensor(window.weights)
        self.kernel = window_kernel(self.function.target)
        self.across = [axis for axis in self.stencil.moving if axis != run_axis]

    def sums(self, outputs: Sequence[Subscripts], is_inside: bool) -> list[Registers]:
        """The outputs differ only along the run. `is_inside` says that their windows keep within it."""
        function, code, first = self.function, self.code, outputs[0]
        start = function.registers("start", DType.I32, lanes=code.width(first[1]))
        start[0] = self._integer(0)
        if self.fill or self.kernel.left_shift:
            for lines in self._words(first):
                self._add_unseen(start, lines, first[1])
        totals = [function.registers("total", DType.I32, lanes=max(map(code.width, at))) for at in outputs]
        for total in totals:
            total[0] = start[0]
        # Where a bounded axis is empty in this run, no line is nearest.
        with code.when(code.at_most(*((1, self.stencil.operand.shape[axis]) for axis in self.across))):
            for lines in self._words(first):
                with self.along() as steps:
                    self._multiply(totals, outputs, lines, steps, is_inside)
        return totals

    def _words(self, output: Subscripts) -> Iterator[list[_Line]]:
        """The lines that share each word. For a tall window this opens a loop, and yields once within it."""
        count, depth = math.prod(self.stencil.sliding.size[axis] for axis in self.across), self.kernel.depth
        if count <= MOST_UNROLLED_WORDS * depth:
            for first in range(0, count, depth):
                yield [self._line(output, number, count) for number in range(first, min(first + depth, count))]
            return
        with self.code.loop("word", index.ceiling_divide(count, depth)) as word:
            yield [self._line(output, word * depth + part, count) for part in range(depth)]

    def _line(self, output: Subscripts, number: Index, count: int) -> _Line:
        code, stencil = self.code, self.stencil
        source = [stencil.position(axis, place, 0) for axis, place in enumerate(output)]
        taps: list[Index] = [0] * len(output)
        sizes = [stencil.sliding.size[axis] for axis in self.across]
        tests: list[tuple[Index, Index]] = [(number + 1, count)]
        for axis, tap in zip(self.across, index.unravel(index.minimum(number, count - 1), sizes), strict=True):
            position, extent = stencil.position(axis, output[axis], tap), stencil.operand.shape[axis]
            taps[axis], source[axis] = tap, code.in_range(index.clamp(position, 0, extent - 1), extent, "line")
            tests += [(0, position), (position + 1, extent)]
        return _Line(tuple(taps), tuple(source), code.at_most(*tests), code.at_most(tests[0]))

    def _add_unseen(self, start: Registers, lines: Sequence[_Line], channel: Index) -> None:
        """The padding's share, and what is taken from the source to make it signed."""
        code = self.code
        with self.along() as steps:
            for line in lines:
                outside = code.select(line.is_real, self._integer(self.fill), self._integer(0))
                unseen = code.select(line.is_inside, self._integer(self.kernel.left_shift), outside)
                total = self._integer(0)
                for step in steps:
                    total = self.elements.apply(ops.Add(), DType.I32, total, self._weight(line, step, channel))
                start[0] = self.elements.multiply_add(DType.I32, total, unseen, start[0])

    def _multiply(
        self,
        totals: Sequence[Registers],
        outputs: Sequence[Subscripts],
        lines: Sequence[_Line],
        steps: Sequence[Index],
        is_inside: bool,
    ) -> None:
        code, kernel, axis, zero = self.code, self.kernel, self.run_axis, self._integer(0)
        users: defaultdict[Index, list[tuple[Registers, Expr]]] = defaultdict(list)
        for step in steps:
            parts = [code.select(line.is_inside, self._weight(line, step, outputs[0][1]), zero) for line in lines]
            weights = words.words_of(code, parts, kernel.depth)
            for total, output in zip(totals, outputs, strict=True):
                users[0 if axis is None else self.stencil.position(axis, output[axis], step)].append((total, weights))
        for position, using in users.items():
            sources = [line.source if axis is None else replace_at(line.source, axis, position) for line in lines]
            is_blank = not is_inside and self.elements.inside(self.stencil.operand, sources[0]) is False
            if is_blank and self.fill == kernel.left_shift:
                continue
            word = words.words_of(code, [self._element(source, is_inside) for source in sources], kernel.depth)
            for total, weights in using:
                if kernel.instruction:
                    total[0] = self.function.multiply_words(kernel, word, weights, total[0])
                else:
                    left, right = convert(word, "int32"), convert(weights, "int32")
                    total[0] = self.elements.multiply_add(DType.I32, left, right, total[0])

    def _element(self, at: Subscripts, is_inside: bool) -> Expr:
        elements, operand = self.elements, self.stencil.operand
        fill, shift = (elements.constant(number, DType.U8) for number in (self.fill, self.kernel.left_shift))
        element = elements.read(operand, at) if is_inside else elements.read_padded(operand, at, fill)
        return elements.apply(ops.Xor(), DType.U8, element, shift) if self.kernel.left_shift else element

    def _weight(self, line: _Line, step: Index, channel: Index) -> Expr:
        taps = line.taps if self.run_axis is None else replace_at(line.taps, self.run_axis, step)
        return self.code.bind(convert(self.weights.load(*taps[2:], channel), "int32"))

    def _integer(self, number: int) -> Expr:
        return self.elements.constant(number, DType.I32)
