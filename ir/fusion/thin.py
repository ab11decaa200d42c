"""Matmuls of a few rows, spelled as sums of elementwise products.

A register tile reuses each element of the right operand for many rows, and so can afford to rearrange that operand
first. With a row or two nothing is reused. As a reduction, the product reads its operands once and where they lie,
with its lanes along whichever axis is contiguous.
"""

from collections.abc import Iterator

from .. import index, ops
from ..builder import Builder
from ..graph import Node
from .sketch import Sketch

MOST_ROWS = 16


class SumOfProducts(ops.Reduce):
    """The sum that a matmul has become. Only prices tell it from any other."""

    name = "reduce"


def is_thin(root: Node) -> bool:
    """A constant right operand is packed while compiling, which costs a run nothing."""
    if not isinstance(root.operator, ops.MatMul) or root.inputs[1].is_constant:
        return False
    is_plain = all(value.dtype == root.output.dtype for value in root.inputs)
    return is_plain and index.likely(root.output.shape[-2]) <= MOST_ROWS


def with_sums(sketch: Sketch) -> Sketch:
    """It has the same inputs and outputs."""
    return Sketch(
        tuple(new for node in sketch.nodes for new in (_as_sum(node) if is_thin(node) else [node])), sketch.outputs
    )


def _as_sum(root: Node) -> Iterator[Node]:
    builder, (left, right), name = Builder(), root.inputs, root.output.name
    rows = builder.add(ops.Reshape((*left.shape, 1)), left, name=f"{name}.left")
    columns = builder.add(ops.Reshape((*right.shape[:-2], 1, *right.shape[-2:])), right, name=f"{name}.right")
    terms = builder.add(ops.Mul(), rows, columns, name=f"{name}.terms")
    total = builder.add(SumOfProducts("sum", (terms.rank - 2,)), terms, name=f"{name}.sum")
    yield from builder.nodes
    yield Node(ops.Reshape(root.output.shape), (total,), root.outputs)
