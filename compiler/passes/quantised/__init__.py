"""Turns a graph that quantises and dequantises around float operators into one that works on the codes."""

from sketchfuse.ir import ops
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.ops.components.quantised import BYTE_PRODUCTS

from ..constants import fold_constants
from .codes import keep_codes, prefer_unsigned
from .products import mark_small_weights, multiply_integers
from .requantising import fold_divisions
from .storing import store_small


def is_quantised(graph: Graph) -> bool:
    """Of a graph of components."""
    return any(isinstance(node.operator, (ops.Quantize, ops.Dequantize, *BYTE_PRODUCTS)) for node in graph.nodes)


def use_integers(graph: Graph) -> Graph:
    if not is_quantised(graph):
        return graph
    # Each step leaves arithmetic on constants, and the next one looks at the results.
    for step in (keep_codes, multiply_integers, prefer_unsigned, store_small, fold_divisions, mark_small_weights):
        graph = fold_constants(step(graph))
    return graph
