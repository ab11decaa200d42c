"""The values of tensors that decide a shape or an axis.

Shape arithmetic is imported as ordinary nodes, and evaluated only when an operator asks for its result. Where a
bounded dimension takes part, the arrays hold objects: numbers, expressions in symbols, and None for an element
that cannot be told before run time. Such an element does no harm unless it is asked for.
"""

import functools
import operator as python
from typing import Any

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.interpreter import evaluate
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.index_maps import IndexMap
from sketchfuse.ir.types import Array, DType

from .limits import LARGEST_FOLD
from .refusals import Unsupported

_LARGEST_SYMBOLIC = 1024
_HOLDS_ANY_EXTENT = (DType.I32, DType.I64, DType.U32, DType.U64, DType.F32, DType.F64)
NEEDS_FIXED_SIZES = "cannot be worked out for a range of sizes; give --dim a list of sizes, as in 1,4,16"


class RunTimeValue(Exception):
    """A value depends on what these inputs of the model hold."""

    def __init__(self, inputs: list[str]) -> None:
        self.inputs = inputs


class Evaluator:
    """Evaluates values of a graph that is still being built, each at most once."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._producers: dict[Value, int] = {}
        self._nodes_seen = 0
        self._arrays: dict[Value, Array] = {}
        self._inputs_behind: dict[Value, list[str]] = {}

    def array(self, wanted: Value) -> Array:
        for node in self._steps_to(wanted):
            results = _evaluate(node, [self._held(value) for value in node.inputs])
            self._arrays.update(zip(node.outputs, results, strict=True))
        return self._held(wanted)

    def _held(self, value: Value) -> Array:
        return self._arrays[value] if value.data is None else value.data

    def _steps_to(self, wanted: Value) -> list[Node]:
        nodes = self._builder.nodes
        for position in range(self._nodes_seen, len(nodes)):
            self._producers.update(dict.fromkeys(nodes[position].outputs, position))
        self._nodes_seen = len(nodes)
        steps: set[int] = set()
        inputs: set[str] = set()
        pending = [wanted]
        while pending:
            value = pending.pop()
            if value.is_constant or value in self._arrays:
                continue
            if value in self._inputs_behind or value not in self._producers:
                inputs.update(self._inputs_behind.get(value, [value.name]))
            elif self._producers[value] not in steps:
                steps.add(self._producers[value])
                pending += nodes[self._producers[value]].inputs
        if inputs:
            self._inputs_behind[wanted] = sorted(inputs)
            raise RunTimeValue(sorted(inputs))
        return [nodes[position] for position in sorted(steps)]


def _evaluate(node: Node, operands: list[Array]) -> tuple[Array, ...]:
    for result in node.outputs:
        if not all(isinstance(extent, int) for extent in result.shape):
            raise Unsupported(f"a shape that it needs {NEEDS_FIXED_SIZES}")
        if index.largest(result.type.elements) > LARGEST_FOLD:
            raise Unsupported(f"a shape that it needs is computed through a tensor of over {LARGEST_FOLD} elements")
    if not isinstance(node.operator, ops.Extent) and all(each.dtype != object for each in operands):
        return evaluate(node.operator, operands)
    if len(node.outputs) > 1 or index.largest(node.output.type.elements) > _LARGEST_SYMBOLIC:
        raise Unsupported(f"a shape that it needs {NEEDS_FIXED_SIZES}")
    result_array = np.asarray(_evaluate_symbolic(node, operands), object)
    if any(each is None or isinstance(each, index.Expression) for each in result_array.flat):
        return (result_array,)
    return (np.array(result_array.tolist(), node.output.dtype.numpy).reshape(result_array.shape),)


def _evaluate_symbolic(node: Node, operands: list[Array]) -> Any:
    operator, dtypes = node.operator, [value.dtype for value in node.inputs]
    objects = [each.astype(object) for each in operands]
    match operator:
        case ops.Extent():
            return operator.of
        case ops.Gather() | ops.GatherElements() if operands[1].dtype != object:
            return operator.evaluate(objects[0], operands[1])
        case IndexMap() | ops.Concat() | ops.Pad():
            return operator.evaluate(*objects)
        case Elementwise():
            return np.frompyfunc(functools.partial(_element, operator, dtypes), len(objects), 1)(*objects)
        case ops.Reduce() if objects[0].size:
            combine = np.frompyfunc(functools.partial(_element, operator.combiner, dtypes * 2), 2, 1)
            axes = operator.reduced_axes(objects[0].ndim)
            return functools.reduce(
                lambda partial, axis: combine.reduce(partial, axis, keepdims=True), axes, objects[0]
            )
    return np.full([index.largest(extent) for extent in node.output.shape], None)


def _element(operator: Operator, dtypes: list[DType], *operands: Any) -> Any:
    if isinstance(operator, ops.Where):
        condition, chosen, otherwise = operands
        return (chosen if chosen == otherwise else None) if condition is None else chosen if condition else otherwise
    if None in operands:
        return None
    if not any(isinstance(each, index.Expression) for each in operands):
        return evaluate(operator, [np.array(each, dtype.numpy) for each, dtype in zip(operands, dtypes, strict=True)])[
            0
        ].item()
    if any(isinstance(each, float) and not each.is_integer() for each in operands):
        return None
    whole = [each if isinstance(each, index.Expression) else int(each) for each in operands]
    return _unary(operator, *whole) if len(whole) == 1 else _binary(operator, dtypes[0], *whole)


def _unary(operator: Operator, x: index.Index) -> index.Index | None:
    match operator:
        case ops.Copy() | ops.Floor() | ops.Ceil() | ops.Round():
            return x
        case ops.Cast() if operator.to in _HOLDS_ANY_EXTENT and (operator.to.is_signed or index.at_most(0, x)):
            return x
        case ops.Cast(DType.BOOL) if index.at_most(1, x):
            return True
        case ops.Neg():
            return -x
        case ops.Abs():
            return index.maximum(x, -x)
    return None


def _binary(operator: Operator, dtype: DType, left: index.Index, right: index.Index) -> Any:
    def decide(holds: bool, fails: bool) -> bool | None:
        return True if holds else False if fails else None

    below, above = index.at_most(left + 1, right), index.at_most(right + 1, left)
    match operator:
        case ops.Equal():
            return decide(left == right, below or above)
        case ops.Less():
            return decide(below, index.at_most(right, left))
        case ops.LessEqual():
            return decide(index.at_most(left, right), above)
        case ops.Div() if index.at_most(1, right):
            # Flooring is truncating only from zero up, and a float's quotient must be exact.
            return left // right if left % right == 0 or (dtype.is_integer and index.at_most(0, left)) else None
        case ops.Mod() | ops.Fmod() if index.at_most(1, right) and index.at_most(0, left):
            return left % right
    rule = _RULES.get(type(operator))
    return rule(left, right) if rule else None


_RULES: dict[type[Operator], Any] = {
    ops.Add: python.add,
    ops.Sub: python.sub,
    ops.Mul: python.mul,
    ops.Minimum: index.minimum,
    ops.Maximum: index.maximum,
}
