"""Arithmetic on single elements that decide shapes, where they are not plain numbers.

An element is a number, an expression in symbols, or `Unknown`. What the index algebra cannot say of one dimension,
such as a product with 0.75, is carried as a table of the exact results, until rounding gives it a formula again.
"""

import itertools
import math
import operator as python
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from sketchfuse.ir import fitting, index, ops
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.interpreter import evaluate
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.types import Array, DType, TensorType

_HOLDS_ANY_EXTENT = (DType.I32, DType.I64, DType.U32, DType.U64, DType.F32, DType.F64)
_EXACT_IN_INTEGERS: dict[type[Operator], Any] = {
    ops.Add: python.add,
    ops.Sub: python.sub,
    ops.Mul: python.mul,
    ops.Neg: python.neg,
    ops.Minimum: index.minimum,
    ops.Maximum: index.maximum,
}
_MONOTONIC = (
    ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Neg, ops.Minimum, ops.Maximum, ops.Clamp, ops.Relu, ops.Floor, ops.Ceil,
    ops.Round, ops.Sqrt, ops.Exp, ops.Log, ops.Sigmoid, ops.Tanh, ops.Sign, ops.Copy, ops.Cast,
)  # fmt: skip
"""In each operand, so that the extremes lie at corners."""


@dataclass(frozen=True, eq=False)
class Unknown:
    """An element that only a run can tell, or any element of some tensor. One object stands for one value."""

    low: float
    high: float
    argument: Dimension | None = None
    table: Array | None = None
    """The element for each value of `argument`, if it follows from that alone."""

    @staticmethod
    def of(dtype: DType) -> "Unknown":
        if dtype.is_float:
            return Unknown(-math.inf, math.inf)
        return Unknown(0, 1) if dtype == DType.BOOL else Unknown(np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


Element: TypeAlias = Any


def is_number(element: Element) -> bool:
    return not isinstance(element, index.Expression | Unknown)


def limits(element: Element) -> tuple[float, float]:
    if isinstance(element, Unknown):
        return element.low, element.high
    if isinstance(element, index.Expression):
        table = index.tabulate(element, index.MOST_ENUMERATED) if index.size(element) > 1 else None
        return index.bounds(element) if table is None else (table.min().item(), table.max().item())
    return (-math.inf, math.inf) if element != element else (element, element)


def hull(elements: Sequence[Element]) -> Unknown:
    lows, highs = zip(*map(limits, elements), strict=True)
    return Unknown(min(lows), max(highs))


def apply(operator: Operator, dtypes: Sequence[DType], *operands: Element) -> Element:
    """An elementwise operator, given the types of its operands."""
    if isinstance(operator, ops.Where):
        condition, chosen, otherwise = operands
        if is_number(condition) or chosen == otherwise:
            return chosen if condition else otherwise
    if all(map(is_number, operands)):
        return _evaluated(operator, dtypes, operands).item()
    if isinstance(operator, ops.Cast) and isinstance(operands[0], Unknown) and _keeps(dtypes[0], operator.to):
        return operands[0]
    for method in (_by_algebra, _by_table):
        if (result := method(operator, dtypes, operands)) is not None:
            return result
    return by_limits(operator, dtypes, operands)


def by_limits(operator: Operator, dtypes: Sequence[DType], operands: Sequence[Element]) -> Element:
    (result,) = operator.result_types(*(TensorType(dtype, ()) for dtype in dtypes))
    anything, ends = Unknown.of(result.dtype), list(map(limits, operands))
    if isinstance(operator, ops.Where):
        return hull(operands[1:])
    if isinstance(operator, ops.Abs):
        return Unknown(max(ends[0][0], -ends[0][1], 0), max(map(abs, ends[0])))
    if isinstance(operator, ops.Mod) and ends[1][0] > 0:
        return Unknown(0, ends[1][1] - result.dtype.is_integer)
    if isinstance(operator, ops.Equal | ops.Less | ops.LessEqual) and dtypes[0].is_integer:
        (least, most), (other_least, other_most) = ends
        is_apart = most < other_least or least > other_most
        return (most < other_least and not isinstance(operator, ops.Equal)) if is_apart else anything
    crosses_zero = ends[-1][0] <= 0 <= ends[-1][1]
    is_irregular = (isinstance(operator, ops.Div) or result.dtype == DType.BOOL) and crosses_zero
    if not isinstance(operator, _MONOTONIC) or is_irregular:
        return anything
    corners = [_corner(operator, dtypes, result.dtype, corner) for corner in itertools.product(*ends)]
    low, high = min(corners), max(corners)
    # Nobody computes a size by overflowing 64 bits or a float's cast, but narrow integers do wrap.
    wraps = result.dtype != DType.I64 and not dtypes[0].is_float and (low < anything.low or high > anything.high)
    if wraps or any(corner != corner for corner in corners):
        return anything
    low, high = (min(max(end, anything.low), anything.high) for end in (low, high))
    return low if low == high and not any(dtype.is_float for dtype in dtypes) else Unknown(low, high)


def _corner(operator: Operator, dtypes: Sequence[DType], result: DType, operands: Sequence[float]) -> Any:
    if isinstance(operator, ops.Cast) and result.is_integer:
        return math.trunc(operands[0]) if math.isfinite(operands[0]) else operands[0]
    if result.is_integer and type(operator) in _EXACT_IN_INTEGERS:
        return _EXACT_IN_INTEGERS[type(operator)](*operands)
    return _evaluated(operator, dtypes, operands).item()


def _evaluated(operator: Operator, dtypes: Sequence[DType], operands: Sequence[Any]) -> Array:
    with np.errstate(all="ignore"):
        arrays = [np.asarray(operand).astype(dtype.numpy) for operand, dtype in zip(operands, dtypes, strict=True)]
    return evaluate(operator, arrays)[0]


def _keeps(source: DType, target: DType) -> bool:
    return source.is_integer and target.is_integer and np.can_cast(source.numpy, target.numpy)


def _by_table(operator: Operator, dtypes: Sequence[DType], operands: Sequence[Element]) -> Element | None:
    varying = [operand for operand in operands if not is_number(operand)]
    arguments = {
        operand.argument if isinstance(operand, Unknown) else fitting.argument_of(operand) for operand in varying
    }
    argument = arguments.pop()
    if arguments or argument is None:
        return None
    tables = [operand if is_number(operand) else _table_of(operand) for operand in operands]
    if any(table is None for table in tables):
        return None
    table = _evaluated(operator, dtypes, tables)
    if (table == table[0]).all():
        return table[0].item()
    formula = None if table.dtype == bool else fitting.fitted(argument, table.astype(np.float64))
    not_nan = table[table == table]
    if formula is not None or not not_nan.size:
        return formula
    return Unknown(not_nan.min().item(), not_nan.max().item(), argument, table)


def _table_of(element: Unknown | index.Expression) -> Array | None:
    return element.table if isinstance(element, Unknown) else fitting.table_of(element)


def _by_algebra(operator: Operator, dtypes: Sequence[DType], operands: Sequence[Element]) -> Element | None:
    if any(
        isinstance(operand, Unknown) or (isinstance(operand, float) and not operand.is_integer())
        for operand in operands
    ):
        return None
    whole = [operand if isinstance(operand, index.Expression) else int(operand) for operand in operands]
    if type(operator) in _EXACT_IN_INTEGERS:
        return _EXACT_IN_INTEGERS[type(operator)](*whole)
    return _unary(operator, *whole) if len(whole) == 1 else _binary(operator, dtypes[0], *whole[:2])


def _unary(operator: Operator, x: index.Index) -> Element | None:
    match operator:
        case ops.Copy() | ops.Floor() | ops.Ceil() | ops.Round():
            return x
        case ops.Cast() if operator.to in _HOLDS_ANY_EXTENT and (operator.to.is_signed or index.at_most(0, x)):
            return x
        case ops.Cast(DType.BOOL) if index.at_most(1, x):
            return True
        case ops.Abs():
            return index.maximum(x, -x)
        case ops.Relu():
            return index.maximum(x, 0)
    return None


def _binary(operator: Operator, dtype: DType, left: index.Index, right: index.Index) -> Element | None:
    def decide(holds: bool, fails: bool) -> bool | None:
        return True if holds else False if fails else None

    match operator:
        case ops.Equal():
            return decide(left == right, index.at_most(left + 1, right) or index.at_most(right + 1, left))
        case ops.Less():
            return decide(index.at_most(left + 1, right), index.at_most(right, left))
        case ops.LessEqual():
            return decide(index.at_most(left, right), index.at_most(right + 1, left))
        case ops.Div() if index.at_most(1, right):
            if left % right == 0:
                return left // right
            # Integers truncate towards zero, which is flooring on either side of it.
            return index.maximum(left, 0) // right - index.maximum(-left, 0) // right if dtype.is_integer else None
        case ops.Mod() if index.at_most(1, right):
            return left % right
        case ops.Fmod() if index.at_most(1, right) and index.at_most(0, left):
            return left % right
    return None
