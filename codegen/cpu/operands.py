"""Decides, from their layouts, how a `dot` on a CPU gets at its operands."""

from dataclasses import replace

from sketchfuse.ir import index
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ..kernels.accesses import Views, in_memory, main_address, may_overrun
from ..tile.microkernel import WORD_BYTES, MicroKernel
from ..tile.operations import Dot, Formula, Read
from .configs import RegisterTiling, Staging


def with_operands(dot: Dot, config: RegisterTiling, views: Views) -> Dot:
    """The operation under a config, to which this adds how the operands are read."""
    kernel = config.micro_kernel
    if dot.left.value.dtype == DType.I8 and kernel.right == DType.I8 and dot.result.dtype == DType.I32:
        config = replace(config, micro_kernel=kernel.with_signed_left())  # The product is transposed.
    if kernel.blocks:
        config = replace(config, rows_outermost=False, prefetch=False)
    left = left_staging(dot, config.micro_kernel, views)
    is_uneven = not isinstance(dot.columns.variable.extent, int) and len(dot.epilogues) == 1
    overruns = is_uneven and may_overrun(dot.epilogues[0], dot.epilogues[0].axes[-1], config.columns, views)
    if isinstance(dot.right, Read) and kernel.depth > 1:
        config = replace(config, right_along_depth=_stride(dot.formula, dot.right, dot.depth.position, views) == 1)
    return replace(dot, config=replace(config, left=left, right_in_place=_is_panel(dot, config), overruns=overruns))


def left_staging(dot: Dot, kernel: MicroKernel, views: Views) -> Staging:
    formula, value, product = dot.formula, dot.left.value, dot.convolution
    source = in_memory(formula, dot.left)
    dtype = source and (formula.held[source.value] if source.value in formula.held else views[source.value]).dtype
    can_stay = dtype == kernel.operand and dot.channels % kernel.depth == 0
    if product is None:
        (rows,) = dot.rows
        deeper, lower = (_stride(formula, dot.left, axis.position, views) for axis in (dot.depth, rows))
        # A scalar at a time, any even step will do. But rows must lie side by side if a step of depth leaves the line.
        is_even = deeper in (0, 1) or (kernel.depth == 1 and deeper is not None and lower == 1)
        return Staging.IN_PLACE if can_stay and is_even else Staging.ROWS
    anywhere = Read(value, placement.variables(value.shape))
    is_contiguous = _stride(formula, anywhere, anywhere.at[1], views) in (0, 1)
    if can_stay and is_contiguous and not product.is_padded:
        return Staging.IN_PLACE
    if kernel.depth == 1 and not is_contiguous and _stride(formula, anywhere, anywhere.at[-1], views) is not None:
        return Staging.PLANES
    room = index.round_up(product.channels, kernel.depth)
    if value.dtype == DType.U8 and kernel.depth > 1 and room == WORD_BYTES and len(product.window) > 1:
        across, along = (_stride(formula, anywhere, anywhere.at[axis], views) for axis in (1, -1))
        if along == 1 or (across, along) == (1, product.channels):
            return Staging.PIXELS_OF_PLANES if along == 1 else Staging.PIXELS
    return Staging.BAND if product.taps > 1 or product.is_padded else Staging.ROWS


def _is_panel(dot: Dot, config: RegisterTiling) -> bool:
    """Whether the right operand lies in a tile whose rows are long enough for a panel."""
    source = in_memory(dot.formula, dot.right) if isinstance(dot.right, Read) else None
    held = dot.formula.held.get(source.value) if source else None
    if source is None or held is None or held.padded % config.columns or config.micro_kernel.depth > 1:
        return False
    along, down = (index.stride(held.address(source.at), axis.position) for axis in (dot.columns, dot.depth))
    start = index.substitute(held.address(source.at), {dot.columns.variable: dot.columns.range.start})
    return along == 1 and down is not None and all(factor % held.padded == 0 for _, factor in index.terms(start))


def _stride(formula: Formula, read: Read, along: Index, views: Views) -> Index | None:
    """In the largest tensor that goes into the operand."""
    address = main_address(formula, read, views)
    return 0 if address is None or along == 0 else index.stride(address, along)
