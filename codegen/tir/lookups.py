"""Which of a kernel's lookups check their indices as it runs."""

from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Node
from sketchfuse.ir.ops.components.conditional_reads import Lookup


def checks_indices(node: Node) -> bool:
    """Constant indices into an axis of fixed extent are checked while compiling."""
    if not isinstance(node.operator, Lookup):
        return False
    table, positions = node.inputs
    return not positions.is_constant or not isinstance(table.shape[node.operator.axis], int)


def checked_lookups(sketch: Sketch) -> list[Node]:
    """In the order of the kernel's status words, which is the same for all sketches that share its code."""
    return list(filter(checks_indices, sketch.nodes))
