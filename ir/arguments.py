"""Checks what people write beside tensors, in `.sf` or in Python: attributes, and numbers as operands."""

import dataclasses
import difflib
import numbers
import typing
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union

import numpy as np

from . import index
from .errors import ValidationError, require
from .operator import Operator
from .types import Array, DType

_REFUSED = object()
_DESCRIPTIONS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a word",
    DType: f"an element type ({', '.join(DType)})",
}


def attribute_types(kind: type) -> Mapping[str, Any]:
    # mypy takes a dataclass's own class for unhashable, so callers cannot reach the cache directly.
    return _attribute_types(kind)


@cache
def _attribute_types(kind: type) -> Mapping[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def takes_words(annotation: Any) -> bool:
    """Whether an attribute of this type is spelled as a bare word, such as `NHWC`."""
    if typing.get_origin(annotation) is Literal:
        return any(isinstance(choice, str) for choice in typing.get_args(annotation))
    return annotation in (str, DType) or any(map(takes_words, typing.get_args(annotation)))


def checked_attribute(name: str, value: object, annotation: Any) -> Any:
    """The value in the form that its annotation gives it: a list becomes a tuple, and a word an element type."""
    result = _convert(value, annotation)
    if result is _REFUSED:
        result = _convert((value,), annotation)
    require(result is not _REFUSED, f"{name} takes {_describe(annotation)}, not {value!r:.60}")
    return result


def checked(operator: Operator) -> Operator:
    """An equal operator whose attributes have their declared types."""
    types = attribute_types(type(operator))
    try:
        attributes = {name: checked_attribute(name, getattr(operator, name), types[name]) for name in types}
    except ValidationError as error:
        raise ValidationError(f"{operator.name}: {error}") from None
    return dataclasses.replace(operator, **attributes)


def literal_type(operands: Iterable[DType], value: float) -> DType:
    """The element type of a number that stands among tensors of these types."""
    if isinstance(value, bool):
        return DType.BOOL
    default = DType.I64 if isinstance(value, int) else DType.F32
    return next((dtype for dtype in operands if dtype != DType.BOOL), default)


def array_of(values: Sequence[float], dtype: DType) -> Array:
    """Numbers as a vector. Floats round to the nearest, but nothing wraps, truncates or overflows."""
    if dtype.is_float:
        with np.errstate(over="ignore"):
            exact = np.array(values, np.float64)
            array = exact.astype(dtype.numpy)
        lost = exact[np.isfinite(exact) & ~np.isfinite(array)].tolist()
    else:
        low, high = dtype.limits
        lost = [value for value in values if not low <= value <= high or value != int(value)]
    if lost:
        raise ValidationError(f"{dtype} cannot hold {lost[0]}")
    return np.array(values, dtype.numpy)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question to end a message with, if a known name is near."""
    folded = {word.lower(): word for word in known}
    near = difflib.get_close_matches(name[:200].lower(), folded, n=3)
    return f"; did you mean {' or '.join(repr(folded[word]) for word in near)}?" if near else ""


def _convert(value: Any, annotation: Any) -> Any:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Union, UnionType):
        return next((result for part in parts if (result := _convert(value, part)) is not _REFUSED), _REFUSED)
    if origin is Literal:
        return next((part for part in parts if isinstance(value, str | int) and value == part), _REFUSED)
    if origin is tuple:
        if not isinstance(value, tuple | list | range):
            return _REFUSED
        kinds = parts[:1] * len(value) if parts[-1] is Ellipsis else parts
        items = tuple(map(_convert, value, kinds))
        return items if len(value) == len(kinds) and _REFUSED not in items else _REFUSED
    if annotation is DType:
        return DType(value) if isinstance(value, str) and value in tuple(DType) else _REFUSED
    if annotation in (int, float):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral if annotation is int else numbers.Real):
            return _REFUSED
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value if isinstance(value, annotation) else _REFUSED


def _describe(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(_describe(part) for part in parts if part not in (NoneType, index.Expression))
    if origin is Literal:
        return " or ".join(map(str, parts))
    if origin is tuple:
        return f"a list{'' if parts[-1] is Ellipsis else f' of {len(parts)}'}, each {_describe(parts[0])}"
    return _DESCRIPTIONS.get(annotation, str(annotation))
