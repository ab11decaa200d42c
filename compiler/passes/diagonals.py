"""Keeps one element for each diagonal of a constant that repeats along them.

Masks and relative positions then take room in step with the tokens, and not with their square. They also stay in the
nearest cache, and can be read as vectors along either axis.
"""

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.types import Array, Shape

from .rewriting import Rewriter, rewrite

SHORTEST_SIDE = 64


def fold_diagonals(graph: Graph) -> Graph:
    folded: dict[Value, Value] = {}

    def fold(rewriter: Rewriter, reader: Node, value: Value) -> Value:
        if value not in folded:
            folded[value] = value
            if value.data is not None and (diagonals := _diagonals(value.data)) is not None:
                short = rewriter.constant(diagonals, name=f"{value.name}.diagonals")
                with rewriter.origin(source=reader.source):  # It may have many readers, and does none of their work.
                    folded[value] = rewriter.add(_along_diagonals(value.shape), short, name=f"{value.name}.matrix")
        return folded[value]

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.operator, Elementwise | ops.Slice | ops.Broadcast):
            return None
        inputs = tuple(fold(rewriter, node, value) for value in node.inputs)
        return None if inputs == node.inputs else rewriter.add(node.operator, *inputs)

    return rewrite(graph, rule)


def _along_diagonals(shape: Shape) -> ops.Affine:
    """Spreads a list of diagonals, from the top right corner to the bottom left, over matrices of this shape."""
    steps = np.eye(len(shape) - 1, len(shape), dtype=int)
    steps[-1, -1] = -1
    return ops.Affine(shape, (*(0 for _ in shape[2:]), shape[-1] - 1), tuple(map(tuple, steps.tolist())))


def _diagonals(data: Array) -> Array | None:
    if data.ndim < 2 or min(data.shape[-2:]) < SHORTEST_SIDE:
        return None
    bits = data.view(f"u{data.itemsize}")
    # Two rows settle it for nearly every constant that is no mask.
    if not all(np.array_equal(part[..., 1:, 1:], part[..., :-1, :-1]) for part in (bits[..., :2, :], bits)):
        return None
    return np.concatenate([data[..., 0, :0:-1], data[..., :, 0]], -1)
