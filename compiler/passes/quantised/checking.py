"""Refuses constant scales that no quantiser would write, while they are still operands of the user's own nodes."""

from sketchfuse.ir.errors import UserError, ValidationError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.ops.composites.quantised import check_scales


def check_constant_scales(graph: Graph) -> None:
    varying = set(graph.inputs)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        try:
            check_scales(node.operator, node.inputs, varying.isdisjoint(node.inputs[:1]))
        except ValidationError as error:
            raise UserError(f"node {node.name!r} ({node.operator.name}): {error}") from None
