"""Moves scales from the operands of a product to its result, so that it runs on integers."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.index_maps import IndexMap
from sketchfuse.ir.ops.components.quantised import BYTE_PRODUCTS, BYTES, LARGEST_SMALL_PAIR
from sketchfuse.ir.ops.composites.integer_products import integer_product
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType

from ..rewriting import Rewriter, rewrite
from .codes import dequantiser

GREATEST_DEPTH = (2**31 - 1) // 255**2
"""A deeper sum could leave 32 bits, where the float product that it stands for would not."""

MOST_LARGE_PAIRS = 0.008
"""As a share of all. At this, about a third of a kernel's steps meet one."""

SHORTEST_ROUNDED_SIDE = 128

Producers = Callable[[Value], Node | None]


def multiply_integers(graph: Graph) -> Graph:
    return rewrite(graph, _multiply)


def obstacle(node: Node, producer: Producers) -> str | None:
    """Why a float product cannot run on integers."""
    is_convolution = isinstance(node.operator, ops.Convolve)
    # The axes that a scale may not vary along. A convolution's padding needs one zero point for the whole source.
    every = tuple(range(-node.inputs[0].rank, 0))
    sides = (every, every[1:]) if is_convolution else ((-1,), (-2,))
    for value, side, summed in zip(node.inputs, ("first", "second"), sides, strict=True):
        what = f"its {side} operand"
        source = dequantiser(producer(value))
        if source is None:
            found = dequantiser_behind(value, producer)
            if found and (isinstance(found.operator, ops.DequantizeNibbles) or found.inputs[0].dtype.is_nibble):
                return f"{what} has 4-bit codes"
            return f"the scale of {what} varies along the sum" if found else f"{what} is not quantised"
        codes, *parameters = source.inputs
        if codes.dtype not in BYTES:
            return f"{what} has {codes.dtype[1:]}-bit codes"
        if any(-axis <= part.rank and part.shape[axis] != 1 for part in parameters for axis in summed):
            return f"the scale of {what} varies along the sum"
    if index.largest(Product.of(node).depth) > GREATEST_DEPTH:
        return f"a sum of over {GREATEST_DEPTH:,} products could overflow 32 bits"
    return None


def may_round_activations(node: Node, producer: Producers) -> bool:
    """Whether a float matmul is of quantised weights, and large enough that integers would repay the rounding.

    With 16 bits and a scale for each block, that errs by far less than the weights do.
    """
    if not isinstance(node.operator, ops.MatMul) or not dequantiser_behind(node.inputs[1], producer):
        return False
    return min(map(index.largest, node.inputs[1].shape[-2:])) >= SHORTEST_ROUNDED_SIDE


def dequantiser_behind(value: Value, producer: Producers) -> Node | None:
    """Looking through index maps."""
    node = producer(value)
    while node and isinstance(node.operator, IndexMap):
        node = producer(node.inputs[0])
    return node if node and isinstance(node.operator, ops.Dequantize) else None


def _multiply(rewriter: Rewriter, node: Node) -> Value | None:
    operator = node.operator
    if not isinstance(operator, Contraction) or not node.output.dtype.is_float:
        return None
    if obstacle(node, rewriter.producer):
        if isinstance(operator, ops.MatMul) and may_round_activations(node, rewriter.producer):
            return rewriter.add(replace(operator, activation_bits=operator.activation_bits or 16), *node.inputs)
        return None
    sources = (source for value in node.inputs if (source := rewriter.producer(value)))
    (left, left_scale, left_zero), (right, right_scale, right_zero) = (
        [Term(rewriter, value) for value in source.inputs] for source in sources
    )
    if isinstance(operator, ops.Convolve):
        operator = replace(operator, fast_relaxed_math=False)
        right_scale = right_scale.reshape((-1, *(1,) * (left.rank - 2))) if right_scale.rank else right_scale
    sums = integer_product(operator, left, left_zero, right, right_zero)
    return (sums.cast(DType.F32) * (left_scale.widened() * right_scale.widened())).cast(node.output.dtype).value


def mark_small_weights(graph: Graph) -> Graph:
    """Kernels are chosen and shared without a look at their weights, so the operator has to say what those are like.

    Products of one tensor get the same mark, so that they can still be siblings.
    """
    marks: dict[Value, bool] = {}
    for node in graph.nodes:
        if isinstance(node.operator, BYTE_PRODUCTS) and (weights := node.inputs[1].data) is not None:
            along_depth = np.moveaxis(weights, 1 if isinstance(node.operator, ops.Convolve) else -2, 0)
            sums = along_depth[1::2].astype(np.int16) + along_depth[:-1:2]
            is_small = np.count_nonzero(np.abs(sums) > LARGEST_SMALL_PAIR) <= MOST_LARGE_PAIRS * sums.size
            marks[node.inputs[0]] = marks.get(node.inputs[0], True) and bool(is_small)

    def mark(rewriter: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.operator, BYTE_PRODUCTS) or not node.inputs[1].is_constant:
            return None
        return rewriter.add(replace(node.operator, small_weights=marks[node.inputs[0]]), *node.inputs)

    return rewrite(graph, mark)
