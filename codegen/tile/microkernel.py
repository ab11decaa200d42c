"""The innermost step of a `dot`, as data. Packing, pricing and lowering all follow from it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sketchfuse.ir.fusion.block_weights import BlockFormat
from sketchfuse.ir.index import ceiling_divide
from sketchfuse.ir.types import DType

WORD_BYTES = 4
WORD_BITS = 8 * WORD_BYTES


@dataclass(frozen=True)
class Instruction:
    """An LLVM intrinsic `accumulator = name(accumulator, first, second)`, on vectors of `lanes` accumulators.

    If only one operand is unsigned, it is the first.
    """

    name: str
    lanes: int
    operand: str
    """LLVM's name for an operand's element type."""
    accumulates: bool = True
    """If not, it takes only the operands, and an addition follows."""
    widening: str | None = None
    """If its sums have 16 bits, the intrinsic that adds them in pairs, given a vector of ones."""

    @property
    def spare_registers(self) -> int:
        """For its products, and for the ones."""
        return (not self.accumulates) + bool(self.widening)


@dataclass(frozen=True)
class MicroKernel:
    """Adds `depth` products to each of a vector of accumulators: one row, and a column in each lane.

    A lane of the right operand holds its column's `depth` neighbouring elements, so panels are packed as
    `[depth / self.depth, columns, self.depth]`. Every lane of the left operand holds the same elements of the row.
    """

    name: str
    operand: DType
    """Of the left operand, as it is staged."""
    accumulator: DType
    depth: int = 1
    instruction: Instruction | None = None
    """Without one, operands are widened to the accumulator's type, and multiplied and added a step at a time."""
    relative_time: float = 1.0
    """The time of a multiply-add, against that of plain ones in the accumulator's type."""
    packed: DType | None = None
    """The right operand's type in its panels, if that is not the left one's."""
    rows: int = 1
    """With 2, a vector of accumulators is two rows by two columns, and each half of an operand is one of those."""
    left_shift: int = 0
    """Taken from the left operand so that it fits its type. Each panel then starts with what that loses: this much
    times the sum of each column, as one step of accumulators."""
    blocks: BlockFormat | None = None
    """If the panels hold codes with a scale for each block. A step is then one block."""
    inner: MicroKernel | None = None
    """What multiplies within a block."""

    @staticmethod
    def plain(dtype: DType) -> MicroKernel:
        return MicroKernel("multiply_add", dtype.arithmetic, dtype.arithmetic)

    @property
    def right(self) -> DType:
        return self.packed or self.operand

    @property
    def weight_bytes(self) -> float:
        """For each element of a panel."""
        return self.blocks.bytes / self.blocks.size if self.blocks else self.right.size

    @property
    def saturates(self) -> bool:
        """Whether a pair of large weights would overflow the instruction. Panels then start with a byte for each step,
        which is 1 if the step has such a pair. That step is taken twice, with half of its weights each time."""
        return self.instruction is not None and self.instruction.widening is not None

    @property
    def rounds_left(self) -> bool:
        """Whether blocks are multiplied as integers, for which the left operand is rounded to codes too."""
        return self.inner is not None and self.inner.instruction is not None

    def header_steps(self, steps: int, columns: int) -> int:
        """The room at the start of a packed panel, before its `steps`."""
        return ceiling_divide(steps, self.depth * columns) if self.saturates else int(self.left_shift != 0)

    def with_signed_left(self) -> MicroKernel:
        """This product of bytes, for a signed left operand and an unsigned right one."""
        return replace(self, operand=DType.I8 if self.operand == DType.U8 else self.operand, packed=DType.U8)

    def __str__(self) -> str:
        return f"{self.name} of {self.blocks}" if self.blocks else self.name
