"""Brings a product's left operand to where a register tile can read it with plain address arithmetic."""

from collections.abc import Callable
from dataclasses import replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import DType

from ...kernels.accesses import in_memory
from ...tile.operations import Dot, Read
from ...tir.code import Expr, widen
from ...tir.cpu import words
from ...tir.lowering import Point
from ...tir.memory import StridedArray
from ...tir.vectors import lanes
from ...view import strides_in_order
from ..configs import RegisterTiling, Staging
from ..loops import span, vectors
from .accumulators import Location
from .task import Task

SHUFFLED_PIXELS = 4
"""They fill 128 bits. LLVM 22 can loop for ever on a longer shuffle of bytes that is not a power of two long."""

Locate = Callable[[Index, Subscripts, Index], Location]
"""Given a row, a tap, and a channel counted from the first of the operation's depth."""


def is_stale(task: Task, dot: Dot, read: Read, point: Point) -> Expr | bool:
    """Whether a copy of an operand that the thread made earlier is of other elements."""
    axes = (*dot.rows, dot.depth) if read is dot.left else (dot.columns, dot.depth)
    sources = dot.formula.sketch.part([read.value]).inputs
    tiles = [source for value, source in dot.formula.held.items() if value in (read.value, *sources)]
    origins = (subscript for source in tiles for subscript in source.origin)
    return task.is_stale((*read.at, *(axis.range.start for axis in axes), *origins), point)


