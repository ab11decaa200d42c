"""Brings a product's left operand to where the tile can read it with plain address arithmetic.

It is read in place if only index maps lie before it. Otherwise a task first computes the part that it needs
into scratch, which is where prologues, padding and changes of layout happen.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from sketchfuse.ir import index
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import DType

from ..kernels import axes
from ..kernels.panels import is_packed
from ..schedule import Job
from ..view import strides_in_order
from .loops import span, vectors

if TYPE_CHECKING:
    from ..tir.cpu.function import CpuFunction
    from ..tir.elements import Elements
    from ..tir.memory import StridedArray

Locate: TypeAlias = "Callable[[Index, Subscripts, Index], tuple[StridedArray, Index]]"
"""The memory and address of the element at a row, a tap and a channel."""


FEWEST_PAIRED_CHANNELS = 8


def is_padded(product: Product) -> bool:
    return product.sliding is not None and any((*product.sliding.before, *product.sliding.after))


def is_paired(job: Job) -> bool:
    """Whether a direct product runs in bfloat16. One with few channels would mostly stage its operand."""
    root = job.sketch.roots[0]
    channels = Product.of(root).channels
    is_wanted = job.precision == DType.BF16 and root.output.dtype == DType.F32
    return is_wanted and is_packed(job, root) and isinstance(channels, int) and channels >= FEWEST_PAIRED_CHANNELS


class LeftOperand:
    def __init__(self, function: CpuFunction, elements: Elements, width: int, is_paired: bool) -> None:
        self.function, self.elements, self.width = function, elements, width
        self.code = function.code
        root = elements.sketch.roots[0]
        self.value, self.product = root.inputs[0], Product.of(root)
        self.dtype = DType.BF16 if is_paired else self.value.dtype.arithmetic
        self.channels = self.product.channels + (self.product.channels % 2 if is_paired else 0)
        """As staged. An odd last channel is paired with a zero."""
        at = placement.variables(self.value.shape)
        channel = at[1 if self.product.sliding else -1]
        located = elements.locate(self.value, at)
        addresses = axes.accesses(elements, [(self.value, at)])
        is_contiguous = channel == 0 or not addresses or index.stride(addresses[0], channel) == 1
        self.is_planar = not is_paired and not is_contiguous and index.stride(addresses[0], at[-1]) is not None
        self.is_direct = (
            located is not None and is_contiguous and located[0].dtype == self.dtype and not is_padded(self.product)
        )
        is_windowed = self.product.taps > 1 or is_padded(self.product) or self.is_planar
        self.is_banded = not self.is_direct and self.product.sliding is not None and is_windowed

    @property
    def images(self) -> Dimension:
        """Into how many equal runs the rows fall, which no task may straddle."""
        return self.product.shape[0] if self.is_banded else 1

    def prepare(
        self, group: Index, image: Index, start: Index, count: Index, most: int, is_stale: object = True
    ) -> Locate:
        """Make `count` rows readable, and at most `most`. Rows count from the start of the image."""
        if self.is_direct:
            return lambda row, tap, channel: self._locate(self.product.left(group, row, tap, channel))
        stage = self._stage_band if self.is_banded else self._stage_rows
        return stage(group, image, start, count, most, is_stale)

    def _locate(self, at: Subscripts) -> tuple[StridedArray, Index]:
        located = self.elements.locate(self.value, at)
        assert located is not None
        return located

    def _stage_rows(self, group: Index, _: Index, start: Index, count: Index, most: int, is_stale: object) -> Locate:
        product = self.product
        staged = self.function.scratch("rows", self.dtype, (most, self.channels)).moved((start, 0))
        tap = (0,) * len(product.window)
        with self.code.when(is_stale), span(self.code, "row", start, count, product.rows) as row:

            def copy(channel: Index) -> None:
                staged.store((row, channel), self.elements.read(self.value, product.left(group, row, tap, channel)))

            vectors(self.code, product.channels, 2 * self.width, copy)
            if self.channels != product.channels:
                staged.store((row, product.channels), self.elements.constant(0, product.dtype))
        return lambda row, _, channel: (staged, staged.address((row, channel)))

    def _stage_band(
        self, group: Index, image: Index, start: Index, count: Index, most: int, is_stale: object
    ) -> Locate:
        """Whole lines of the padded input, from the first that the rows need to the last."""
        product, sliding, code = self.product, self.product.sliding, self.code
        assert sliding is not None
        space = product.shape[2:]
        line = index.product(space[1:])
        first = code.in_range(start // line, space[0], "line")
        lines = ((start + count - 1) // line - first) * sliding.stride[0] + sliding.span[0]
        most_lines = (
            index.minimum(index.ceiling_divide(most - 1, line), space[0] - 1) * sliding.stride[0] + sliding.span[0]
        )
        padded = [
            before + extent + after
            for before, extent, after in zip(sliding.before, self.value.shape[2:], sliding.after, strict=True)
        ]
        shape = (self.channels, most_lines, *padded[1:])
        band = self.function.scratch("band", self.dtype, shape)
        order = range(len(shape)) if self.is_planar else (*range(1, len(shape)), 0)
        top = sliding.position(0, first, 0)
        band = replace(band, strides=strides_in_order(shape, order)).moved(
            (0, top, *(-each for each in sliding.before[1:]))
        )
        with code.when(is_stale), code.loop("line", lines, below=most_lines) as step:
            self._fill_line(band, (image, group * product.channels), top + step)

        def locate(row: Index, tap: Subscripts, channel: Index) -> tuple[StridedArray, Index]:
            places = (
                sliding.position(axis, *each)
                for axis, each in enumerate(zip(index.unravel(row, space), tap, strict=True))
            )
            return band, band.address((channel, *places))

        return locate

    def _fill_line(self, band: StridedArray, origin: tuple[Index, Index], line: Index) -> None:
        code, sliding, extents = self.code, self.product.sliding, self.value.shape[2:]
        assert sliding is not None
        zero = self.elements.constant(0, self.product.dtype)

        def store(channel: Index, places: Subscripts, is_inside: bool) -> None:
            at = (origin[0], origin[1] + channel, *places)
            band.store((channel, *places), self.elements.read(self.value, at) if is_inside else zero)

        def fill_piece(places: Subscripts, offset: Index, length: Index, is_inside: bool) -> None:
            if self.is_planar and len(places) == len(extents) - 1:
                with code.loop("channel", self.product.channels) as channel:
                    vectors(
                        code, length, 2 * self.width, lambda each: store(channel, (*places, offset + each), is_inside)
                    )
            else:
                with code.loop("place", length) as place:
                    fill((*places, offset + place), is_inside)

        def fill(places: Subscripts, is_inside: bool) -> None:
            axis = len(places)
            if axis == len(extents):
                vectors(code, self.product.channels, 2 * self.width, lambda channel: store(channel, places, is_inside))
                if self.channels != self.product.channels:
                    store(self.product.channels, places, False)
                return
            before, extent, after = sliding.before[axis], extents[axis], sliding.after[axis]
            pieces = [(-before, before, False), (0, extent, True), (extent, after, False)]
            for offset, length, is_real in pieces if is_inside else [(-before, before + extent + after, False)]:
                if length != 0:
                    fill_piece(places, offset, length, is_real)

        code.branch(
            code.at_most((0, line), (line + 1, extents[0])),
            lambda: fill((code.in_range(line, extents[0], "line"),), True),
            lambda: fill((line,), False),
        )
