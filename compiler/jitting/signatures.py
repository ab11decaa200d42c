"""Tells which calls of a function can run the same package."""

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import Array
from sketchfuse.runtime import PackageError
from sketchfuse.runtime.arrays import as_array

from ..frontends.tracing import Traced
from .trees import Fixed, Form, parts


@dataclass(frozen=True)
class Layout:
    """What follows from the form of a call's arguments. Positions are among the leaves."""

    names: tuple[str, ...]
    fixed: tuple[int, ...]
    """The arrays whose shapes a package is compiled for."""
    ranged: tuple[int, ...]
    """Those that `shapes` describes."""
    numbers: tuple[int, ...]
    imports: tuple[tuple[int, Callable[[Any], Array]], ...]
    """How to see each array of another library as NumPy's."""
    export: Callable[[Array], Any] | None
    """Makes a result a PyTorch tensor, if any argument is one."""
    is_traced: bool
    """The call comes from within another traced function."""

    @staticmethod
    def of(form: Form, parameters: Sequence[str], shaped: Collection[str]) -> "Layout":
        """`parameters` name the first of the positional arguments."""
        unique = Builder().unique
        leaves = [(unique(_name(path, parameters)), kind) for path, kind in parts(form) if type(kind) is not Fixed]
        arrays = [position for position, (_, kind) in enumerate(leaves) if kind not in (int, float)]
        is_traced = any(issubclass(kind, Traced) for _, kind in leaves)
        imports = [(position, _importer(*leaves[position])) for position in arrays if not is_traced]
        return Layout(
            names=tuple(name for name, _ in leaves),
            fixed=tuple(position for position in arrays if leaves[position][0] not in shaped),
            ranged=tuple(position for position in arrays if leaves[position][0] in shaped),
            numbers=tuple(position for position in range(len(leaves)) if position not in arrays),
            imports=tuple((position, importer) for position, importer in imports if importer),
            export=_tensors().from_numpy if any(_is_tensor(kind) for _, kind in leaves) else None,
            is_traced=is_traced,
        )

    def in_numpy(self, leaves: list[Any]) -> list[Any]:
        if not self.imports:
            return leaves
        arrays = leaves.copy()
        for position, importer in self.imports:
            try:
                arrays[position] = importer(leaves[position])
            except (UserError, PackageError) as error:
                raise UserError(f"argument {self.names[position]!r}: {error}") from None
        return arrays

    def types(self, arrays: Sequence[Any]) -> Hashable:
        fixed = [(arrays[position].dtype, arrays[position].shape) for position in self.fixed]
        return (*fixed, *[arrays[position].dtype for position in self.ranged]) if self.ranged else tuple(fixed)


def refuse_unhashable(form: Form, parameters: Sequence[str]) -> None:
    for path, part in parts(form):
        try:
            hash(part)
        except TypeError:
            raise UserError(
                f"argument {_name(path, parameters)!r} is a {part.type.__name__}, which cannot be told from another; "
                "pass arrays, numbers and hashable things, in tuples, lists or dicts"
            ) from None


def _name(path: Sequence[str], parameters: Sequence[str]) -> str:
    """The path is within the pair of a call's positional arguments and its keywords."""
    half, key, *inner = path
    if half == "0":
        key = parameters[int(key)] if int(key) < len(parameters) else f"argument{key}"
    return ".".join((key, *inner))


def _importer(name: str, kind: type) -> Callable[[Any], Array] | None:
    if kind in (np.ndarray, np.memmap) or issubclass(kind, np.generic):
        return None
    if issubclass(kind, np.ndarray):
        raise UserError(f"argument {name!r} is a {kind.__name__}, whose own arithmetic would be lost; use np.asarray")
    return _tensors().to_numpy if _is_tensor(kind) else lambda foreign: as_array("it", foreign)


def _is_tensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def _tensors() -> Any:
    from ..frontends.pytorch import tensors  # PyTorch is optional.

    return tensors
