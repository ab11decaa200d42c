"""Takes the arrays and numbers out of nested tuples, lists and dicts, and puts others in their places."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..frontends.tracing import Traced

Form: TypeAlias = Any
"""A tree without its leaves, which can be a key.

A leaf's form is its type. A container's is a tuple of its type, its keys if it has any, and its items' forms.
Anything else stands for itself, as a `Fixed`.
"""

_PLAIN_LEAVES = frozenset({np.ndarray, int, float})


class Fixed(NamedTuple):
    type: type
    """So that False is not taken for 0."""
    value: Any


def flatten(tree: Any, leaves: list[Any]) -> Form:
    """Appends the leaves. Every call of a compiled function comes through here, so the usual cases go first."""
    kind = type(tree)
    if kind in _PLAIN_LEAVES:
        leaves.append(tree)
        return kind
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple([flatten(item, leaves) for item in tree])
    if kind is dict or kind is OrderedDict:
        return kind, tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    if issubclass(kind, Traced | np.number | np.bool_) or hasattr(kind, "__dlpack__") or _is_narrow_float(kind):
        leaves.append(tree)
        return kind
    return Fixed(kind, tree)


def _is_narrow_float(kind: type) -> bool:
    return kind.__module__ == "ml_dtypes" and issubclass(kind, np.generic)


def rebuild(form: Form, leaves: Iterator[Any]) -> Any:
    if type(form) is not tuple:
        return form.value if type(form) is Fixed else next(leaves)
    kind, keys, forms = form
    items = [rebuild(inner, leaves) for inner in forms]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return kind(items) if kind is tuple or kind is list else kind._make(items)


def parts(form: Form, path: Sequence[str] = ()) -> Iterator[tuple[tuple[str, ...], Form]]:
    """Each leaf and each `Fixed`, in order, with the keys, fields and positions that lead to it."""
    if type(form) is not tuple:
        yield tuple(path), form
        return
    kind, keys, forms = form
    for key, inner in zip(keys or getattr(kind, "_fields", range(len(forms))), forms, strict=True):
        yield from parts(inner, (*path, str(key)))
