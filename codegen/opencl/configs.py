"""The choices that OpenCL schedules add to a tile program, and that lowering follows."""

from dataclasses import dataclass

QUAD = 4
"""Local memory is read four elements at a time."""


@dataclass(frozen=True)
class Teams:
    """A work-group runs `count` points of the grid, with a team of `size` work-items for each."""

    size: int
    count: int = 1
    interleaved: bool = False
    """Whether neighbouring work-items belong to neighbouring teams."""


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


def pitch_of(length: int) -> int:
    """An odd number of vectors from row to row puts neighbouring rows in different banks."""
    return ((length + QUAD - 1) // QUAD | 1) * QUAD
