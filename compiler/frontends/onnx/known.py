"""What can be told, while compiling, of tensors that decide a shape or an axis.

Shape arithmetic is imported as ordinary nodes, and evaluated only when an operator asks for its result. Where a
bounded dimension or the data takes part, an array holds objects: the elements of `elements.py`. One that is unknown
does no harm unless it is asked for. Of a large tensor, only the limits of its elements are kept.
"""

import functools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.interpreter import evaluate
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.components.conditional_reads import Lookup
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.index_maps import IndexMap
from sketchfuse.ir.ops.control import Control
from sketchfuse.ir.types import Array, DType

from . import elements
from .elements import Element, Unknown
from .limits import LARGEST_FOLD
from .recording import Recorder
from .refusals import Unsupported

_LARGEST_SYMBOLIC = 1024
"""Of a larger tensor that is not all numbers, only the limits are kept."""
_COUNTED_IN_ANY_TYPE = 100
"""A sum's limits are a product in its own element type, which must hold the number of terms."""
_MOST_TOLD_APART = 64
"""In a tensor of no more elements, each unknown one is an object of its own, and can be followed to its uses."""
_ELEMENTWISE = (Elementwise, ops.Clamp, ops.Relu)
_MOVING = (IndexMap, ops.Concat, ops.Pad, Lookup)
_FOLLOWED_THROUGH_DATA = (*_ELEMENTWISE, *_MOVING, ops.Reduce, ops.CumulativeSum)
NEEDS_FIXED_SIZES = "cannot be worked out for a range of sizes; give --dim a list of sizes, as in 1,4,16"

Description: TypeAlias = Array | Unknown


class RunTimeValue(Exception):
    """A value depends on data: that in these inputs of the model, or else random numbers or a loop's turns."""

    def __init__(self, inputs: list[str]) -> None:
        self.inputs = inputs