class LeftOperand:
    def __init__(self, task: Task, dot: Dot, point: Point, config: RegisterTiling) -> None:
        self.task, self.code, self.dot, self.point, self.config = task, task.code, dot, point, config
        self.elements, self.value = task.elements(dot.formula, point), dot.left.value
        self.kernel, target = config.micro_kernel, task.function.target
        is_copy = self.value.dtype.size == 1 and in_memory(dot.formula, dot.left) is not None
        self.width = target.vector_bytes if is_copy else 2 * target.lanes(dot.result.dtype)
        self.zero = self.elements.constant(0, dot.result.dtype)
        fill = dot.convolution.operator.fill if dot.convolution else 0
        self.fill = self.elements.constant(fill - self.kernel.left_shift, dot.result.dtype)
        self.window = dot.convolution.window if dot.convolution else ()
        self.first_channel: Index = 0
        self.channels, most = dot.channels, index.largest(dot.channels)
        if not dot.depth.is_whole:
            self.first_channel, count = task.bounds(dot.depth, point)
            self.channels, most = self.code.in_range(count, dot.depth.range.most + 1, "depth"), dot.depth.range.most
        depth = self.kernel.depth
        self.steps = index.ceiling_divide(self.channels, depth)
        """For each tap. Zeros fill up the last one."""
        self.room = index.round_up(most, depth)

    def prepare(self, start: Index, count: Index, most: int) -> Locate:
        """Make `count` rows readable, and at most `most`."""
        if self.config.left is Staging.IN_PLACE:
            return self._locate
        stale = is_stale(self.task, self.dot, self.dot.left, self.point)
        if self.config.left is Staging.ROWS:
            return self._stage_rows(start, count, most, stale)
        assert self.dot.convolution is not None
        return self._stage_band(self.dot.convolution, start, count, most, stale)

    def _at(self, row: Index, tap: Subscripts, channel: Index) -> Subscripts:
        depth = index.ravel(tap, self.window) * self.dot.channels + self.first_channel + channel
        here = self.point.at(self.dot.rows[0].variable, row).at(self.dot.depth.variable, depth)
        return here.subscripts(self.dot.left.at)

    def _locate(self, row: Index, tap: Subscripts, channel: Index) -> Location:
        located = self.elements.locate(self.value, self._at(row, tap, channel))
        assert located is not None
        return located

    def _fill_up(self, store: Callable[[Index], None]) -> None:
        """The right operand has zeros there. So integers may hold anything, but a float must be finite."""
        missing = self.steps * self.kernel.depth - self.channels
        if missing != 0 and self.kernel.accumulator.is_float:
            with span(self.code, "filler", self.channels, missing, self.room) as channel:
                store(channel)

    def _read(self, at: Subscripts) -> Expr:
        element = self.elements.read(self.value, at)
        if not self.kernel.left_shift:
            return element
        shift = self.elements.constant(self.kernel.left_shift, self.value.dtype)
        return self.elements.apply(ops.Sub(), self.value.dtype, element, shift)

    def _stage_rows(self, start: Index, count: Index, most: int, stale: Expr | bool) -> Locate:
        staged = self.task.function.scratch("rows", self.kernel.operand, (most, self.room)).moved((start, 0))
        tap = (0,) * len(self.window)
        with self.code.when(stale), span(self.code, "row", start, count, self.dot.rows[0].variable.extent) as row:

            def copy(channel: Index) -> None:
                staged.store((row, channel), self._read(self._at(row, tap, channel)))

            vectors(self.code, self.channels, self.width, copy)
            self._fill_up(lambda channel: staged.store((row, channel), self.zero))
        return lambda row, _, channel: (staged, staged.address((row, channel)))

    def _stage_band(self, product: Product, start: Index, count: Index, most: int, stale: Expr | bool) -> Locate:
        """Whole lines of the padded input, from the first that the rows need to the last."""
        sliding, code, space = product.sliding, self.code, product.shape[2:]
        assert sliding is not None
        line = index.product(space[1:])
        first = code.in_range(start // line, space[0], "line")
        lines = ((start + count - 1) // line - first) * sliding.stride[0] + sliding.span[0]
        sides = zip(sliding.before, self.value.shape[2:], sliding.after, strict=True)
        padded = [before + extent + after for before, extent, after in sides]
        most_lines = _most_lines(product, most)
        shape = (self.room, most_lines, *padded[1:])
        # The fewer pixels a line has in this run, the more lines the rows span.
        elements = self.room * index.largest(_most_pixels(product, most, padded))
        band = self.task.function.scratch("band", self.kernel.operand, (elements,))
        order = range(len(shape)) if self.config.left is Staging.PLANES else (*range(1, len(shape)), 0)
        top = sliding.position(0, first, 0)
        strides = tuple(code.in_range(stride, index.largest(stride) + 1) for stride in strides_in_order(shape, order))
        band = replace(band, strides=strides).moved((0, top, *(-before for before in sliding.before[1:])))
        image, first_channel = self._at(0, (0,) * len(self.window), 0)[:2]
        with code.when(stale), code.loop("line", lines, below=most_lines) as step:
            self._fill_line(product, band, (image, first_channel), top + step)

        def locate(row: Index, tap: Subscripts, channel: Index) -> Location:
            places = map(sliding.position, range(len(space)), index.unravel(row, space), tap)
            return band, band.address((channel, *places))

        return locate

    def _words_of_pixels(self, at: Subscripts) -> Expr:
        """Four bytes for each of a vector of pixels, which is the last subscript."""
        image, first, *places, pixels = at
        code, count, channels = self.code, self.code.width(pixels), index.largest(self.channels)
        if self.config.left is Staging.PIXELS_OF_PLANES:
            planes = [widen(self._read((image, first + plane, *places, pixels)), count) for plane in range(channels)]
            return words.bytes_of(code, words.words_of(code, planes, 4), DType.U8)
        pixel, channel = index.unravel(lanes(count * channels), (count, channels))
        run = widen(self._read((image, first + channel, *places, pixels - lanes(count) + pixel)), count * channels)
        picks = [number * channels + min(byte, channels - 1) for number in range(count) for byte in range(4)]
        return code.shuffle([code.bind(run)], picks)

    def _fill_line(self, product: Product, band: StridedArray, origin: tuple[Index, Index], line: Index) -> None:
        """One line of the padded input. `origin` is the image, and the first channel of the group."""
        code, sliding, extents = self.code, product.sliding, self.value.shape[2:]
        assert sliding is not None

        def store(channel: Index, places: Subscripts, is_inside: bool) -> None:
            at = (origin[0], origin[1] + channel, *places)
            band.store((channel, *places), self._read(at) if is_inside else self.fill)

        def fill_pixels(places: Subscripts, pixels: Index, is_inside: bool) -> None:
            count = code.width(pixels)
            start = band.address((0, *places, pixels - lanes(count))) - band.offset
            vector = self._words_of_pixels((*origin, *places, pixels)) if is_inside else self.fill
            band.flat().store((start + lanes(count * self.room),), vector)

        def fill_piece(places: Subscripts, offset: Index, length: Index, is_inside: bool) -> None:
            """Some neighbours along the next axis, which are all in the image or all in the padding."""
            is_last_axis = len(places) == len(extents) - 1
            if is_last_axis and self.config.left is Staging.PLANES:
                with code.loop("channel", self.channels) as channel:
                    vectors(code, length, self.width, lambda at: store(channel, (*places, offset + at), is_inside))
            elif is_last_axis and self.config.left in (Staging.PIXELS, Staging.PIXELS_OF_PLANES):
                width = SHUFFLED_PIXELS if self.config.left is Staging.PIXELS else self.task.function.target.lanes()
                vectors(code, length, width, lambda place: fill_pixels(places, offset + place, is_inside))
            else:
                with code.loop("place", length) as place:
                    fill((*places, offset + place), is_inside)

        def fill(places: Subscripts, is_inside: bool) -> None:
            axis = len(places)
            if axis == len(extents):
                vectors(code, self.channels, self.width, lambda channel: store(channel, places, is_inside))
                self._fill_up(lambda channel: store(channel, places, is_inside=False))
                return
            before, extent, after = sliding.before[axis], extents[axis], sliding.after[axis]
            pieces = [(-before, before, False), (0, extent, True), (extent, after, False)]
            for offset, length, is_real in pieces if is_inside else [(-before, before + extent + after, False)]:
                if length != 0:
                    fill_piece(places, offset, length, is_real)

        code.branch(
            code.at_most((0, line), (line + 1, extents[0])),
            lambda: fill((code.in_range(line, extents[0], "line"),), is_inside=True),
            lambda: fill((line,), is_inside=False),
        )


def _most_lines(product: Product, rows: int) -> Index:
    """Of the padded input, for so many consecutive rows of the product, wherever they start."""
    sliding, space = product.sliding, product.shape[2:]
    assert sliding is not None
    spanned = index.minimum(index.ceiling_divide(rows - 1, index.product(space[1:])), space[0] - 1)
    return spanned * sliding.stride[0] + sliding.span[0]


def _most_pixels(product: Product, rows: int, padded: list[Index]) -> Index:
    """A bound on the padded pixels that a band holds, for any size of image."""
    sliding, space = product.sliding, product.shape[2:]
    assert sliding is not None
    line, padded_line = index.product(space[1:]), index.product(padded[1:])
    if isinstance(line, int):
        return _most_lines(product, rows) * padded_line
    # Along each axis, a padded line has at most this many pixels for each pixel of the result.
    spread = index.product(stride + span for stride, span in zip(sliding.stride[1:], sliding.span[1:], strict=True))
    bound = rows * spread * sliding.stride[0] + (sliding.stride[0] + sliding.span[0]) * index.largest(padded_line)
    return index.minimum(bound, index.largest(index.product(padded)))
