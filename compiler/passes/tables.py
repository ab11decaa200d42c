"""Stores a tied embedding once: a table that is also a matmul's weights is read from where that matmul has them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sketchfuse.codegen.kernels.unpacking import unpacked
from sketchfuse.codegen.plan.forms import FEWEST_SHARED, Form, Key, forms_of, recipes
from sketchfuse.codegen.plan.scheduler import Choice, Scheduler
from sketchfuse.ir import ops
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.types import Array

from .blocks import in_each_block
from .rewriting import Rewriter, rewrite

_COMPARED_ROWS = 256
"""At a time, so that a transposed matrix is walked within the cache."""


def tie_tables(graph: Graph, scheduler: Scheduler) -> tuple[Graph, Scheduler]:
    """The scheduler then holds each such matmul to the form from which its table is read."""
    forms: dict[Key, Form] = {}

    def tie(rewriter: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.operator, ops.Gather):
            return None
        table, positions = node.inputs
        for product, is_transposed in _products_with(graph, table):
            weights = product.inputs[1]
            job = scheduler.job(Sketch((*_floating_behind(graph, weights), product), product.outputs))
            if not isinstance(choice := scheduler.choose(job), Choice):
                continue
            packings = recipes(job, choice.schedule)
            found = unpacked(rewriter, job.sketch, weights, next(iter(packings), None))
            if found is not None:
                forms.update(forms_of(job, choice.schedule))
                found = rewriter.add(ops.Transpose((1, 0)), found) if is_transposed else found
                return rewriter.add(node.operator, found, positions)
        return None

    gathers = (node for node in graph.nodes if isinstance(node.operator, ops.Gather))
    if not any(_products_like(graph, node.inputs[0]) for node in gathers):
        return graph, scheduler
    tied = in_each_block(graph, lambda block: rewrite(block, tie))
    return tied, replace(scheduler, forms={**scheduler.forms, **forms})


def _products_like(graph: Graph, table: Value) -> list[Node]:
    """The matmuls whose constant weights have the table's type, either way round."""
    if table.rank != 2 or not _is_fixed(graph, table) or table.type.largest_bytes < FEWEST_SHARED * table.dtype.size:
        return []
    types = table.type, table.type.with_shape(table.shape[::-1])
    products = (node for node in graph.nodes if isinstance(node.operator, ops.MatMul) and node.inputs[1].type in types)
    return [node for node in products if _is_fixed(graph, node.inputs[1])]


def _products_with(graph: Graph, table: Value) -> Iterator[tuple[Node, bool]]:
    """Those whose weights are the table, and whether transposed."""
    candidates = _products_like(graph, table)
    rows = _bits(graph, table) if candidates else np.empty(0)
    for product in candidates:
        weights = _bits(graph, product.inputs[1])
        for is_transposed, other in ((True, weights.T), (False, weights)):
            parts = (slice(start, start + _COMPARED_ROWS) for start in range(0, len(rows), _COMPARED_ROWS))
            if other.shape == rows.shape and all(np.array_equal(rows[part], other[part]) for part in parts):
                yield product, is_transposed


def _floating_behind(graph: Graph, value: Value) -> tuple[Node, ...]:
    node = graph.producers.get(value)
    if node is None or not is_floating(node):
        return ()
    return tuple(
        dict.fromkeys((*(earlier for operand in node.inputs for earlier in _floating_behind(graph, operand)), node))
    )


def _is_fixed(graph: Graph, value: Value) -> bool:
    """Whether it is a constant, or is read from constants as dequantised weights are."""
    recipe = Sketch(_floating_behind(graph, value), ())
    sources = recipe.inputs if recipe.nodes else (value,)
    return all(source.is_constant for source in sources) and not any(node.symbols for node in recipe.nodes)


def _bits(graph: Graph, value: Value) -> Array:
    """So that NaNs are equal, and zeros of two signs are not."""
    (array,) = interpret(Graph("table", (), _floating_behind(graph, value), {"table": value}), {}).values()
    return array.view(f"u{array.itemsize}")
