"""`branch` and `loop`, whose bodies are blocks. Each block is expanded into a graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sketchfuse.ir import ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import require
from sketchfuse.ir.graph import Graph, Value
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.types import TensorType

from .terms import Term, describe


def with_bodies(
    kind: type[Operator],
    attributes: Mapping[str, Any],
    blocks: Mapping[str, str],
    operands: Sequence[Term],
    builder: Builder,
    expand: Callable[[str, Sequence[Value]], Term],
) -> Operator:
    """`blocks` names the block for each attribute that is a graph, and `expand` appends a block's nodes."""
    for operand in operands:
        require(isinstance(operand, Value), f"{kind.name} takes tensors, not {describe(operand)}")
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    operator = kind(**attributes, **dict.fromkeys(blocks, Graph("", (), (), {})))
    taken = operator.body_inputs(types) if isinstance(operator, ops.Loop) else types[1:]
    return replace(operator, **{name: _graph(block, taken, builder, expand) for name, block in blocks.items()})


def _graph(
    block: str, types: Sequence[TensorType], builder: Builder, expand: Callable[[str, Sequence[Value]], Term]
) -> Graph:
    name, first = builder.unique(block), len(builder.nodes)
    inputs = tuple(Value(builder.unique(f"{name}.operand"), type) for type in types)
    given = expand(block, inputs)
    results = given if isinstance(given, tuple) else (given,)
    for result in results:
        require(isinstance(result, Value), f"the results of {block!r} must be tensors, not {describe(result)}")
    nodes = tuple(builder.nodes[first:])
    del builder.nodes[first:]
    outputs = {f"result{at}": result for at, result in enumerate(results) if isinstance(result, Value)}
    return Graph(name, inputs, nodes, outputs)
