"""The innermost step of a `dot`, as data. Packing, pricing and lowering all follow from it."""

from dataclasses import dataclass

from sketchfuse.ir.types import DType


@dataclass(frozen=True)
class Instruction:
    """An LLVM intrinsic `accumulator = name(accumulator, right, left)`, on vectors of `lanes` accumulators."""

    name: str
    lanes: int
    operand: str
    """LLVM's name for an operand's element type."""


@dataclass(frozen=True)
class MicroKernel:
    """Adds `depth` products to each of a vector of accumulators: one row, and a column in each lane.

    A lane of the right operand holds its column's `depth` neighbouring elements, so panels are packed as
    `[depth / self.depth, columns, self.depth]`. Every lane of the left operand holds the same elements of the row.
    """

    name: str
    operand: DType
    accumulator: DType
    depth: int = 1
    instruction: Instruction | None = None
    """Without one, operands are widened to the accumulator's type, and multiplied and added a step at a time."""
    relative_time: float = 1.0
    """The time of a multiply-add, against that of plain ones in the accumulator's type."""

    @staticmethod
    def plain(dtype: DType) -> "MicroKernel":
        return MicroKernel("multiply_add", dtype.arithmetic, dtype.arithmetic)

    def __str__(self) -> str:
        return self.name
