"""The ranges that inferred regions take for one size of output tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from .. import index
from ..index import Atom, Dimension, Index, Variable
from .regions import Region, Regions


@dataclass(frozen=True)
class Range:
    """The positions from `start` to before `stop`. It may overhang its axis at either end; that part does not count."""

    start: Index
    stop: Index
    most: int
    """A bound on its length."""

    @staticmethod
    def whole(extent: Dimension) -> Range:
        return Range(0, extent, index.largest(extent))

    @staticmethod
    def of_length(start: Index, length: int) -> Range:
        return Range(start, start + length, length)

    @property
    def is_fixed(self) -> bool:
        """Whether every tile has the same range."""
        return not index.variables_in(self.start)

    @property
    def likely(self) -> int:
        """Its length, for pricing."""
        return index.likely(self.stop - self.start) if self.is_fixed else self.most


@lru_cache(maxsize=4096)
def blocks(name: str, extent: Dimension, size: int) -> tuple[Index, Range]:
    """A counter that cuts an axis into blocks of a size, and the block that it stands at."""
    if size >= index.largest(extent):
        return 0, Range.whole(extent)
    counter = index.variable(name, index.ceiling_divide(extent, size))
    return counter, Range.of_length(counter * size, size)


def count_of(counter: Index) -> Dimension:
    """How many values a counter takes."""
    return index.product(variable.extent for variable in index.variables_in(counter))


class Tiling:
    def __init__(self, regions: Regions, sizes: Sequence[int], chunk: int = 0, splits: int = 1) -> None:
        """`sizes` has one entry for each axis of the output. The stream's chunks are dealt out among `splits`."""
        self.regions, self.splits = regions, splits
        self._ranges: dict[Variable, Range] = {}
        domain = regions.regions[-1].stage.domain
        counters = []
        for number, (axis, extent, size) in enumerate(zip(regions.axes, domain, sizes, strict=True)):
            counter, block = blocks(f"block{number}", extent, size)
            counters.append(counter)
            self._ranges |= dict.fromkeys(index.variables_in(axis), block)
        self.counters = tuple(counters)
        """For each axis of the output, the block that a tile is; 0 if the axis is whole."""
        self.chunk: Index = 0
        """The turn of the loop over chunks."""
        self.split = index.variable("split", splits)
        if regions.stream and splits > 1:
            self.chunk, _ = blocks("chunk", regions.stream.extent, chunk * splits)
            self._ranges[regions.stream] = Range.of_length((self.chunk * splits + self.split) * chunk, chunk)
        elif regions.stream:
            self.chunk, self._ranges[regions.stream] = blocks("chunk", regions.stream.extent, chunk)

    @property
    def likely_tiles(self) -> int:
        """Each split of a tile counts as one."""
        return self.splits * math.prod(index.likely(count_of(counter)) for counter in self.counters)

    @property
    def likely_chunks(self) -> int:
        return index.likely(count_of(self.chunk))

    def range_of(self, variable: Variable) -> Range:
        if variable not in self._ranges:
            self._ranges[variable] = self._hull(variable)
        return self._ranges[variable]

    def box(self, region: Region) -> tuple[Range, ...]:
        """What a tile computes of a stage's domain, along each axis."""
        ranges = []
        for subscript, variable in zip(region.at, region.moving, strict=True):
            own = self.range_of(variable) if variable else Range.whole(1)
            if variable and subscript != index.of(variable):
                offset = self._span(subscript - index.of(variable))[0]
                own = Range(own.start + offset, own.stop + offset, own.most)
            ranges.append(own)
        return tuple(ranges)

    def length_of(self, subscript: Index) -> int:
        """A bound on how many values a subscript takes within a tile."""
        return self._span(subscript)[1]

    def _hull(self, variable: Variable) -> Range:
        whole = Range.whole(variable.extent)
        spans = [self._span(form) for form in self.regions.hulls.get(variable, ())]
        offsets = [start - spans[0][0] for start, _ in spans]
        if not spans or not all(isinstance(offset, int) for offset in offsets):
            return whole
        first = min(map(index.largest, offsets))
        last = max(index.largest(offset) + length for offset, (_, length) in zip(offsets, spans, strict=True))
        hull = Range.of_length(spans[0][0] + first, last - first)
        return whole if hull.is_fixed or hull.most >= whole.most else hull

    def _span(self, subscript: Index) -> tuple[Index, int]:
        """The least value that a subscript takes within a tile, and how many values from there hold the rest."""
        start: Index = 0
        length = 1
        for monomial, factor in index.terms(subscript):
            spans = [self._span_of_atom(atom) for atom in monomial]
            moving = [span for span in spans if span[1] > 1]
            scale = index.product(first for first, count in spans if count == 1) * factor
            low, high = index.bounds(scale)
            if len(moving) > 1 or (moving and low < 0 < high):
                low, high = index.bounds(subscript)
                return low, high - low + 1
            first, count = moving[0] if moving else (1, 1)
            start += scale * (first if low >= 0 else first + count - 1)
            length += max(-low, high) * (count - 1)
        return start, length

    def _span_of_atom(self, atom: Atom) -> tuple[Index, int]:
        if isinstance(atom, index.Symbol):
            return index.of(atom), 1
        if isinstance(atom, Variable):
            own = self.range_of(atom)
            return own.start, own.most
        (left, left_length), (right, right_length) = self._span(atom.left), self._span(atom.right)
        if isinstance(atom, index.Minimum):
            return index.minimum(left, right), max(left_length, right_length)
        least_divisor = max(index.bounds(right)[0], 1)
        is_aligned = isinstance(right, int) and left % right == 0
        spread = (left_length - 1) // least_divisor if is_aligned else math.ceil((left_length - 1) / least_divisor)
        return left // right, spread + 1