class Evaluator:
    """Evaluates values of a graph that is still being built, each at most once."""

    def __init__(self, builder: Recorder) -> None:
        self._builder = builder
        self._known: ChainMap[Hashable, Any] = ChainMap()
        """Each value's description, each element's result, and the size that each unknown one was measured as."""

    def array(self, wanted: Value) -> Array:
        """Of a value that depends on no data."""
        if self._builder.depends_on_data(wanted):
            raise RunTimeValue(self._builder.inputs_behind(wanted))
        description = self.describe(wanted)
        if isinstance(description, Unknown):
            is_fixed = isinstance(wanted.type.elements, int)
            problem = f"is computed through a tensor of over {LARGEST_FOLD} elements" if is_fixed else NEEDS_FIXED_SIZES
            raise Unsupported(f"a value that it needs {problem}")
        return description

    def describe(self, wanted: Value) -> Description:
        for node in self._steps_to(wanted):
            with np.errstate(all="ignore"):
                results = self._evaluate(node, [self._held(value) for value in node.inputs])
            self._known.update(zip(node.outputs, map(_told_apart, node.outputs, results), strict=True))
        return self._held(wanted)

    def learn(self, element: Unknown, size: Dimension) -> None:
        self._known[element] = size

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is learnt in a branch or a loop does not hold after it."""
        outer, self._known = self._known, self._known.new_child()
        try:
            yield
        finally:
            self._known = outer

    def _held(self, value: Value) -> Description:
        if value.data is not None:
            return value.data
        if value not in self._known:
            self._known[value] = _told_apart(value, Unknown.of(value.dtype))
        held: Description = self._known[value]
        if isinstance(held, Unknown) or held.dtype != object:
            return held
        learnt = [self._known.get(item, item) if isinstance(item, Unknown) else item for item in held.flat]
        return np.array(learnt, object).reshape(held.shape)

    def _steps_to(self, wanted: Value) -> list[Node]:
        steps: set[Node] = set()
        pending = [wanted]
        while pending:
            value = pending.pop()
            node = self._builder.producers.get(value)
            if node is None or node in steps or value in self._known or isinstance(node.operator, Control):
                continue
            if isinstance(node.operator, _FOLLOWED_THROUGH_DATA) or not self._builder.depends_on_data(value):
                steps.add(node)
                pending += node.inputs
        return sorted(steps, key=self._builder.order.__getitem__)

    def _evaluate(self, node: Node, operands: Sequence[Description]) -> Sequence[Description]:
        counts = [value.type.elements for value in node.outputs]
        is_fixed = all(isinstance(extent, int) for value in node.outputs for extent in value.shape)
        arrays = [operand for operand in operands if not isinstance(operand, Unknown)]
        if is_fixed and len(arrays) == len(operands):
            most = max(map(index.largest, counts))
            if most <= LARGEST_FOLD and not node.is_symbolic and all(array.dtype != object for array in arrays):
                return evaluate(node.operator, arrays)
            if most <= _LARGEST_SYMBOLIC and (result := self._by_element(node, arrays)) is not None:
                return [_narrowed(np.asarray(result, object), node.output.dtype)]
        return [_by_limits(node, value, operands) for value in node.outputs]

    def _by_element(self, node: Node, operands: Sequence[Array]) -> Any:
        operator, dtypes = node.operator, tuple(value.dtype for value in node.inputs)
        if isinstance(operator, ops.Extent):
            return operator.of
        if node.is_symbolic or any(array.size > _LARGEST_SYMBOLIC for array in operands):
            return None
        objects = [array.astype(object) for array in operands]
        match operator:
            case Lookup():
                return operator.evaluate(objects[0], operands[1]) if operands[1].dtype != object else None
            case IndexMap() | ops.Concat() | ops.Pad():
                return operator.evaluate(*objects)
            case Elementwise() | ops.Clamp() | ops.Relu():
                return np.frompyfunc(functools.partial(self._element, operator, dtypes), len(objects), 1)(*objects)
            case ops.Reduce() if objects[0].size:
                combine = np.frompyfunc(functools.partial(self._element, operator.combiner, dtypes * 2), 2, 1)
                axes = operator.reduced_axes(objects[0].ndim)
                return functools.reduce(lambda part, axis: combine.reduce(part, axis, keepdims=True), axes, objects[0])
        return None

    def _element(self, operator: Operator, dtypes: tuple[DType, ...], *operands: Element) -> Element:
        """The same arithmetic on the same unknowns gives the same unknown, which is then measured once."""
        key = (operator.name, operator, dtypes, operands)
        if key not in self._known:
            self._known[key] = elements.apply(operator, dtypes, *operands)
        return self._known[key]


def any_element(description: Description) -> Unknown | None:
    """One that stands for them all. None if there are none."""
    if isinstance(description, Unknown):
        return description
    if not description.size:
        return None
    ends = description.flat if description.dtype == object else (description.min().item(), description.max().item())
    return elements.hull(list(ends))


def _by_limits(node: Node, result: Value, operands: Sequence[Description]) -> Unknown:
    operator, dtypes = node.operator, [value.dtype for value in node.inputs]
    if isinstance(operator, ops.Iota):
        return Unknown(0, max(index.largest(operator.count) - 1, 0))
    if not isinstance(operator, _FOLLOWED_THROUGH_DATA):
        return Unknown.of(result.dtype)
    given = [any_element(operand) or Unknown(0, 0) for operand in operands]
    match operator:
        case Lookup():
            sources: list[Element] = [given[0]]
        case ops.Pad():
            sources = [*given, 0]
        case IndexMap() | ops.Concat():
            sources = [*given]
        case ops.Reduce(kind="max" | "min") if index.at_most(1, node.inputs[0].type.elements):
            sources = [*given]
        case ops.Reduce(kind="sum") | ops.CumulativeSum():
            axes = operator.axes if isinstance(operator, ops.Reduce) else [operator.axis]
            fewest, most = index.bounds(index.product(node.inputs[0].shape[axis] for axis in set(axes)))
            terms = Unknown(max(fewest, 0) if isinstance(operator, ops.Reduce) else 1, most)
            is_exact = most <= _COUNTED_IN_ANY_TYPE or result.dtype.size >= 4
            sources = [
                elements.by_limits(ops.Mul(), dtypes * 2, [*given, terms]) if is_exact else Unknown.of(result.dtype)
            ]
        case ops.Reduce():
            sources = [Unknown.of(result.dtype)]
        case _:
            sources = [elements.by_limits(operator, dtypes, given)]
    return elements.hull(sources)


def _told_apart(value: Value, description: Description) -> Description:
    if not isinstance(description, Unknown) or not all(isinstance(extent, int) for extent in value.shape):
        return description
    count, shape = index.largest(value.type.elements), list(map(index.largest, value.shape))
    if count > _MOST_TOLD_APART:
        return description
    if description.low == description.high and not value.dtype.is_float:
        return np.full(shape, description.low, value.dtype.numpy)
    return np.array([Unknown(description.low, description.high) for _ in range(count)], object).reshape(shape)


def _narrowed(array: Array, dtype: DType) -> Array:
    if all(map(elements.is_number, array.flat)):
        return np.array(array.tolist(), dtype.numpy).reshape(array.shape)
    return array
