"""The choices that OpenCL schedules add to a tile program, and that lowering follows."""

from dataclasses import dataclass

from sketchfuse.ir.index import ceiling_divide, round_up

from ..tile.microkernel import WORD_BYTES
from .tensor_cores import COLUMN_LANES, FRAGMENT, ROW_LANES, WARP, MatrixInstruction

QUAD = 4
"""Local memory is read four elements at a time."""
FAN_IN = 8
"""Partial results are combined this many at a time: a barrier costs more than a few reads of local memory."""


@dataclass(frozen=True)
class Teams:
    """A work-group runs `count` points of the grid, with a team of `size` work-items for each."""

    size: int
    count: int = 1
    interleaved: bool = False
    """Whether neighbouring work-items belong to neighbouring teams."""
    most_registers: int = 0
    """For each work-item, on NVIDIA's devices; 0 for no limit."""


@dataclass(frozen=True)
class RowSharing:
    """How a team that has several rows to reduce divides itself among them."""

    members: int
    """For each row."""
    interleaved: bool = False


@dataclass(frozen=True)
class GroupTiling:
    """How a work-group divides a `dot` among its work-items."""

    m0: int
    n0: int
    k0: int
    """ACL's register tile: a work-item's rows and columns, and how much depth it takes at each step."""
    row_items: int
    column_items: int
    slices: int = 1
    """This many work-items share each element, and take a slice of the depth each."""
    width: int = QUAD
    """Of the vectors along the columns."""
    stages_left: bool = False
    stages_right: bool = False
    """Whether each step's block of that operand goes through local memory."""
    buffers: int = 1
    """With two copies of the blocks, a step needs one barrier and not two."""
    right_along_depth: bool = False
    """Whether the right operand is fetched along its depth, as it lies in memory, and turned in local memory."""
    left_overruns: bool = False
    """Whether the left operand is in a padded tile, so that whole vectors can be read to the end of the depth."""
    image: bool = False
    halves: bool = False
    """Whether each step's products are formed and summed in half precision."""
    words: bool = False
    """Whether the operands are bytes that go four to a word. Depths here then count words."""

    @property
    def rows(self) -> int:
        return self.m0 * self.row_items

    @property
    def columns(self) -> int:
        return self.n0 * self.column_items

    @property
    def depth(self) -> int:
        """Of one step."""
        return self.k0 * self.slices

    @property
    def packing(self) -> int:
        """How many of the product's elements one unit of depth holds."""
        return WORD_BYTES if self.words else 1

    @property
    def step_elements(self) -> int:
        return self.depth * self.packing

    @property
    def items(self) -> int:
        return self.row_items * self.column_items * self.slices

    @property
    def vectors(self) -> int:
        return self.n0 // self.width

    @property
    def partial_elements(self) -> int:
        """Of local memory, for adding the slices up."""
        return self.slices * self.rows * self.columns if self.slices > 1 else 0

    @property
    def left_elements(self) -> int:
        return self.rows * pitch_of(self.depth) if self.stages_left else 0

    @property
    def block_elements(self) -> int:
        """Of local memory, for one copy of a step's blocks."""
        return self.left_elements + (self.depth * self.columns if self.stages_right else 0)

    @property
    def local_elements(self) -> int:
        return max(self.buffers * self.block_elements, self.partial_elements)


@dataclass(frozen=True)
class WarpTiling:
    """How a work-group divides a `dot` among its warps, for tensor cores."""

    instruction: MatrixInstruction
    warp_rows: int
    warp_columns: int
    k0: int
    """A warp's part of the block, and how many instructions deep it goes at each step."""
    row_warps: int
    column_warps: int = 1
    slices: int = 1
    """This many warps share each element, and take a slice of the depth each."""
    buffers: int = 2
    """How many steps' blocks local memory holds."""
    width: int = 2
    """Of the vectors of results. Past 2, the columns are dealt out in another order on their way to local memory."""
    wgmma: bool = False
    left_is_small: bool = False
    """Whether the left operand is known to be within the range of halves."""

    @property
    def rows(self) -> int:
        return self.warp_rows * self.row_warps

    @property
    def columns(self) -> int:
        return self.warp_columns * self.column_warps

    @property
    def depth(self) -> int:
        """Of one step."""
        return self.k0 * self.slices * self.instruction.depth

    @property
    def step_elements(self) -> int:
        return self.depth

    @property
    def items(self) -> int:
        return WARP * self.row_warps * self.column_warps * self.slices

    @property
    def m0(self) -> int:
        """The rows of one work-item."""
        return self.warp_rows // ROW_LANES

    @property
    def n0(self) -> int:
        """Its columns."""
        return self.warp_columns // COLUMN_LANES

    @property
    def vectors(self) -> int:
        return self.n0 // self.width

    def vectors_for(self, columns: int) -> int:
        """The same for a box of any breadth, where a warp has whole rows with their columns in order."""
        return 2 * ceiling_divide(columns, FRAGMENT) if (self.column_warps, self.width) == (1, 2) else self.vectors

    @property
    def allows_transposed(self) -> bool:
        """Whether the right operand may lie along its columns in local memory."""
        return self.width == 2 and not self.wgmma and self.instruction.can_transpose

    @property
    def line_elements(self) -> int:
        """Of local memory, counted as floats, for one row or column at one step."""
        return 2 * QUAD * self.k0 * self.slices

    @property
    def partial_elements(self) -> int:
        return self.slices * self.rows * self.columns if self.slices > 1 else 0

    @property
    def local_elements(self) -> int:
        return max(self.buffers * (self.rows + self.columns) * self.line_elements, self.partial_elements)


AnyTiling = GroupTiling | WarpTiling


@dataclass(frozen=True)
class RowWarps:
    """A work-group runs one point of the grid, and each of its warps takes some rows through every operation."""

    warps: int
    rows: int
    """Of each tile. The warps may have room for more."""
    local_elements: int
    most_registers: int = 0


def in_quads(elements: int) -> int:
    """Rounded up to whole ones."""
    return round_up(elements, QUAD)


def pitch_of(length: int) -> int:
    """An odd number of vectors from row to row puts neighbouring rows in different banks."""
    return (ceiling_divide(length, QUAD) | 1) * QUAD
