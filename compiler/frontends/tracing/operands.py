"""What the implementations share: NumPy's type promotion, and reading axes and shapes from arguments."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from sketchfuse.ir.calling import is_number
from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, Shape, normalise_axis

from ..shaping import flat
from .arrays import Number, Trace, Traced
from .memory import Memory


def stand_in(operand: Any) -> Any:
    """Something with values that NumPy promotes as it would this operand. So NumPy itself decides every type."""
    if isinstance(operand, Number):
        return operand.python_type(1)
    if is_number(operand):
        return operand
    return np.ones(1, operand.dtype if isinstance(operand, Traced) else np.asarray(operand).dtype)


def promoted(trace: Trace, *operands: Any) -> list[Term]:
    dtype = np.result_type(*map(stand_in, operands))
    return [trace.term(operand, dtype) for operand in operands]


def as_traced(trace: Trace, operand: Any) -> Traced:
    """An array or a NumPy scalar, as `np.asarray` would make it."""
    if isinstance(operand, Traced) and not isinstance(operand, Number):
        return operand
    return Traced(trace, Memory(trace.term(operand)))


def as_numbers(term: Term) -> Term:
    """Booleans become integers, for the components that take only numbers."""
    return term.cast(DType.I32) if term.dtype == DType.BOOL else term


def axis_of(axis: Any, rank: int) -> int:
    return normalise_axis(operator.index(axis), rank)


def with_axis(x: Term, axis: Any) -> tuple[Term, int]:
    """For a function that works along one axis, or on all the elements in a row if the axis is None."""
    return (flat(x), 0) if axis is None else (x, axis_of(axis, x.rank))


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or None for all."""
    found = tuple(range(rank)) if axes is None else tuple(axis_of(axis, rank) for axis in listed(axes))
    require(len(set(found)) == len(found), f"{axes} repeats an axis")
    return found


def extent_of(size: Any) -> Dimension:
    if isinstance(size, Number) and size.formula is not None:
        return size.formula
    return operator.index(size)


def shape_of(shape: Any) -> Shape:
    return tuple(map(extent_of, listed(shape)))


def listed(given: Any) -> list[Any]:
    """An argument that takes one thing or a sequence of them."""
    is_one = given.ndim == 0 if isinstance(given, Traced | np.ndarray) else not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def store(target: Any, value: Term) -> Traced:
    """Assign to the whole of an array, converting and broadcasting."""
    if not isinstance(target, Traced):
        raise UserError(
            "a traced result cannot be stored in a plain array; write a = a + x for a += x, "
            "or make the array with np.zeros_like(x) or np.zeros(shape, like=x)"
        )
    require(target.python_type is np.ndarray, "a scalar cannot be changed in place")
    old = target.term
    surplus = range(max(value.rank - old.rank, 0))
    target.memory.write(target.lenses, value.squeeze(surplus).cast(old.dtype).broadcast(old.shape))
    return target


def delivered(result: Term, out: Any) -> Term | Traced:
    """For a function that takes `out`."""
    return result if out is None else store(out, result)
