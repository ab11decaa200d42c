"""Folds a quantiser's division into the scales before it, and drops the clamps that its saturation repeats.

That may flip a rounding. So it is done only to values whose last bit is not fixed anyway: those that come from a
dequantiser, a sum or a transcendental function. A quantiser of the caller's own numbers still divides.
"""

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.fusion.sketch import is_root
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.interpreter import evaluate
from sketchfuse.ir.ops.components.elementwise import Transcendental
from sketchfuse.ir.ops.components.index_maps import IndexMap
from sketchfuse.ir.types import Array, DType

from ..rewriting import Rewriter, rewrite

DEEPEST_FOLD = 8
"""How many nodes a division may pass on its way to a constant."""


def fold_divisions(graph: Graph) -> Graph:
    inexact: set[Value] = set()
    for node in graph.nodes:
        is_source = is_root(node) or isinstance(node.operator, ops.Dequantize | Transcendental)
        if is_source or not inexact.isdisjoint(node.inputs):
            inexact.add(node.output)

    def fold(rewriter: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.operator, ops.Quantize):
            return None
        x, scale, zero = node.inputs
        if scale.data is None or zero.data is None or scale.rank or zero.rank or not scale.data > 0:
            return None
        bare = _without_clamps(rewriter, node)
        if x in inexact and scale.data != 1:
            reciprocal = _divided_constant(rewriter, rewriter.constant(1, DType.F32, "reciprocal"), scale.data)
            folded = _divided(rewriter, bare, scale.data, DEEPEST_FOLD)
            if folded := folded or (reciprocal and rewriter.add(ops.Mul(), bare, reciprocal)):
                return rewriter.add(node.operator, folded, rewriter.constant(1, DType.F32), zero)
        return None if bare is x else rewriter.add(node.operator, bare, scale, zero)

    return rewrite(graph, fold)


def _without_clamps(rewriter: Rewriter, quantiser: Node) -> Value:
    x, *parameters = quantiser.inputs
    low, high = quantiser.output.dtype.limits
    while (node := rewriter.producer(x)) and isinstance(node.operator, ops.Maximum | ops.Minimum):
        bound = node.inputs[1]
        if bound.data is None or bound.rank or np.isnan(bound.data):
            break
        (code,) = evaluate(quantiser.operator, [np.asarray(value.data) for value in (bound, *parameters)])
        if int(code) != (low if isinstance(node.operator, ops.Maximum) else high):
            break
        x = node.inputs[0]
    return x


def _divided(rewriter: Rewriter, value: Value, divisor: Array, depth: int) -> Value | None:
    """`value / divisor`, if that takes no more work than `value`."""
    if value.is_constant:
        return _divided_constant(rewriter, value, divisor)
    node = rewriter.producer(value)
    if node is None or depth == 0:
        return None
    operator, inputs = node.operator, list(node.inputs)
    # Dividing the operands at any one of these sets of positions divides the result.
    choices: list[tuple[int, ...]]
    if isinstance(operator, ops.Dequantize):
        choices = [(1,)] if inputs[1].is_constant and inputs[1].dtype == DType.F32 else []
    elif rewriter.is_shared(value):
        choices = []
    elif isinstance(operator, ops.Mul):
        choices = [(1,), (0,)]
    elif isinstance(operator, ops.Add | ops.Sub | ops.Maximum | ops.Minimum | IndexMap):
        choices = [tuple(range(len(inputs)))]
    else:
        choices = []
    for positions in choices:
        divided = {position: _divided(rewriter, inputs[position], divisor, depth - 1) for position in positions}
        if all(divided.values()):
            operands = (divided.get(position) or operand for position, operand in enumerate(inputs))
            with rewriter.origin(*node.origins, source=node.source):
                return rewriter.add(operator, *operands, name=value.name)
    return None


def _divided_constant(rewriter: Rewriter, constant: Value, divisor: Array) -> Value | None:
    try:
        with np.errstate(over="raise", under="raise"):
            return rewriter.constant(np.asarray(constant.data) / divisor, name=constant.name)
    except FloatingPointError:
        return None
