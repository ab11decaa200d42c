"""NumPy's views and assignments, in terms of values that never change.

An array is a memory and the lenses through which it sees it. Assigning to the array rebuilds the memory's whole value
through those lenses, so every other view of it sees the change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import Shape

from ..shaping import joined


@dataclass(frozen=True)
class Part:
    """A slice of one axis."""

    axis: int
    start: Dimension
    count: Dimension
    step: int

    def read(self, whole: Term) -> Term:
        return whole.slice(self.axis, self.start, self.count, self.step)

    def written(self, whole: Term, part: Term) -> Term:
        axis, start, step = self.axis, self.start, abs(self.step)
        if self.count == 0:
            return whole
        span = index.maximum((self.count - 1) * step + 1, 0)
        if self.step < 0:
            part, start = part.flip(axis), start + 1 - span
        if span != self.count:
            positions = Term.positions(whole.builder, span, whole.rank - axis - 1)
            spread = part.repeat(axis, step).slice(axis, 0, span)
            part = positions.apply(ops.Fmod(), step).equals(0).select(spread, whole.slice(axis, start, span))
        sides = whole.slice(axis, 0, start), part, whole.slice(axis, start + span, whole.shape[axis] - start - span)
        return joined([side for side in sides if side.shape[axis] != 0], axis)


@dataclass(frozen=True)
class Turn:
    """Another order of the axes."""

    order: tuple[int, ...]

    def read(self, whole: Term) -> Term:
        return whole.transpose(self.order)

    def written(self, whole: Term, part: Term) -> Term:
        return part.transpose(map(self.order.index, range(whole.rank)))


@dataclass(frozen=True)
class Units:
    """More or fewer axes of one element."""

    shape: Shape

    def read(self, whole: Term) -> Term:
        return whole.reshape(self.shape)

    def written(self, whole: Term, part: Term) -> Term:
        return part.reshape(whole.shape)


Lens: TypeAlias = Part | Turn | Units


@dataclass(eq=False)
class Memory:
    term: Term
    formula: Index | None = None
    """What the elements equal, if they are sizes or subscripts."""
    relatives: list[Memory] = field(default_factory=list)
    """Those that NumPy may have made one memory with this, as `reshape` does for some layouts. They share the list."""
    is_in_doubt: bool = False
    """A relative has been assigned to."""

    def relative(self, term: Term) -> Memory:
        related = Memory(term, relatives=self.relatives)
        self.relatives += [related] if self.relatives else [self, related]
        return related

    def read(self) -> Term:
        require(
            not self.is_in_doubt,
            "an array that may share memory with this one, through reshape or the like, was changed in place; "
            "copy it before changing it",
        )
        return self.term

    def write(self, lenses: Sequence[Lens], part: Term) -> None:
        self.term, self.formula = _written(self.read(), lenses, part), None
        for relative in self.relatives:
            relative.is_in_doubt = relative is not self


def _written(whole: Term, lenses: Sequence[Lens], part: Term) -> Term:
    if not lenses:
        return part
    first, *others = lenses
    return first.written(whole, _written(first.read(whole), others, part))
