"""Two operators, an ONNX name for each, and a rewrite that finds one of them in models that spell it out."""

import numpy as np

from sketchfuse.compiler.plugin import Expression, define_operator
from sketchfuse.ir import ops


@define_operator
def soft_threshold(x, *, margin: float = 0.5):
    """By composition: any NumPy code that `jit` takes."""
    return x - np.clip(x, -margin, margin)


@define_operator
def city_block(points, centres):
    """By an index expression, with a reduction over its last subscript."""
    shape = points.shape[0], centres.shape[0], points.shape[1]
    steps = np.fromfunction(lambda i, j, k: abs(points[i, k] - centres[j, k]), shape, dtype=int, like=points)
    return steps.sum(-1)


def shrink(x, *, lambd=0.5):
    """An ONNX node's inputs are the operands, and its attributes the keywords."""
    return soft_threshold(margin=lambd)(x)


def find_soft_threshold(result):
    """sign(x) * relu(abs(x) - margin) takes five operators for what two can do."""
    match result:
        case Expression(
            ops.Mul(),
            [
                Expression(ops.Sign(), [x]),
                Expression(ops.Relu(), [Expression(ops.Sub(), [Expression(ops.Abs(), [same]), margin])]),
            ],
        ) if same is x and margin.number is not None and margin.number >= 0:
            return soft_threshold(margin=margin.number)(x)
    return None


OPERATORS = [soft_threshold, city_block]
ONNX_OPERATORS = {"com.example.SoftShrink": shrink, "com.example.CityBlock": city_block}
REWRITES = [find_soft_threshold]
