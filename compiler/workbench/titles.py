"""Names a kernel by what it does, in the terms of the model's own operators."""

import re
from itertools import groupby

from sketchfuse.ir import ops
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import Sketch, is_floating, is_root
from sketchfuse.ir.fusion.stencil import is_stencil
from sketchfuse.ir.graph import Node
from sketchfuse.ir.ops.components.elementwise import Elementwise

from ..fusion.kinds import kinds_in

_SLIGHT = {"add", "sub", "mul", "div", "neg", "cast", "copy", "pow", "batch_norm"}
"""Biases, scales and residuals are in most kernels, and tell none from another."""


def title_of(sketch: Sketch) -> str:
    """It has no sizes but a window's, so that layers which differ only in width have the same titles."""
    if "attention" in kinds_in(sketch):
        return "attention"
    working = [node for node in sketch.nodes if not is_floating(node)]
    # One component stands for each operator: its first root, or else its first component.
    stand_ins: dict[object, Node] = {}
    for node in sorted(working, key=lambda node: not is_root(node)):
        stand_ins.setdefault(node.source or node, node)
    names = [_name(node) for node in working if stand_ins[node.source or node] is node]
    runs = ((name, len(list(run))) for name, run in groupby([name for name in names if name not in _SLIGHT] or names))
    title = ", ".join(name if count == 1 else f"{count} {name}s" for name, count in runs)
    return re.sub(r"\b(2 means|mean), sqrt(, reciprocal)?", "norm", title)  # As exporters spell it.


def _name(node: Node) -> str:
    operator = node.operator
    if isinstance(operator, ops.Convolve):
        window = "x".join(map(str, Product.of(node).window))
        return f"{window} {'depthwise conv' if is_stencil(node) and operator.groups > 1 else 'conv'}"
    if isinstance(operator, ops.MatMul | ops.Copy):
        return operator.name
    written = node.source.operator if node.source else operator
    if isinstance(written, ops.Reduce | ops.Window):
        return written.kind if isinstance(written, ops.Reduce) else f"{written.kind} window"
    return written.name if not isinstance(written, Elementwise) else operator.name
