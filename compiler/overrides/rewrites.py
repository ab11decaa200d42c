"""Applies a plug-in's rewrites to a graph of operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.ops.control import Control
from sketchfuse.ir.types import Array

from ..frontends.tracing import Trace, Traced, blaming_the_line, new_trace
from ..frontends.tracing.memory import Memory
from ..passes.rewriting import Rewriter, rewrite


class Expression(Traced):
    """A tensor of the graph. NumPy code can compute with it, and `match` can take it apart."""

    __match_args__ = ("operator", "operands")

    def __init__(self, owner: Trace, rewriter: Rewriter, value: Value, made: dict[Value, Expression]) -> None:
        super().__init__(owner, Memory(Term(rewriter, value)))
        self._rewriter, self._value, self._made = rewriter, value, made
        made[value] = self
        node = rewriter.producer(value)
        # A pattern could not tell which of several results it had.
        self._node = node if node and len(node.outputs) == 1 else None

    @property
    def operator(self) -> Operator | None:
        """None for an input, a constant, or one of an operator's several results."""
        return self._node.operator if self._node else None

    @property
    def operands(self) -> list[Expression]:
        """One tensor is always one object, so `is` tells whether two operands are the same."""
        values, made = self._node.inputs if self._node else (), self._made
        return [
            made[value] if value in made else Expression(self.owner, self._rewriter, value, made) for value in values
        ]

    @property
    def constant(self) -> Array | None:
        """A constant's values, which are read-only."""
        if self._value.data is None:
            return None
        view = self._value.data.view()
        view.flags.writeable = False
        return view

    @property
    def number(self) -> float | None:
        """A constant's only element."""
        data = self._value.data
        return data.item() if data is not None and data.size == 1 else None


Rewrite = Callable[[Expression], Any]
"""Gives what replaces a tensor, or None."""


def rewritten(graph: Graph, rewrites: Sequence[Rewrite]) -> Graph:
    """Each rewrite sees the whole graph once, from its inputs on, and never its own results again."""
    for function in rewrites:
        graph = rewrite(graph, partial(_replacement, function))
    return graph


def _replacement(function: Rewrite, rewriter: Rewriter, node: Node) -> Value | None:
    if len(node.outputs) != 1 or isinstance(node.operator, Control):
        return None
    with new_trace(rewriter) as trace, blaming_the_line():
        # The node is copied, since the replacement may build on its result.
        old = rewriter.add(node.operator, *node.inputs)
        new = function(Expression(trace, rewriter, old, {}))
        result = old if new is None else trace.term(new).value
    if result.type != old.type:
        name = getattr(function, "__name__", function)
        raise UserError(f"--plugin: {name} replaces {node.output.name!r}, which is {old.type}, with {result.type}")
    return result
