"""NVIDIA's matrix instructions, and which of them a job may use. `tir/opencl/twins.cl` spells out their fragments."""

from dataclasses import dataclass

from sketchfuse.ir.fusion.block_weights import block_weights
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.thin import is_thin
from sketchfuse.ir.graph import Node
from sketchfuse.ir.ops.components.quantised import BYTE_PRODUCTS
from sketchfuse.ir.types import DType

from ..schedule import Job
from ..target.device import DeviceProfile

WARP = 32
CELL_BYTES = 16
"""Operands move between memories in cells of this size."""
FRAGMENT = 16
"""A warp's rows and columns come in multiples of this: one instruction's rows, and two instructions' columns."""
ROW_LANES, COLUMN_LANES = 8, 4
"""How a warp's lanes lie over the results of one instruction."""
WORDS_DEEP = 8
"""Of one instruction, in words of 4 bytes."""
WARP_GROUP = 4
"""The warps that take part in one `wgmma`."""

TF32_ROUNDING = 1 + 0.72 * 2**-11
"""Tensor cores cut the last 13 bits off a float32. This factor first adds half of the last bit that stays, on average,
and never a whole one: so sums have no bias, and a number that already fits is not changed."""


@dataclass(frozen=True)
class MatrixInstruction:
    """A warp adds the product of 16 rows and 8 columns, two cells deep, to sums of 32 bits."""

    name: str
    operand: DType
    """The left one, as it lies in memory."""
    right: DType

    @property
    def cell(self) -> int:
        """In elements, as is the depth."""
        return CELL_BYTES // self.operand.size

    @property
    def depth(self) -> int:
        return 2 * self.cell

    @property
    def has_wgmma(self) -> bool:
        """Whether we also have it as a `wgmma`."""
        return self.operand.is_float

    @property
    def can_transpose(self) -> bool:
        """Whether its right operand can be read from cells that run along the columns."""
        return self.operand.is_float

    def __str__(self) -> str:
        return self.name


F16 = MatrixInstruction("f16", DType.F16, DType.F16)
TF32 = MatrixInstruction("tf32", DType.F32, DType.F32)
BYTES = MatrixInstruction("bytes", DType.U8, DType.I8)


def instruction_for(job: Job, root: Node) -> MatrixInstruction | None:
    device, dtype = job.target, root.output.dtype
    assert isinstance(device, DeviceProfile)
    if not device.compute_capability:
        return None
    if isinstance(root.operator, BYTE_PRODUCTS):
        # The tiles between the stages of a pipeline are floats.
        return BYTES if job.is_one_product else None
    is_one_row = Product.of(root).rows == 1
    if dtype == DType.F16 or (dtype == DType.F32 and job.precision == DType.F16):
        # One query uses each key once, which does not repay gathering the keys into local memory.
        is_one_query = is_one_row and is_thin(root) and block_weights(job.sketch, root) is None
        return None if is_one_query else F16
    # TF32 holds every bfloat16. A single row waits only for its weights, so rounding it would gain nothing.
    may_round = dtype == DType.F32 and device.allows_tf32 and not is_one_row
    return TF32 if dtype == DType.BF16 or may_round else None


def twin_bytes(device: DeviceProfile, items: int) -> int:
    """Twins pass registers from lane to lane through local memory."""
    return 32 * items if device.twins else 0
