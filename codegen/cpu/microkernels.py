"""The instructions that CPU products can be built on."""

from dataclasses import replace

from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.graph import Node
from sketchfuse.ir.types import DType

from ..kernels.panels import is_packed
from ..schedule import Job
from ..tile.microkernel import Instruction, MicroKernel
from .loops import cpu

BF16_WIDENED = MicroKernel("bf16_widened", DType.BF16, DType.F32, depth=2, relative_time=1.3)
BF16_DOT = replace(
    BF16_WIDENED,
    name="vdpbf16ps",
    instruction=Instruction("llvm.x86.avx512bf16.dpbf16ps.512", 16, "bfloat"),
    relative_time=0.5,
)

BY_FEATURE: dict[DType, tuple[tuple[str | None, MicroKernel], ...]] = {
    DType.BF16: (("avx512bf16", BF16_DOT), (None, BF16_WIDENED)),
}
"""For each operand type, the best first, with the feature that it needs."""

FEWEST_CHANNELS = 8
"""With fewer, a product would mostly be converting its left operand."""


def micro_kernel(job: Job, root: Node) -> MicroKernel:
    product = Product.of(root)
    is_deep = isinstance(product.channels, int) and product.channels >= FEWEST_CHANNELS
    is_narrowed = product.dtype == DType.F32 and is_deep and is_packed(job, root)
    offers = BY_FEATURE.get(job.precision, ()) if is_narrowed else ()
    usable = (kernel for feature, kernel in offers if feature is None or feature in cpu(job).features)
    return next(usable, MicroKernel.plain(product.dtype))
