"""Settles which products are rounded before they are added.

A kernel may compute one element in several places and compare the results, as `x == max(x)` and a softmax's
`x - max(x)` do. LLVM and NVIDIA's assembler would fuse a product with a sum in some of those places only.
"""

from typing import NamedTuple

from sketchfuse.ir import ops
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.graph import Value


class Products(NamedTuple):
    """Of floats. Any other has one reader, such as a reduction, and is left to the optimiser."""

    rounded: frozenset[Value]
    """These may have several readers, which must all see one number."""
    fused: frozenset[Value]
    """Each is read by one sum or difference, and the two are a multiply-add."""


def products_of(sketch: Sketch) -> Products:
    rounded: set[Value] = set()
    fused: set[Value] = set()
    for node in sketch.nodes:
        if not isinstance(node.operator, ops.Mul) or not node.output.dtype.is_float:
            continue
        readers = sketch.readers.get(node.output, ())
        if len(readers) != 1 or node.output in sketch.outputs or is_floating(readers[0]):
            rounded.add(node.output)
        elif isinstance(readers[0].operator, ops.Add | ops.Sub):
            is_both_terms = len(set(readers[0].inputs)) == 1
            (rounded if is_both_terms else fused).add(node.output)
    return Products(frozenset(rounded), frozenset(fused))
