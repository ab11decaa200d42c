"""The instructions that CPU products can be built on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.block_weights import BlockFormat, block_weights
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.graph import Node
from sketchfuse.ir.ops.components.quantised import BYTE_PRODUCTS
from sketchfuse.ir.types import DType

from ..kernels.panels import is_packed
from ..schedule import Job
from ..target.cpu import CpuTarget
from ..tile.microkernel import Instruction, MicroKernel
from .loops import cpu

BF16_WIDENED = MicroKernel("bf16_widened", DType.BF16, DType.F32, depth=2, relative_time=1.3)
BF16_DOT = replace(
    BF16_WIDENED,
    name="vdpbf16ps",
    instruction=Instruction("llvm.x86.avx512bf16.dpbf16ps.512", 16, "bfloat"),
    relative_time=0.5,
)

BYTES_WIDENED = MicroKernel("multiply_add", DType.U8, DType.I32, packed=DType.I8)


def _quads(name: str, instruction: Instruction, relative_time: float = 0.25) -> MicroKernel:
    return MicroKernel(name, DType.U8, DType.I32, 4, instruction, relative_time, DType.I8)


def _pairs(name: str, instruction: Instruction, relative_time: float) -> MicroKernel:
    """Bytes are widened to 16 bits for it."""
    return MicroKernel(name, DType.I16, DType.I32, 2, instruction, relative_time, DType.I8)


def _vnni(lanes: int) -> tuple[MicroKernel, MicroKernel]:
    return (
        _quads("vpdpbusd", Instruction(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", lanes, "i8")),
        _pairs("vpdpwssd", Instruction(f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", lanes, "i16"), 0.5),
    )


def _multiply_adds(lanes: int, of_bytes: str, of_halves: str) -> tuple[MicroKernel, MicroKernel]:
    """Before VNNI. The first is for weights that seldom saturate it."""
    pairs = Instruction(f"llvm.x86.{of_halves}", lanes, "i16", accumulates=False)
    quads = Instruction(f"llvm.x86.{of_bytes}", lanes, "i8", accumulates=False, widening=pairs.name)
    return _quads("pmaddubsw", quads, 0.45), _pairs("pmaddwd", pairs, 0.65)


USDOT = _quads("usdot", Instruction("llvm.aarch64.neon.usdot.v4i32.v16i8", 4, "i8"))
USMMLA = replace(_quads("usmmla", Instruction("llvm.aarch64.neon.usmmla.v4i32.v16i8", 4, "i8"), 0.15), depth=8, rows=2)
SDOT = replace(
    _quads("sdot", Instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", 4, "i8")), operand=DType.I8, left_shift=128
)

BY_FEATURE: dict[DType, tuple[tuple[str | None, tuple[MicroKernel, ...]], ...]] = {
    DType.BF16: (("avx512bf16", (BF16_DOT,)), (None, (BF16_WIDENED,))),
    DType.U8: (
        ("avx512vnni", _vnni(16)),
        ("avxvnni", _vnni(8)),
        ("avx512bw", _multiply_adds(16, "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")),
        ("avx2", _multiply_adds(8, "avx2.pmadd.ub.sw", "avx2.pmadd.wd")),
        ("ssse3", _multiply_adds(4, "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd")),
        ("i8mm", (USMMLA, USDOT)),
        ("dotprod", (SDOT,)),
        (None, (BYTES_WIDENED,)),
    ),
}
"""For each operand type, the best first, with the feature that they need."""

FEWEST_CHANNELS = 8
"""With fewer, a product would mostly be converting its left operand, or multiplying the zeros that fill a step."""


def micro_kernel(job: Job, root: Node) -> MicroKernel:
    product, target = Product.of(root), cpu(job)
    is_deep = isinstance(product.channels, int) and product.channels >= FEWEST_CHANNELS
    if isinstance(root.operator, BYTE_PRODUCTS):
        is_fixed = is_packed(job, root) and root.inputs[1].is_constant
        has_small_weights = is_fixed and root.operator.small_weights
        takes_two_rows = is_fixed and is_deep and index.largest(product.rows) > 1
        return next(
            kernel
            for kernel in _offers(target, DType.U8)
            if (is_fixed or not kernel.left_shift)
            and (has_small_weights or not kernel.saturates)
            and (takes_two_rows or kernel.rows == 1)
        )
    if is_packed(job, root) and (weights := block_weights(job.sketch, root)):
        assert isinstance(root.operator, ops.MatMul)
        activation_bits = 8 if job.precision == DType.BF16 else root.operator.activation_bits
        return _block_kernel(target, weights.format, activation_bits)
    plain = MicroKernel.plain(product.dtype)
    may_narrow = product.dtype == DType.F32 and is_deep and is_packed(job, root)
    return next(_offers(target, job.precision), plain) if may_narrow else plain


def window_kernel(target: CpuTarget) -> MicroKernel:
    """For a depthwise convolution of bytes, whose lanes are channels with operands of their own."""
    return next(kernel for kernel in _offers(target, DType.U8) if kernel.rows == 1 and not kernel.saturates)


def _offers(target: CpuTarget, dtype: DType) -> Iterator[MicroKernel]:
    for feature, kernels in BY_FEATURE.get(dtype, ()):
        if feature is None or feature in target.features:
            yield from kernels


@lru_cache(maxsize=64)
def _block_kernel(target: CpuTarget, blocks: BlockFormat, activation_bits: int | None) -> MicroKernel:
    def suits(kernel: MicroKernel) -> bool:
        # Codes of 4 bits cannot saturate an instruction, and may as well be signed.
        takes_codes = blocks.bits < 8 or not (kernel.left_shift or kernel.saturates)
        is_precise = activation_bits is not None and 8 * kernel.operand.size >= activation_bits
        return kernel.instruction is not None and kernel.rows == 1 and takes_codes and is_precise

    inner = MicroKernel.plain(DType.F32)
    if best := next(filter(suits, _offers(target, DType.U8)), None):
        inner = replace(best, left_shift=0) if best.left_shift else best.with_signed_left()
    # Each block's integer sums are converted, and multiplied by two scales.
    scaling = 2.5 / blocks.size if inner.instruction else 0
    time = inner.relative_time + scaling
    return MicroKernel(inner.name, DType.F32, DType.F32, blocks.size, relative_time=time, blocks=blocks, inner=inner)
