"""Brings blocks of a product's operands into local memory for tensor cores.

A block is *lines* of *cells*. A cell is 16 bytes, and a line is a row of the left operand or a column of the right,
unless the operand lies the other way in memory. Cells are swizzled, so that eight neighbouring lines have the same
cell in eight different banks. The pattern is the one that `wgmma` reads.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from sketchfuse.ir import index
from sketchfuse.ir.fusion.sketch import is_literal
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ...kernels.accesses import in_memory
from ...tile.operations import Panels, Read
from ...tir.code import Expr, widen
from ...tir.opencl import nvidia, words
from ...tir.opencl.memory import AlignedArray
from ...tir.vectors import lanes
from ..configs import QUAD
from ..limits import divides, dividing
from ..tensor_cores import TF32_ROUNDING
from .sharing import guarded
from .warps import WarpBlock

BANK_CELLS = 8
"""This many cells span all the banks."""


class Operand:
    """One operand's block. Its methods take the block's `start`, in cells of the working memory."""

    def __init__(self, block: WarpBlock, *, is_left: bool, offset: int) -> None:
        """`offset` is where it lies among the blocks of one step."""
        config, dot = block.config, block.dot
        self.code, self.function, self.config, self.is_left = block.code, block.function, config, is_left
        self.item, self.offset = block.team.members.own, offset
        self.memory = block.team.working_memory(dot, DType.F32)
        self.cell = cell = config.instruction.cell
        is_packed = not is_left and isinstance(dot.right, Panels)
        self.is_constant = is_packed and self.function.is_constant(block.right_read.value)
        self.piece = cell if is_packed else dividing(cell, dot.channels)
        """How many elements along the depth are inside or outside the operand together."""
        read = dot.left if is_left else block.right_read
        # A copy can fill the padding only with zeros.
        is_filled = is_left and dot.convolution is not None and dot.convolution.fill != 0
        along_depth = self.piece == cell and not is_filled and self._is_copy(block, read, dot.depth.variable)
        self.is_transposed = (
            not (is_left or along_depth)
            and dot.columns.is_aligned(cell)
            and divides(cell, dot.columns.variable.extent)
            and config.allows_transposed
            and self._is_copy(block, read, dot.columns.variable)
        )
        """Whether its lines are steps of depth, and its cells run along the columns."""
        self.is_copy = along_depth or self.is_transposed
        """Whether cells lie in memory just as the instruction wants them. Others are worked out in registers."""
        self.needs_rounding = config.instruction.operand == DType.F32 and self.is_copy and not is_packed
        """Weights are rounded as they are packed, and what passes through registers is rounded there."""
        self._rounds = config.instruction.operand == DType.F32 and not is_packed
        breadth = config.rows if is_left else config.columns
        self.lines, depth = (config.depth, breadth) if self.is_transposed else (breadth, config.depth)
        self.cells = depth // cell
        self.line_cells = math.gcd(self.cells, BANK_CELLS)
        """A longer line is cut into pieces of this length, and the same pieces of all lines lie together."""
        self._turns = index.ceiling_divide(self.size, config.items)
        self._is_line_first = not self.is_copy and not self._runs_along_depth(block, read)
        self._packs_at_once = config.instruction.operand.is_integer
        """Floats are narrowed on their way out of the registers. Bytes would then take four times as many."""
        self._quads = 1 if self._packs_at_once else cell // QUAD
        """The registers in which a cell waits."""
        if not self.is_copy:
            self._fetched = self.function.registers("fetched", DType.F32, self._turns * self._quads, QUAD)

    @property
    def size(self) -> int:
        """In cells."""
        return self.lines * self.cells

    def position(self, start: Index, line: Index, cell: Index) -> Index:
        key = line // (BANK_CELLS // self.line_cells) % self.line_cells
        swizzled = nvidia.flipped(self.code, cell % self.line_cells, key, self.line_cells)
        return self.unswizzled(start, line, cell // self.line_cells * self.line_cells) + swizzled

    def unswizzled(self, start: Index, line: Index, cell: Index) -> Index:
        piece = cell // self.line_cells
        return start + self.offset + (piece * self.lines + line) * self.line_cells + cell % self.line_cells

    def pointer(self, position: Index) -> Expr:
        return nvidia.address(self.code, self.memory.vectors[QUAD], self.memory.offset // QUAD + position)

    def floats(self, position: Index, word: Index) -> Expr:
        """`word` is within the cell, and may have lanes."""
        return self.memory.load(position * QUAD + word)

    def fetch(self, block: WarpBlock, step: Index, start: Index) -> None:
        with self._share() as (turn, line, cell):
            if self.is_copy:
                self._copy(block, step, line, cell, self.pointer(self.position(start, line, cell)))
                return
            # The compiler may join loads only where it sees that they are neighbours, so take the widest.
            width = min(self.piece, QUAD) if self._packs_at_once else self.piece
            count = self.cell // width
            pieces = (self._read(block, line, (step * self.cells + cell) * count + at, width) for at in range(count))
            values = nvidia.joined(self.code, *(widen(piece, width) for piece in pieces))
            if self._packs_at_once:
                values = nvidia.viewed(self.code, words.packed(self.code, values), DType.F32)
            for quad in range(self._quads):
                own = nvidia.picked(self.code, values, *range(QUAD * quad, QUAD * quad + QUAD))
                self._fetched[turn * self._quads + quad] = own

    def put(self, start: Index) -> None:
        """Finishes what `fetch` began, for an operand that passes through registers."""
        if self.is_copy:
            return
        code, quads = self.code, self._quads
        with self._share() as (turn, line, cell):
            values = nvidia.joined(code, *(self._fetched[turn * quads + quad] for quad in range(quads)))
            if self.config.instruction.operand == DType.F16:
                values = nvidia.viewed(code, nvidia.to_halves(code, values, saturates=True), DType.F32)
            elif self._rounds:
                values = nvidia.scaled(code, values, TF32_ROUNDING)
            self.memory.store([self.position(start, line, cell) * QUAD + lanes(QUAD)], values)

    def _copy(self, block: WarpBlock, step: Index, line: Index, cell: Index, to: Expr) -> None:
        if self.is_transposed:
            read, is_inside = block.right_across_at(step * self.lines + line, cell, self.cell)
        elif self.is_left:
            read, is_inside = block.left_at(line, step * self.cells + cell, self.cell)
        else:
            read, is_inside = block.right_at(block.column_of(line), step * self.cells + cell, self.cell)
        located = block.elements.locate(read.value, read.at)
        assert located is not None
        array, address = located
        source = nvidia.address(self.code, array.buffer, address - lanes(self.cell))
        is_reused = self.is_left and block.dot.convolution is not None and block.dot.convolution.taps > 1
        self.function.nvidia.copy(to, source, is_inside, is_reused)

    def _read(self, block: WarpBlock, line: Index, piece: Index, width: int) -> Expr:
        if self.is_left:
            return block.left(line, piece, width)
        read, is_inside = block.right_at(block.column_of(line), piece, width)
        return block.or_zeros(is_inside, width, lambda: block.elements.read(read.value, read.at))

    def _is_copy(self, block: WarpBlock, read: Read, along: index.Variable) -> bool:
        located = self._located(block, read, along, self.cell)
        if located is None:
            return False
        array, address = located
        wanted = self.config.instruction.operand if self.is_left else self.config.instruction.right
        return array.dtype == wanted and array.vector_number(address) is not None

    def _located(
        self, block: WarpBlock, read: Read, along: index.Variable, width: int
    ) -> tuple[AlignedArray, Index] | None:
        """Where any vector along that variable lies, if it is in global memory."""
        source = in_memory(block.dot.formula, read)
        if source is None or source.value in block.dot.formula.held or is_literal(source.value):
            return None
        vector = index.variable("vector", index.ceiling_divide(along.extent, width)) * width + lanes(width)
        array = self.function.tensor(source.value)
        assert isinstance(array, AlignedArray)
        return array, array.address(block.point.at(along, vector).subscripts(source.at))

    def _runs_along_depth(self, block: WarpBlock, read: Read) -> bool:
        """Whether neighbouring work-items do better to take neighbouring cells than neighbouring lines."""
        located = self._located(block, read, block.dot.depth.variable, max(self.piece, 2))
        return self.piece > 1 if located is None else self.code.lane_stride(located[1]) == 1

    @contextmanager
    def _share(self) -> Iterator[tuple[Index, Index, Index]]:
        """The work-item's cells: which of its own each is, its line, and its place in that."""
        items, inner = self.config.items, self.lines if self._is_line_first else self.cells
        outer = self.size // inner
        with self.code.loop("load", self._turns, unroll=True) as turn:
            if items % inner == 0:
                high, low = self.function.places(self.item, (items // inner, inner))
                high += turn * (items // inner)
            else:
                slot = turn * items + self.item
                high, low = slot // inner, self.code.in_range(slot % inner, inner)
            with guarded(self.code, high, outer) as high:
                yield (turn, low, high) if self._is_line_first else (turn, high, low)
