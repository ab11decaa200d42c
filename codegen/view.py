"""Where the elements of a stored tensor lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sketchfuse.ir import index
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType, Shape

from .program import Space


@dataclass(frozen=True, eq=False)
class Storage:
    """A stretch of memory. The operands of a concatenation all lie in the storage of its result."""

    space: Space
    bytes: int
    number: int = 0
    """Which input or output of the model."""


@dataclass(frozen=True)
class View:
    storage: Storage
    dtype: DType
    """As stored. Under a lower precision it is narrower than the tensor's own."""
    strides: tuple[Index, ...]
    offset: Index = 0
    """In elements, as are the strides."""

    def address(self, at: Sequence[Index]) -> Index:
        """An element's distance from the first."""
        return index.dot(at, self.strides)

    @property
    def fixed_offset(self) -> int:
        """The part of the offset that a launch passes. Kernels that differ only in it share their code."""
        return self.offset if isinstance(self.offset, int) else 0


def strides_in_order(shape: Shape, order: Sequence[int]) -> tuple[Index, ...]:
    """Dense strides with the axes laid out in this order, outermost first."""
    strides = dict(zip(order, index.dense_strides([shape[axis] for axis in order]), strict=True))
    return tuple(strides[axis] for axis in range(len(shape)))


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def first_step(address: Index, along: Index) -> int:
    """How far an address moves as one variable goes from 0 to 1, with symbols at their bounds."""
    leaves = index.leaves(address)
    start = {leaf: leaf.high if isinstance(leaf, index.Symbol) else 0 for leaf in leaves}
    moved = start | dict.fromkeys(index.leaves(along), 1)
    return abs(index.largest(index.substitute(address, moved)) - index.largest(index.substitute(address, start)))
