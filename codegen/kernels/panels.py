"""Packs the right operands of products as panels: a few columns wide, and contiguous along the depth."""

from collections.abc import Sequence

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.graph import Node, Value

from ..schedule import Job
from ..tile.microkernel import MicroKernel


def is_packed(job: Job, root: Node) -> bool:
    """A matmul's right operand is left alone unless it is constant: it is usually another activation."""
    return job.may_pack and (isinstance(root.operator, ops.Convolve) or root.inputs[1].is_constant)


def as_matrices(builder: Builder, root: Node) -> Value:
    """The right operand as `[groups, columns, taps, channels]`."""
    product, right = Product.of(root), root.inputs[1]
    shape: tuple[index.Dimension, ...]
    if product.sliding:
        shape, order = (product.groups, product.columns, product.channels, product.taps), (0, 1, 3, 2)
    else:
        shape, order = (product.groups, 1, product.channels, product.columns), (0, 3, 1, 2)
    return builder.add(ops.Transpose(order), builder.add(ops.Reshape(shape), right))


def pad_axis(builder: Builder, value: Value, axis: int, before: index.Dimension, total: index.Dimension) -> Value:
    """Zeros around an axis, up to a total extent."""
    after = total - before - value.shape[axis]
    if before == after == 0:
        return value
    counts = [tuple(count if each == axis else 0 for each in range(value.rank)) for count in (before, after)]
    return builder.add(ops.Pad(counts[0], counts[1]), value)


def panel_counts(roots: Sequence[Node], columns: int) -> list[index.Dimension]:
    return [index.ceiling_divide(Product.of(root).columns, columns) for root in roots]


def pack_panels(builder: Builder, roots: Sequence[Node], columns: int, kernel: MicroKernel | None = None) -> Value:
    """`[groups, panels, depth, columns]`. Each of several products starts a panel of its own.

    For a micro-kernel that takes several steps of depth at once, each column has those side by side.
    """
    counts = panel_counts(roots, columns)
    total: Value | None = None
    for number, root in enumerate(roots):
        # A sum of padded operands, unlike a concatenation, can be one kernel if it has to run.
        padded = pad_axis(builder, as_matrices(builder, root), 1, sum(counts[:number]) * columns, sum(counts) * columns)
        total = padded if total is None else builder.add(ops.Add(), total, padded)
    assert total is not None
    product = Product.of(roots[0])
    if kernel and kernel.depth > 1:
        filled = pad_axis(builder, total, 3, 0, index.ceiling_divide(product.channels, kernel.depth) * kernel.depth)
        split = builder.add(ops.Reshape((product.groups, sum(counts), columns, -1, kernel.depth)), filled)
        turned = builder.add(ops.Transpose((0, 1, 3, 2, 4)), builder.add(ops.Cast(kernel.operand), split))
        return builder.add(ops.Reshape((product.groups, sum(counts), -1, kernel.depth * columns)), turned)
    split = builder.add(ops.Reshape((product.groups, sum(counts), columns, product.depth)), total)
    return builder.add(ops.Transpose((0, 1, 3, 2)), split)
