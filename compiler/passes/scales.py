"""Folds constant scales into the weights before them, which is all that batch-norm folding is.

Scales move towards the product through a constant shift on the way, and neighbouring shifts merge. That
reorders rounding, so it is done only straight after a product, whose own sum has no fixed order either. For the same
reason, a matmul whose operands are both scaled by a number needs only one of those multiplications.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.types import Array, DType

from .rewriting import Rewriter, rewrite

LARGEST_SHIFT = 1 << 10
"""Adding a larger constant wipes out low bits. A model may rely on that, as masks and rounding tricks do."""

LARGEST_SCALE = 1e9
"""Past this the product's partial sums could overflow where its result does not."""

SMALLEST_MOVED = 1 / 64
"""A scale from this to 1 can move from one operand of a product to the other, and neither overflow nor lose much."""


class _Step(NamedTuple):
    """An addition or a multiplication of a constant, which keeps the shape of its other operand."""

    operand: Value
    constant: Array


def fold_scales(graph: Graph) -> Graph:
    return rewrite(_multiply_by_reciprocals(graph), _fold)


def _multiply_by_reciprocals(graph: Graph) -> Graph:
    """Division by a constant on the way into a smooth, bounded function, where its last bit cannot matter."""

    def multiply(rewriter: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.operator, ops.Div) or node.output.dtype != DType.F32 or rewriter.is_shared(node.output):
            return None
        (reader,), divisor = graph.readers[node.output], node.inputs[1].data
        if divisor is None or not isinstance(reader.operator, ops.Erf | ops.Tanh | ops.Sigmoid):
            return None
        if not np.all((np.abs(divisor) > 1e-30) & (np.abs(divisor) < 1e30)):
            return None
        return rewriter.add(ops.Mul(), node.inputs[0], rewriter.constant(1 / divisor, DType.F32, "reciprocal"))

    return rewrite(graph, multiply)


def _fold(rewriter: Rewriter, node: Node) -> Value | None:
    if isinstance(node.operator, ops.MatMul):
        return _scale_once(rewriter, node)
    if (step := _constant_step(node)) is None:
        return None
    operand, constant = step
    if isinstance(node.operator, ops.Mul):
        return _scale(rewriter, operand, constant)
    producer = _sole_producer(rewriter, operand)
    if producer is None or not isinstance(producer.operator, ops.Add) or not (earlier := _constant_step(producer)):
        return None
    product = rewriter.producer(earlier.operand)
    if product is None or not isinstance(product.operator, Contraction):
        return None
    # A shift by one number, beside another shift, may be there for the way it rounds.
    is_rounding = min(constant.size, earlier.constant.size) == 1 and earlier.constant.any()
    if is_rounding or not _is_small(constant, earlier.constant):
        return None
    return _redo(rewriter, producer, earlier.operand, rewriter.constant(earlier.constant + constant, name="shift"))


def _scale_once(rewriter: Rewriter, product: Node) -> Value | None:
    """PyTorch's attention scales both queries and keys, and a cache holds far more keys than a run has queries."""
    left, right = (_sole_producer(rewriter, value) for value in product.inputs)
    steps = [_constant_step(node) for node in (left, right) if node and isinstance(node.operator, ops.Mul)]
    scaled = [step for step in steps if step and _is_movable(step.constant)]
    if left is None or len(scaled) < 2:
        return None
    (queries, first), (keys, second) = scaled
    scale = rewriter.constant((first * second).reshape(()), name="scale")
    return rewriter.add(product.operator, _redo(rewriter, left, queries, scale), keys)


def _is_movable(scale: Array) -> bool:
    return scale.size == 1 and bool(SMALLEST_MOVED <= abs(scale.item()) <= 1)


def _scale(rewriter: Rewriter, value: Value, scale: Array) -> Value | None:
    """`value * scale` with the multiplication folded away, if it can be."""
    producer = _sole_producer(rewriter, value)
    if producer is None:
        return None
    if isinstance(producer.operator, Contraction):
        weights = _scaled_weights(producer, scale)
        if weights is None:
            return None
        return _redo(rewriter, producer, producer.inputs[0], rewriter.constant(weights, name=producer.inputs[1].name))
    step = _constant_step(producer)
    if step is None or not isinstance(producer.operator, ops.Add) or not _is_small(step.constant, scale):
        return None
    operand, shift = step
    scaled = _scale(rewriter, operand, scale)
    return scaled and _redo(rewriter, producer, scaled, rewriter.constant(shift * scale, name="scaled"))


def _redo(rewriter: Rewriter, node: Node, *inputs: Value) -> Value:
    """The node on other operands, doing the work of the node that is being folded as well."""
    result = rewriter.add(node.operator, *inputs, name=node.output.name)
    origins = tuple(dict.fromkeys((*node.origins, *rewriter.nodes[-1].origins)))
    rewriter.nodes[-1] = replace(rewriter.nodes[-1], origins=origins, source=node.source)
    return result


def _scaled_weights(product: Node, scale: Array) -> Array | None:
    weights, rank = product.inputs[1].data, product.output.rank
    is_convolution = isinstance(product.operator, ops.Convolve)
    extents = (1,) * (rank - scale.ndim) + scale.shape
    if weights is None or scale.size != extents[1 if is_convolution else -1]:
        return None
    factors = scale.reshape((-1,) + (1,) * (weights.ndim - 1) if is_convolution else -1)
    try:
        with np.errstate(over="raise", under="raise", invalid="raise"):
            scaled: Array = weights * factors
    except FloatingPointError:
        return None  # A weight would leave the normal range, though its product with an input need not.
    return scaled if np.isfinite(scaled).all() else None


def _sole_producer(rewriter: Rewriter, value: Value) -> Node | None:
    return None if rewriter.is_shared(value) else rewriter.producer(value)


def _constant_step(node: Node) -> _Step | None:
    if isinstance(node.operator, ops.Add | ops.Mul) and node.output.dtype in (DType.F32, DType.F64):
        limit = LARGEST_SHIFT if isinstance(node.operator, ops.Add) else LARGEST_SCALE
        for operand, constant in (node.inputs, node.inputs[::-1]):
            if constant.data is not None and operand.shape == node.output.shape and constant.data.size:
                return _Step(operand, constant.data) if np.abs(constant.data).max() < limit else None
    return None


def _is_small(first: Array, second: Array) -> bool:
    """Whether combining two constants gives one no larger than the larger."""
    return np.broadcast(first, second).size == max(first.size, second.size)
