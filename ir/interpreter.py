"""Runs a graph in NumPy: the meaning that compiled code is held to, and the engine of constant folding."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from . import index
from .builder import Builder
from .errors import UserError
from .graph import Graph, Value
from .operator import Component, Composite, Operator
from .ops.components.elementwise import Cast
from .types import Array, DType, TensorType

Sizes = Mapping[index.Symbol | index.Variable, index.Index]
Arithmetic = Callable[[Component, Sequence[TensorType], Sequence[Array]], Array]
"""Gives a component's result, from the types that the graph declares for its operands, and from their values."""


def as_declared(component: Component, types: Sequence[TensorType], operands: Sequence[Array]) -> Array:
    """Each result is rounded to its element type."""
    (result_type,) = component.result_types(*types)
    widened = [np.asarray(operand, DType.of(operand.dtype).arithmetic.numpy) for operand in operands]
    return np.asarray(component.evaluate(*widened)).astype(result_type.dtype.numpy, copy=False)


def in_float64(component: Component, types: Sequence[TensorType], operands: Sequence[Array]) -> Array:
    """Every float is a float64. Only a cast to another type rounds, since the model asks for that."""
    (result_type,) = component.result_types(*types)
    result = np.asarray(component.evaluate(*map(_widened, operands)))
    if not result_type.dtype.is_float or (isinstance(component, Cast) and component.to != types[0].dtype):
        return _widened(result.astype(result_type.dtype.numpy, copy=False))
    return result.astype(np.float64, copy=False)


def interpret(graph: Graph, inputs: Mapping[str, Array], arithmetic: Arithmetic = as_declared) -> dict[str, Array]:
    """The graph's outputs by name."""
    return _outputs(graph, trace(graph, inputs, arithmetic))


def interpret_in_float64(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs with next to no rounding error, to judge others by. The inputs have the graph's own types.

    Casts still round, and so do those with which a composite returns to 16 bits.
    """
    return {name: _widened(array) for name, array in interpret(graph, inputs, in_float64).items()}


def trace(
    graph: Graph, inputs: Mapping[str, Array], arithmetic: Arithmetic = as_declared
) -> Iterator[tuple[Value, Array]]:
    """Every value of the graph as it is computed. Each is held only until its last reader has run."""
    sizes = _sizes_of_symbols(graph, inputs)
    return _trace(graph, [np.asarray(inputs[value.name]) for value in graph.inputs], sizes, arithmetic)


def evaluate(operator: Operator, operands: Sequence[Array]) -> tuple[Array, ...]:
    """One operator's results. They may share memory with the operands."""
    return _evaluate(operator, [TensorType.of(operand) for operand in operands], operands, as_declared)


def _trace(
    graph: Graph, inputs: Sequence[Array], sizes: Sizes, arithmetic: Arithmetic
) -> Iterator[tuple[Value, Array]]:
    live = dict(zip(graph.inputs, inputs, strict=True))
    live |= {value: np.asarray(value.data) for value in graph.constants}
    yield from live.items()
    for node in graph.nodes:
        types = [value.type.with_shape(live[value].shape) for value in node.inputs]
        results = _evaluate(_bind(node.operator, sizes), types, [live[value] for value in node.inputs], arithmetic)
        for value, array in zip(node.outputs, results, strict=True):
            live[value] = array
            yield value, array
        for value in set(node.inputs):
            if graph.readers[value][-1] is node:
                del live[value]


def _evaluate(
    operator: Operator, types: Sequence[TensorType], operands: Sequence[Array], arithmetic: Arithmetic
) -> tuple[Array, ...]:
    if isinstance(operator, Composite):
        builder = Builder()
        results = builder.expand(operator, *(builder.input("operand", type) for type in types))
        graph = builder.finish({str(position): result for position, result in enumerate(results)})
        return tuple(_outputs(graph, _trace(graph, list(map(np.asarray, operands)), {}, arithmetic)).values())
    assert isinstance(operator, Component)
    with np.errstate(all="ignore"):
        return (arithmetic(operator, types, operands),)


def _outputs(graph: Graph, computed: Iterable[tuple[Value, Array]]) -> dict[str, Array]:
    kept = {value: array for value, array in computed if value in graph.returned}
    return {name: kept[value] for name, value in graph.outputs.items()}


def _widened(array: Array) -> Array:
    return np.asarray(array, np.float64) if DType.of(array.dtype).is_float else array


def _sizes_of_symbols(graph: Graph, inputs: Mapping[str, Array]) -> Sizes:
    sizes: dict[index.Symbol | index.Variable, index.Index] = {}
    for value in graph.inputs:
        if value.name not in inputs:
            raise UserError(f"input {value.name!r} is missing; it takes {value.type}")
        given = TensorType.of(np.asarray(inputs[value.name]))
        for declared, actual in zip(value.shape, given.shape, strict=False):
            for leaf in index.leaves(declared):
                sizes.setdefault(leaf, actual)
        if given != value.type.with_shape([index.substitute(extent, sizes) for extent in value.shape]):
            raise UserError(f"input {value.name!r} takes {value.type}, but got {given}")
    return sizes


def _bind(operator: Operator, sizes: Sizes) -> Operator:
    """The operator with each symbol in its attributes replaced by its size in this run."""

    def bind(attribute: Any) -> Any:
        if isinstance(attribute, tuple):
            return tuple(map(bind, attribute))
        return index.substitute(attribute, sizes) if isinstance(attribute, index.Expression) else attribute

    if not sizes:
        return operator
    fields = dataclasses.fields(operator)
    return dataclasses.replace(operator, **{each.name: bind(getattr(operator, each.name)) for each in fields})
