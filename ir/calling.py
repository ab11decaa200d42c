"""Operators as functions of NumPy arrays, so that code which uses them also runs without `jit`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .arguments import array_of, checked, literal_type
from .builder import Builder
from .interpreter import evaluate
from .operator import Operator
from .types import Array, DType


def call(operator: Operator, operands: Sequence[Any]) -> Any:
    """As NumPy's own functions do, this hands over to an operand that overrides `__array_function__`."""
    operator = checked(operator)
    for operand in operands:
        override = getattr(type(operand), "__array_function__", np.ndarray.__array_function__)
        if override is not np.ndarray.__array_function__:
            result = override(operand, operator, (type(operand),), tuple(operands), {})
            if result is not NotImplemented:
                return result
    dtypes = [DType.of(np.asarray(operand).dtype) for operand in operands if not is_number(operand)]
    arrays = [number_among(operand, dtypes) if is_number(operand) else np.asarray(operand) for operand in operands]
    builder = Builder()
    builder.add_all(operator, *map(builder.constant, arrays))  # For a refusal that names the operator.
    return one_or_all([np.array(result) for result in evaluate(operator, arrays)])


def is_number(operand: object) -> bool:
    """Whether it is one of Python's own numbers, which have no element type. `np.float64` only derives from one."""
    return type(operand) in (bool, int, float)


def number_among(number: float, dtypes: Sequence[DType]) -> Array:
    return array_of([number], literal_type(dtypes, number)).reshape(())


def one_or_all(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
