"""The choices that CPU schedules add to a tile program, and that lowering follows."""

from dataclasses import dataclass
from enum import StrEnum

from sketchfuse.ir.index import Variable

from ..tile.microkernel import MicroKernel

MOST_LANES = 64
MOST_PIXELS = 32
MOST_TASKS = 4096
"""What a config may ask for."""


@dataclass(frozen=True)
class Tasks:
    """A task takes a run of neighbouring points. Without this, each point is a task."""

    count: int


@dataclass(frozen=True)
class Together:
    """This many neighbouring rows of a reduction go through one loop, so that what they share is loaded once."""

    along: Variable
    rows: int


class Staging(StrEnum):
    """Where a product reads its left operand."""

    IN_PLACE = "in_place"
    """Only index maps lie before it. Otherwise it is first computed into scratch, which is where prologues, padding
    and changes of layout happen."""
    ROWS = "rows"
    BAND = "band"
    """Whole lines of the padded image, channels last."""
    PLANES = "planes"
    """The same, one channel after another."""
    PIXELS = "pixels"
    """A band with four bytes for each pixel, which is filled several pixels at a time."""
    PIXELS_OF_PLANES = "pixels_of_planes"
    """The same, from a source that has one channel after another."""


@dataclass(frozen=True)
class RegisterTiling:
    rows: int
    columns: int
    unroll: int
    micro_kernel: MicroKernel
    left: Staging = Staging.IN_PLACE
    right_in_place: bool = False
    """For a right operand that is not packed. Otherwise each panel of it is copied to scratch."""
    right_along_depth: bool = False
    """Whether such an operand is contiguous along the depth, where the micro-kernel takes several steps at once."""
    rows_outermost: bool = False
    """Whether each row tile meets all its panels. Otherwise each panel meets all its rows."""
    prefetch: bool = False
    """Whether the next panel is fetched meanwhile."""
    overruns: bool = False
    """Whether the epilogue may take whole vectors of columns."""
