"""Runs a graph in NumPy: the meaning that compiled code is held to, and the engine of constant folding."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from . import index
from .builder import Builder
from .errors import UserError
from .graph import Graph, Node, Value, defining_axes
from .operator import Component, Composite, Operator
from .ops.components.elementwise import Cast
from .ops.control import SEED_BITS, Branch, Control, Loop, Measure, Seed, defined_by
from .types import Array, DType, TensorType

Sizes = dict[index.Symbol | index.Variable, index.Index]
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
    run = _Run(sizes_of_symbols(graph, inputs), arithmetic)
    return run.trace(graph, [np.asarray(inputs[value.name]) for value in graph.inputs])


def evaluate(operator: Operator, operands: Sequence[Array]) -> tuple[Array, ...]:
    """One operator's results. They may share memory with the operands."""
    return _evaluate(operator, [TensorType.of(operand) for operand in operands], operands, as_declared)


@dataclasses.dataclass(frozen=True)
class _Run:
    sizes: Sizes
    """Control operators add to these."""
    arithmetic: Arithmetic
    draws: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def trace(self, graph: Graph, inputs: Sequence[Array]) -> Iterator[tuple[Value, Array]]:
        live = dict(zip(graph.inputs, inputs, strict=True))
        live |= {value: np.asarray(value.data) for value in graph.constants}
        yield from live.items()
        # A package draws a graph's seeds before anything else in it.
        for node in sorted(graph.nodes, key=lambda node: not isinstance(node.operator, Seed)):
            operands = [live[value] for value in node.inputs]
            if isinstance(node.operator, Control):
                results = self._control(node, operands)
            else:
                types = [value.type.with_shape(live[value].shape) for value in node.inputs]
                results = _evaluate(_bind(node.operator, self.sizes), types, operands, self.arithmetic)
            for value, array in zip(node.outputs, results, strict=True):
                live[value] = array
                yield value, array
            for value in set(node.inputs):
                if graph.readers[value][-1] is node:
                    del live[value]

    def results(self, graph: Graph, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(_outputs(graph, self.trace(graph, inputs)).values())

    def _control(self, node: Node, operands: Sequence[Array]) -> tuple[Array, ...]:
        match node.operator:
            case Measure():
                self._assign(node, {defined_by(node)[0]: int(operands[0])})
                return tuple(operands)
            case Branch() as branch:
                body = branch.then if operands[0] else branch.otherwise
                results = self.results(body, operands[1:])
                self._assign(node, branch.sizes_from(body, [value.type for value in node.outputs]))
                return results
            case Loop() as loop:
                return self._loop(node, loop, operands)
        assert isinstance(node.operator, Seed)
        return (np.array(_split_mix(next(self.draws)) % (1 << 2 * SEED_BITS)),)

    def _loop(self, node: Node, loop: Loop, operands: Sequence[Array]) -> tuple[Array, ...]:
        types, results = [value.type for value in node.inputs], [value.type for value in loop.body.outputs.values()]
        end = loop.carried + loop.scanned
        carried, rows = operands[: loop.carried], list[tuple[Array, ...]]()
        self._assign(node, loop.sizes_from(types, types))
        for turn in itertools.count() if loop.count is None else range(self._number(loop.count)):
            if loop.conditional and not carried[0]:
                break
            self._assign(node, dict.fromkeys(index.symbols(loop.turn or 0), turn))
            self._assign(node, dict.fromkeys(index.symbols(loop.turns or 0), turn + 1))
            scanned = (np.asarray(operand[turn]) for operand in operands[loop.carried : end])
            given = self.results(loop.body, [*carried, *scanned, *operands[end:]])
            carried = given[: loop.carried]
            rows.append(given[loop.carried :])
            self._assign(node, loop.sizes_from(results, types))
        self._assign(node, dict.fromkeys(index.symbols(loop.turns or 0), len(rows)))
        empty = (
            np.empty(list(map(self._number, value.shape)), value.dtype.numpy) for value in node.outputs[len(carried) :]
        )
        return (*carried, *(map(np.stack, zip(*rows, strict=True)) if rows else empty))

    def _number(self, dimension: index.Dimension) -> int:
        return index.largest(index.substitute(dimension, self.sizes))

    def _assign(self, node: Node, sizes: Mapping[index.Symbol, index.Dimension]) -> None:
        for symbol, size in [(symbol, self._number(size)) for symbol, size in sizes.items()]:
            if size not in symbol.sizes:
                raise UserError(f"node {node.name!r} gives a size of {size}, which is not in {symbol.range_text}")
            self.sizes[symbol] = size


def _split_mix(number: int) -> int:
    """SplitMix64's output of this number, which an instance draws from the seed 0."""
    value = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def _evaluate(
    operator: Operator, types: Sequence[TensorType], operands: Sequence[Array], arithmetic: Arithmetic
) -> tuple[Array, ...]:
    if isinstance(operator, Composite):
        builder = Builder()
        results = builder.expand(operator, *(builder.input("operand", type) for type in types))
        graph = builder.finish({str(position): result for position, result in enumerate(results)})
        return _Run({}, arithmetic).results(graph, list(map(np.asarray, operands)))
    assert isinstance(operator, Component)
    with np.errstate(all="ignore"):
        return (arithmetic(operator, types, operands),)


def _outputs(graph: Graph, computed: Iterable[tuple[Value, Array]]) -> dict[str, Array]:
    kept = {value: array for value, array in computed if value in graph.returned}
    return {name: kept[value] for name, value in graph.outputs.items()}


def _widened(array: Array) -> Array:
    return np.asarray(array, np.float64) if DType.of(array.dtype).is_float else array


def sizes_of_symbols(graph: Graph, inputs: Mapping[str, Array]) -> Sizes:
    """Those of the inputs, in a run on these arrays."""
    for value in graph.inputs:
        if value.name not in inputs:
            raise UserError(f"input {value.name!r} is missing; it takes {value.type}")
    arrays = [np.asarray(inputs[value.name]) for value in graph.inputs]
    sizes: Sizes = {
        symbol: place.symbol_for(arrays[place.input].shape)
        for symbol, place in defining_axes(value.shape for value in graph.inputs).items()
        if place.axis < arrays[place.input].ndim
    }
    for value, type in zip(graph.inputs, map(TensorType.of, arrays), strict=True):
        if type != value.type.with_shape([index.substitute(extent, sizes) for extent in value.shape]):
            raise UserError(f"input {value.name!r} takes {value.type}, but got {type}")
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
    return dataclasses.replace(operator, **{field.name: bind(getattr(operator, field.name)) for field in fields})
