"""Turns the options that bind a model, as a user gives them, into the bindings of each variant."""

import itertools
import math
import operator
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from sketchfuse.ir import index
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.types import Array

from .array_files import read_numpy
from .bindings import Bindings
from .formulas import DIM_EXAMPLE, LARGEST_EXTENT, formula

Sizes: TypeAlias = int | Sequence[int] | range | str | index.Expression
"""One size, a list of sizes, a range or its symbol; or any of them, or a formula, as `--dim` spells it."""

MOST_VARIANTS = 64

_SEPARATOR = r"\s*[xX\u00d7,]\s*|\s+"


def variant_bindings(
    shapes: Mapping[str, Sequence[int | str] | str],
    dims: Mapping[str, Sizes],
    constants: Mapping[str, Any],
    outputs: str | Sequence[str],
    data_bound: int | None,
) -> tuple[Bindings, ...]:
    """One for each combination of the listed sizes."""
    if data_bound is not None and not (isinstance(data_bound, Integral) and 1 <= data_bound <= LARGEST_EXTENT):
        raise UserError(f"--data-bound: {data_bound!r} is not a whole number from 1 to {LARGEST_EXTENT}")
    axes = {name: _axes(name, given, list(dims)) for name, given in shapes.items()}
    formulas = {name: given for name, given in dims.items() if isinstance(given, str) and _is_formula(given)}
    choices = {name: _choices(name, given) for name, given in dims.items() if name not in formulas}
    if (count := math.prod(map(len, choices.values()))) > MOST_VARIANTS:
        raise UserError(f"--dim: these lists make {count} variants, past {MOST_VARIANTS}; use a range, as in 1..64")
    fixed = {name: _constant(name, given) for name, given in constants.items()}
    kept = (outputs,) if isinstance(outputs, str) else tuple(outputs)

    def bindings(sizes: Sequence[Dimension]) -> Bindings:
        known: dict[str, Dimension] = dict(zip(choices, sizes, strict=True))
        used = {extent for shape in axes.values() for extent in shape if isinstance(extent, str)}

        def size_of(name: str, users: tuple[str, ...] = ()) -> Dimension:
            """`users` are the dimensions whose formulas are waiting for this one."""
            if users:
                used.add(name)
            if name in users:
                raise UserError(f"--dim {name}: its formula depends on itself")
            if name not in known:
                known[name] = formula(formulas[name], list(dims), lambda other: size_of(other, (*users, name)), name)
            return known[name]

        dimensions = {name: size_of(name) for name in dims}
        bound = {
            name: tuple(dimensions[extent] if isinstance(extent, str) else extent for extent in shape)
            for name, shape in axes.items()
        }
        return Bindings(bound, dimensions, fixed, kept, data_bound and int(data_bound), frozenset(used))

    return tuple(map(bindings, itertools.product(*choices.values())))


def _is_formula(text: str) -> bool:
    return ".." not in text and not re.fullmatch(r"[-\d\s,.\[\]()]*|\d+([xX\u00d7]\d+)+", text)


def _whole_numbers(given: Any, place: str, example: str) -> tuple[int, ...]:
    try:
        if isinstance(given, str):
            text = given.strip("[]() ").removesuffix(",")
            extents = tuple(map(int, re.split(_SEPARATOR, text))) if text else ()
        else:
            extents = tuple(map(operator.index, given))
    except (TypeError, ValueError):
        raise UserError(f"{place}: {given!r} is not whole numbers, as in {example}") from None
    if not all(0 <= extent <= LARGEST_EXTENT for extent in extents):
        raise UserError(f"{place}: each size must be from 0 to {LARGEST_EXTENT}, as in {example}")
    return extents


def _axes(name: str, given: Sequence[int | str] | str, names: Sequence[str]) -> list[int | str]:
    """Each is a number, or the name of a dimension. A name may hold an `x`, so names are looked for first."""
    place, example = f"--shape {name}", "1x3x224x224, or Nx3xHxW with a --dim for each name"
    items: Any = given
    if isinstance(given, str):
        known = "".join(f"{re.escape(dimension)}|" for dimension in sorted(names, key=len, reverse=True))
        item = rf"({known}\d+)(?:{_SEPARATOR}|$)"
        text = given.strip("[]() ")
        if not re.fullmatch(f"(?:{item})*", text):
            return list(_whole_numbers(given, place, example))
        items = [word if word in names else int(word) for word in re.findall(item, text)]
    if not isinstance(items, Sequence) or not any(isinstance(word, str) for word in items):
        return list(_whole_numbers(items, place, example))
    return [word if word in names else _whole_numbers([word], place, example)[0] for word in items]


def _choices(name: str, given: Sizes) -> tuple[Dimension, ...]:
    place = f"--dim {name}"
    if isinstance(given, index.Expression):
        return (given,)
    if isinstance(given, range) and given:
        given = f"{min(given[0], given[-1])}..{max(given[0], given[-1])}:{abs(given.step)}"
    if isinstance(given, str) and ".." in given:
        match = re.fullmatch(r"\s*(\d{1,30})\s*\.\.\s*(\d{1,30})\s*(?::\s*(\d{1,30})\s*)?", given)
        low, high, step = _whole_numbers(map(int, match.groups("1")), place, DIM_EXAMPLE) if match else (0, 0, 0)
        if low > high or not step:
            raise UserError(f"{place}: a range is LOW..HIGH or LOW..HIGH:STEP, as in 1..512; got {given!r}")
        return (index.symbol(name, low, high, step),)
    sizes = _whole_numbers([given] if isinstance(given, Integral) else given, place, DIM_EXAMPLE)
    if not sizes:
        raise UserError(f"{place}: give a size, as in {DIM_EXAMPLE}")
    return tuple(dict.fromkeys(sizes))


def _constant(name: str, given: Any) -> Array:
    refusal = UserError(f"--constant {name}: {given!r:.60} is not a number, a list of them, true, false or a .npy file")
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith(".npy")):
        given = read_numpy(Path(given).expanduser())
    try:
        if isinstance(given, str):
            numbers = [_number(word.strip()) for word in given.strip("[] ").split(",")]
            given = numbers if "," in given else numbers[0]
        array = np.asarray(given)
    except (TypeError, ValueError):
        raise refusal from None
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise refusal
    return array


def _number(word: str) -> float:
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    return int(word) if re.fullmatch(r"[-+]?\d+", word) else float(word)
