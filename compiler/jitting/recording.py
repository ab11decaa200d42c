"""Runs a function once on traced arrays, and notes its graph and what a caller gets back."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sketchfuse.ir.builder import Builder
from sketchfuse.ir.calling import is_number
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph, Value
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, TensorType

from ..frontends.bindings import Bindings, check_symbols
from ..frontends.tracing import Number, Trace, Traced, blaming_the_line, new_trace
from ..frontends.tracing.memory import Memory
from ..system.limits import checked_type
from .trees import Fixed, Form, flatten, parts, rebuild

_PLAIN_RESULTS = (type(None), bool, str, bytes, complex, type, np.dtype)


@dataclass(frozen=True)
class Call:
    """A call's arguments, with its arrays in NumPy."""

    form: Form
    """Of the positional arguments and the keywords, as a pair."""
    leaves: Sequence[Any]
    names: Sequence[str]
    """One for each leaf."""


@dataclass(frozen=True)
class Output:
    name: str
    python_type: type
    """An array's, a NumPy scalar's or a Python number's."""


@dataclass(frozen=True)
class Argument:
    """The function returned one of its arguments."""

    name: str
    position: int


@dataclass(frozen=True)
class Recording:
    graph: Graph
    inputs: tuple[tuple[str, int], ...]
    """The graph's, each with the position of its leaf."""
    changes: tuple[tuple[str, int], ...]
    """The outputs that are new values for arguments, likewise."""
    form: Form
    results: tuple[Output | Argument | Fixed, ...]
    """One for each leaf of what the function returned."""

    def whole_graph(self) -> Graph:
        """For a package that ships: an argument that is returned as it came is an output too."""
        values = {position: value for (_, position), value in zip(self.inputs, self.graph.inputs, strict=True)}
        changed = {position for _, position in self.changes}
        kept = [result for result in self.results if isinstance(result, Argument) and result.position not in changed]
        return replace(
            self.graph, outputs={**self.graph.outputs, **{result.name: values[result.position] for result in kept}}
        )


def record(
    function: Callable[..., Any], name: str, call: Call, bindings: Bindings, varying: Collection[int]
) -> Recording:
    """The numbers at the `varying` positions become inputs. The function sees the others as they are."""
    builder = Builder()
    with new_trace(builder, names_lines=True) as trace:
        leaves = _traced_leaves(trace, call, bindings, varying)
        traced = {position: leaf for position, leaf in enumerate(leaves) if isinstance(leaf, Traced)}
        before = {position: leaf.term for position, leaf in traced.items()}
        arguments, keywords = tree = rebuild(call.form, iter(leaves))
        with _containers_kept(name, tree), blaming_the_line():
            returned = function(*arguments, **keywords)
        outputs: dict[str, Value] = {}
        unique = Builder().unique
        changes = {
            unique(f"{call.names[position]}.new"): position
            for position, leaf in traced.items()
            if _final_term(name, call.names[position], leaf) is not before[position]
        }
        positions = {id(leaf): position for position, leaf in traced.items()}

        def result_of(path: Sequence[str], leaf: Any) -> Output | Argument | Fixed:
            if is_number(leaf):
                return Fixed(type(leaf), leaf)
            output = unique(".".join(path) if path and not path[0].isdigit() else ".".join(("output", *path)))
            if id(leaf) in positions:
                return Argument(output, positions[id(leaf)])
            outputs[output] = trace.term(leaf).value
            return Output(output, leaf.__class__ if isinstance(leaf, np.generic | int | float) else np.ndarray)

        found: list[Any] = []
        form = flatten(returned, found)
        results = tuple(map(result_of, _paths_of_leaves(name, form), found))
        outputs |= {output: traced[position].term.value for output, position in changes.items()}
    inputs = tuple((value.name, position) for value, position in zip(builder.inputs, traced, strict=True))
    return Recording(builder.finish(outputs, name), inputs, tuple(changes.items()), form, results)


def _traced_leaves(trace: Trace, call: Call, bindings: Bindings, varying: Collection[int]) -> list[Any]:
    arrays = {name: leaf for name, leaf in zip(call.names, call.leaves, strict=True) if not is_number(leaf)}
    open_shapes = {name: None if name in bindings.shapes else leaf.shape for name, leaf in arrays.items()}
    shapes = replace(bindings, constants={}).bind(open_shapes)
    check_symbols(list(shapes.values()))

    def declared(name: str, dtype: Any) -> Term:
        try:
            type = checked_type(TensorType(DType.of(np.dtype(dtype).newbyteorder("=")), shapes.get(name, ())))
        except UserError as error:
            raise UserError(f"argument {name!r}: {error}") from None
        return Term(trace.builder, trace.builder.input(name, type))

    def traced(position: int, name: str, leaf: Any) -> Any:
        if is_number(leaf):
            return Number(trace, declared(name, type(leaf))) if position in varying else leaf
        python_type = type(leaf) if isinstance(leaf, np.generic) else np.ndarray
        return Traced(trace, Memory(declared(name, leaf.dtype)), python_type=python_type)

    return list(map(traced, range(len(call.leaves)), call.names, call.leaves))


def _final_term(function: str, name: str, argument: Traced) -> Term:
    if argument.memory.is_in_doubt:
        raise UserError(
            f"{function} changes, in place, an array that it made from {name!r} by reshape or the like; "
            f"NumPy might change {name!r} too, depending on its layout, so copy the array first"
        )
    return argument.term


@contextmanager
def _containers_kept(function: str, tree: Any) -> Iterator[None]:
    before: list[Any] = []
    after: list[Any] = []
    form = flatten(tree, before)
    yield
    if flatten(tree, after) != form or any(new is not old for new, old in zip(after, before, strict=True)):
        raise UserError(
            f"{function} changes a list or a dict that it was given, which the caller would not see; "
            "return a new one, or change its arrays in place"
        )


def _paths_of_leaves(function: str, form: Form) -> list[tuple[str, ...]]:
    for _, part in parts(form):
        # It might hold traced arrays, which are of no use once the trace has ended.
        if type(part) is Fixed and not issubclass(part.type, _PLAIN_RESULTS):
            raise UserError(
                f"{function} returns a {part.type.__name__}; return arrays and numbers, in tuples, lists or dicts"
            )
    return [path for path, part in parts(form) if type(part) is not Fixed]
