"""Packs the right operands of products as panels: a few columns wide, and contiguous along the depth."""

from collections.abc import Sequence

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.block_weights import block_weights
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.ops.components.index_maps import replace_at
from sketchfuse.ir.ops.components.quantised import LARGEST_SMALL_PAIR
from sketchfuse.ir.types import Array

from ..schedule import Job
from ..tile.microkernel import MicroKernel
from .block_panels import BlockPanels, in_panels


def is_packed(job: Job, root: Node) -> bool:
    """A matmul's right operand is left alone unless it is constant: it is usually another activation."""
    is_fixed = root.inputs[1].is_constant or (job.is_cpu and block_weights(job.sketch, root) is not None)
    return job.may_pack and (isinstance(root.operator, ops.Convolve) or is_fixed)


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
    nothing = (0,) * value.rank
    return builder.add(ops.Pad(replace_at(nothing, axis, before), replace_at(nothing, axis, after)), value)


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
        filled = pad_axis(builder, total, 3, 0, index.round_up(product.channels, kernel.depth))
        split = builder.add(ops.Reshape((product.groups, sum(counts), columns, -1, kernel.depth)), filled)
        turned = builder.add(ops.Transpose((0, 1, 3, 2, 4)), builder.add(ops.Cast(kernel.right), split))
        panels = builder.add(ops.Reshape((product.groups, sum(counts), -1, kernel.depth * columns)), turned)
        has_headers = kernel.left_shift or kernel.saturates
        return _with_headers(builder, panels, roots, columns, kernel) if has_headers else panels
    split = builder.add(ops.Reshape((product.groups, sum(counts), columns, product.depth)), total)
    return builder.add(ops.Transpose((0, 1, 3, 2)), split)


def pack_weights(job: Job, builder: Builder, roots: Sequence[Node], columns: int, kernel: MicroKernel) -> Value:
    """Panels in whichever form the micro-kernel reads."""
    if not kernel.blocks:
        return pack_panels(builder, roots, columns, kernel)
    found = (block_weights(job.sketch, root) for root in roots)
    assert kernel.inner is not None
    depth = kernel.inner.depth
    panels = [builder.add(BlockPanels(weights, columns, depth), *weights.operands) for weights in found if weights]
    return builder.add(ops.Concat(1), *panels) if len(panels) > 1 else panels[0]


def _with_headers(builder: Builder, panels: Value, roots: Sequence[Node], columns: int, kernel: MicroKernel) -> Value:
    """Each panel of constant bytes, after what the micro-kernel needs to know of it."""
    steps = index.largest(panels.shape[2])
    room = kernel.header_steps(steps, columns)

    def header(root: Node) -> Array:
        weights = _in_steps(root, kernel.depth)
        if kernel.left_shift:
            sums = weights.sum((1, 2), np.int32)[:, None] * np.int32(kernel.left_shift)
            return in_panels(sums, columns).view(np.int8)
        is_large = np.abs(weights[:, :, 0::2].astype(np.int16) + weights[:, :, 1::2]) > LARGEST_SMALL_PAIR
        flags = in_panels(np.asarray(is_large.any(2)), columns).any(-1).astype(np.int8)
        padded = np.pad(flags, ((0, 0), (0, 0), (0, room * kernel.depth * columns - steps)))
        return padded.reshape(*flags.shape[:2], room, -1)

    headers = builder.constant(np.concatenate(list(map(header, roots)), 1))
    parts = pad_axis(builder, headers, 2, 0, room + steps), pad_axis(builder, panels, 2, room, room + steps)
    return builder.add(ops.Add(), *parts)


def _in_steps(root: Node, depth: int) -> Array:
    """A constant right operand as `[groups, steps, depth, columns]`."""
    builder = Builder()
    (matrices,) = interpret(builder.finish({"matrices": as_matrices(builder, root)}), {}).values()
    filled = np.pad(matrices, ((0, 0), (0, 0), (0, 0), (0, -matrices.shape[-1] % depth)))
    return filled.reshape(*filled.shape[:2], -1, depth).transpose(0, 2, 3, 1)
