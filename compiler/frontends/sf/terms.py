"""What a `.sf` expression can stand for, and the arithmetic on those that are not tensors."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from sketchfuse.ir import index
from sketchfuse.ir.errors import UserError, ValidationError, require
from sketchfuse.ir.graph import Value

from . import limits
from .syntax import Tree


@dataclass(frozen=True)
class Word:
    """A name that stands for itself, as `NHWC` does in `layout=NHWC`."""

    text: str
    place: Tree


Term: TypeAlias = "Value | Word | int | float | index.Expression | range | tuple[Term, ...] | None"

_ARITHMETIC: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}


def describe(term: Term) -> str:
    if isinstance(term, Value):
        return f"the tensor {term.name!r}"
    if isinstance(term, Word):
        return f"the undefined name {term.text!r}"
    if isinstance(term, tuple | range):
        return f"a list of {len(term)}"
    return str(term).lower() if term is None or isinstance(term, bool) else str(term)


def is_dimension(term: Term) -> bool:
    return isinstance(term, int | index.Expression) and not isinstance(term, bool)


def number(text: str) -> int | float:
    require(len(text) <= 400, "this number is too long")
    return bounded(int(text)) if text.isdigit() else float(text)


def bounded(result: Any) -> Any:
    if is_dimension(result):
        require(max(map(abs, index.bounds(result))) <= limits.INTEGER, "whole numbers are limited to 2**64")
    if isinstance(result, index.Expression):
        require(len(str(result)) <= limits.DIMENSION_TEXT, "this expression in bounded dimensions is too long")
    return result


def calculate(symbol: str, left: Any, right: Any) -> Any:
    """Python's arithmetic, on numbers and bounded dimensions."""
    refusal = ValidationError(f"{symbol!r} does not apply to {describe(left)} and {describe(right)}")
    if symbol not in _ARITHMETIC or not all(is_dimension(side) or isinstance(side, float) for side in (left, right)):
        raise refusal
    if isinstance(left, index.Expression) or isinstance(right, index.Expression):
        if symbol in ("/", "**") or not (is_dimension(left) and is_dimension(right)):
            raise refusal
        if symbol in ("//", "%"):
            require(index.largest(right) > 0 and index.at_most(0, right), "a dimension's divisor must be positive")
    elif symbol == "**" and right > 64:
        left = float(left)  # It then overflows at once, where a whole number would fill the memory.
    try:
        result = _ARITHMETIC[symbol](left, right)
    except (ZeroDivisionError, OverflowError):
        raise refusal from None
    if isinstance(result, complex):
        raise refusal
    return bounded(result)


def _range(*bounds: Any) -> range:
    require(1 <= len(bounds) <= 3 and all(type(bound) is int for bound in bounds), "range takes 1 to 3 whole numbers")
    require(bounds[2:] != (0,), "a range's step cannot be 0")
    numbers = range(*bounds)
    require(not numbers[limits.OPERATORS :], f"a range is limited to {limits.OPERATORS:,} numbers")
    return numbers


def _extreme(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(*pair: Any) -> Any:
        require(len(pair) == 2 and all(map(is_dimension, pair)), "min and max take two whole numbers")
        return bounded(choose(*pair))

    return apply


FUNCTIONS: Mapping[str, Callable[..., Term]] = {
    "range": _range,
    "min": _extreme(index.minimum),
    "max": _extreme(index.maximum),
}


def as_attribute(term: Term) -> object:
    """An attribute as Python would give it."""
    if isinstance(term, Value):
        raise UserError(f"an attribute cannot be {describe(term)}")
    if isinstance(term, tuple):
        return list(map(as_attribute, term))
    return term.text if isinstance(term, Word) else term


def as_numbers(term: Term, shape: tuple[int, ...]) -> list[Any]:
    """A constant's values in row-major order, from one number, a flat list, or lists nested as its shape is."""
    items: list[Any] = [term]
    if isinstance(term, tuple | range):
        nested = any(isinstance(item, tuple | range) for item in term)
        for extent in shape if nested else (math.prod(shape),):
            for item in items:
                if not isinstance(item, tuple | range) or len(item) != extent:
                    raise UserError(f"expected a list of {extent}, but found {describe(item)}")
            items = [part for item in items for part in item]
    for item in items:
        if not isinstance(item, int | float):
            raise UserError(f"a constant holds numbers, not {describe(item)}")
    return items
