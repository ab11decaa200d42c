"""Integer arithmetic on dimensions and subscripts.

An `Index` is an int or a polynomial over atoms, kept in one canonical form so that equal subscripts compare
equal. A remainder is spelled `x - d * (x // d)`. Splitting a position into subscripts and joining them again,
as every reshape does, therefore cancels with no further rule.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, overload

import numpy as np

MOST_PROOF_STEPS = 512
"""How many pieces of the symbols' ranges a proof may look at before it gives up."""

MOST_ENUMERATED = 1 << 12
"""Over ranges with no more combinations than this, a proof simply tries them all."""

_SAFE_IN_INT64 = 1 << 62


@dataclass(frozen=True)
class Symbol:
    """A dimension that is known only at run time, from `low` to `high` inclusive.

    For a range with a step, the symbol counts steps, so that the algebra sees what divides the dimension.
    """

    name: str
    low: int
    high: int
    step: int = field(default=1, repr=False)
    remainder: int = field(default=0, repr=False)
    priced_at: int | None = None
    """The likely size, where that is not the middle of the range."""

    @property
    def dimension(self) -> Dimension:
        """What `name` stands for."""
        return of(self) * self.step + self.remainder

    @property
    def sizes(self) -> range:
        """Those that the dimension can have."""
        return range(self.low * self.step + self.remainder, self.high * self.step + self.remainder + 1, self.step)

    @property
    def range_text(self) -> str:
        """As `--dim` spells it."""
        return f"{self.sizes[0]}..{self.sizes[-1]}" + (f":{self.step}" if self.step > 1 else "")

    @property
    def likely(self) -> int:
        """The size for which kernels are priced. Memory is allocated for `high`."""
        return (self.low + self.high + 1) // 2 if self.priced_at is None else self.priced_at

    def __str__(self) -> str:
        return self.name if self.step == 1 else f"({self.name} // {self.step})"


@dataclass(frozen=True)
class Variable:
    """A subscript from 0 to `extent - 1`."""

    name: str
    extent: Index

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    """Floor division by a positive divisor."""

    left: Index
    right: Index

    def __str__(self) -> str:
        return f"(({self.left}) // ({self.right}))"


@dataclass(frozen=True)
class Minimum:
    left: Index
    right: Index

    def __str__(self) -> str:
        return f"min({self.left}, {self.right})"


Atom: TypeAlias = Symbol | Variable | Quotient | Minimum
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True, repr=False)
class Expression:
    """A sum of integer multiples of products of atoms. Never a plain constant: that is an int."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Index) -> Index:
        if isinstance(other, Expression):
            return _collect(self.terms + other.terms)
        # Most operands are constants, which leave the terms in order. The constant term is the last.
        if not other:
            return self
        monomial, factor = self.terms[-1]
        varying, constant = (self.terms, int(other)) if monomial else (self.terms[:-1], factor + int(other))
        return Expression(varying + terms(constant))

    def __mul__(self, other: Index) -> Index:
        if not isinstance(other, Expression):
            if (scale := int(other)) in (0, 1):
                return self if scale else 0
            return Expression(tuple([(monomial, factor * scale) for monomial, factor in self.terms]))
        return _collect(
            (tuple(sorted(left + right, key=str)) if left and right else left + right, first * second)
            for left, first in self.terms
            for right, second in other.terms
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Index) -> Index:
        return _divide(self, divisor)

    def __rfloordiv__(self, numerator: Index) -> Index:
        return _divide(numerator, self)

    def __mod__(self, divisor: Index) -> Index:
        return self - self // divisor * divisor

    def __rmod__(self, numerator: Index) -> Index:
        return numerator - numerator // self * self

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        if (whole := symbol_named_by(self)) is not None:
            return whole.name
        products = (
            " * ".join(map(str, monomial if monomial and factor == 1 else (factor, *monomial)))
            for monomial, factor in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")

    @cached_property
    def _bounds(self) -> tuple[int, int]:
        low = high = 0
        for monomial, factor in self.terms:
            corners = [factor]
            for atom in monomial:
                corners = [corner * end for corner in corners for end in _atom_bounds(atom)]
            low, high = low + min(corners), high + max(corners)
        return low, high

    @cached_property
    def _leaves(self) -> frozenset[Symbol | Variable]:
        own = frozenset(atom for atom in self._atoms() if isinstance(atom, Symbol | Variable))
        return own.union(*map(leaves, self._operands()))

    @cached_property
    def _size(self) -> int:
        return len(self._atoms()) + sum(map(size, self._operands()))

    @cached_property
    def _magnitude(self) -> int:
        own = sum(
            abs(factor) * math.prod(max(map(abs, _atom_bounds(atom))) for atom in monomial)
            for monomial, factor in self.terms
        )
        # Generated code divides unsigned, and first lifts a negative numerator by whole divisors.
        lifts = (lift(atom) * largest(atom.right) for atom in self._atoms() if isinstance(atom, Quotient))
        return max([own, *lifts, *map(magnitude, self._operands())])

    def _atoms(self) -> list[Atom]:
        return [atom for monomial, _ in self.terms for atom in monomial]

    def _operands(self) -> list[Index]:
        nested = (atom for atom in self._atoms() if isinstance(atom, Quotient | Minimum))
        return [side for atom in nested for side in (atom.left, atom.right)]


Index: TypeAlias = int | Expression
Dimension: TypeAlias = Index
"""An extent: an int, or an expression in symbols alone."""


def of(atom: Atom) -> Expression:
    return Expression((((atom,), 1),))


def symbol(name: str, low: int, high: int, step: int = 1) -> Dimension:
    """A dimension that takes the sizes `low`, `low + step` and so on, up to `high`."""
    first, remainder = divmod(low, step)
    last = (high - remainder) // step
    return low if first == last else Symbol(name, first, last, step, remainder).dimension


def symbol_named_by(dimension: Index) -> Symbol | None:
    """The symbol whose name stands for just this dimension, if there is one."""
    match terms(dimension):
        case (((Symbol() as only,), step), *rest) if step == only.step and tuple(rest) == terms(only.remainder):
            return only
    return None


def symbols(*indices: Index) -> list[Symbol]:
    """Those that the indices depend on, by name."""
    found = {leaf for index in indices for leaf in leaves(index) if isinstance(leaf, Symbol)}
    return sorted(found, key=lambda leaf: leaf.name)


def evaluate(index: Index, values: Mapping[Symbol, Any]) -> Any:
    """The index's value. Those of the symbols may be arrays of int64."""

    def value_of(atom: Atom) -> Any:
        if isinstance(atom, Quotient):
            return evaluate(atom.left, values) // np.maximum(evaluate(atom.right, values), 1)
        if isinstance(atom, Minimum):
            return np.minimum(evaluate(atom.left, values), evaluate(atom.right, values))
        assert isinstance(atom, Symbol)
        return values[atom]

    return sum(math.prod(map(value_of, monomial), start=factor) for monomial, factor in terms(index))


def tabulate(dimension: Dimension, most: int) -> Any:
    """An array of the value for each combination of the symbols, or None if there are more than `most`."""
    free = symbols(dimension)
    if math.prod(leaf.high - leaf.low + 1 for leaf in free) > most or magnitude(dimension) >= _SAFE_IN_INT64:
        return None
    grid = np.ix_(*(np.arange(leaf.low, leaf.high + 1) for leaf in free))
    return np.asarray(evaluate(dimension, dict(zip(free, grid, strict=True))))


def variable(name: str, extent: Index) -> Index:
    return 0 if extent == 1 else of(Variable(name, extent))


def terms(index: Index) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(index, Expression):
        return index.terms
    return (((), int(index)),) if index else ()


def leaves(index: Index) -> frozenset[Symbol | Variable]:
    """The symbols and variables that an index depends on."""
    return index._leaves if isinstance(index, Expression) else frozenset()


def variables_in(*indices: Index) -> set[Variable]:
    return {leaf for index in indices for leaf in leaves(index) if isinstance(leaf, Variable)}


def bounds(index: Index) -> tuple[int, int]:
    """Inclusive bounds: safe, and not always tight."""
    return index._bounds if isinstance(index, Expression) else (index, index)


def largest(index: Index) -> int:
    return bounds(index)[1]


def likely(dimension: Dimension) -> int:
    """The size in a likely run, for pricing. It is at least 1, so that prices can be divided by it."""
    if isinstance(dimension, int):
        return max(dimension, 1)
    free = (leaf for leaf in leaves(dimension) if isinstance(leaf, Symbol))
    return max(largest(substitute(dimension, {leaf: leaf.likely for leaf in free})), 1)


def size(index: Index) -> int:
    """How many atoms it takes to write the index out. Each level of nested remainders doubles that."""
    return index._size if isinstance(index, Expression) else 0


def magnitude(index: Index) -> int:
    """A bound on every number that evaluating the index meets. A remainder's two terms far outgrow their sum."""
    return index._magnitude if isinstance(index, Expression) else abs(index)


def lift(quotient: Quotient) -> int:
    """How many divisors to add to the numerator so that it is never negative."""
    return -(min(bounds(quotient.left)[0], 0) // max(bounds(quotient.right)[0], 1))


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def dot(left: Iterable[Index], right: Iterable[Index]) -> Index:
    return _collect([term for first, second in zip(left, right, strict=True) for term in terms(first * second)])


@overload
def ceiling_divide(numerator: int, divisor: int) -> int: ...
@overload
def ceiling_divide(numerator: Index, divisor: Index) -> Index: ...
def ceiling_divide(numerator: Index, divisor: Index) -> Index:
    return (numerator + divisor - 1) // divisor


@overload
def round_up(size: int, unit: int) -> int: ...
@overload
def round_up(size: Index, unit: Index) -> Index: ...
def round_up(size: Index, unit: Index) -> Index:
    return ceiling_divide(size, unit) * unit


def at_most(left: Index, right: Index) -> bool:
    """Whether `left <= right` can be proved."""
    difference = left - right
    if isinstance(difference, Expression) and all(isinstance(leaf, Symbol) for leaf in leaves(difference)):
        return _is_never_positive(difference)
    return _bounds_settle(difference)


def minimum(left: Index, right: Index) -> Index:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else of(Minimum(left, right))


def maximum(left: Index, right: Index) -> Index:
    return -minimum(-left, -right)


def clamp(index: Index, low: Index, high: Index) -> Index:
    """`high` wins if it is below `low`, as it is for an axis that is empty in this run."""
    if at_most(index, high) and at_most(low, high):
        return maximum(index, low)
    return minimum(maximum(index, low), high)


def substitute(index: Index, values: Mapping[Symbol | Variable, Index]) -> Index:
    if leaves(index).isdisjoint(values):
        return index

    def replace(atom: Atom) -> Index:
        if isinstance(atom, Symbol | Variable):
            return values.get(atom, of(atom))
        left, right = substitute(atom.left, values), substitute(atom.right, values)
        return left // right if isinstance(atom, Quotient) else minimum(left, right)

    return _collect(
        term for monomial, factor in terms(index) for term in terms(product(map(replace, monomial)) * factor)
    )


def stride(index: Index, along: Index) -> Index | None:
    """How far `index` moves for each step of the variable `along`; None if its steps are uneven."""
    moving = leaves(along)
    steps = []
    for monomial, factor in terms(index):
        others = tuple(atom for atom in monomial if atom not in moving)
        if len(monomial) - len(others) > 1 or any(leaves(of(atom)) & moving for atom in others):
            return None
        if len(others) < len(monomial):
            steps.append((others, factor))
    return _collect(steps)


def render(index: Index, name_of: Callable[[Symbol | Variable], str], divide: str, least: str) -> str:
    """Spell an index in another language, given its functions for floor division and the minimum."""

    def spell(atom: Atom) -> str:
        if isinstance(atom, Symbol | Variable):
            return name_of(atom)
        left, right = (render(side, name_of, divide, least) for side in (atom.left, atom.right))
        return f"{divide if isinstance(atom, Quotient) else least}({left}, {right})"

    products = (" * ".join((str(factor), *map(spell, monomial))) for monomial, factor in terms(index))
    return " + ".join(products) or "0"


def dense_strides(shape: Sequence[Dimension]) -> tuple[Index, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(subscripts: Sequence[Index], shape: Sequence[Dimension]) -> Index:
    """The row-major position of an element."""
    return dot(subscripts, dense_strides(shape))


def unravel(position: Index, shape: Sequence[Dimension]) -> tuple[Index, ...]:
    """The subscripts of a row-major position, which must lie within the shape."""
    subscripts: list[Index] = []
    above: Index = 0
    for extent, step in zip(shape, dense_strides(shape), strict=True):
        if extent == 1:
            subscripts.append(0)
        else:
            here = position // step
            subscripts.append(here - above * extent)
            above = here
    return tuple(subscripts)


def _collect(summands: Iterable[tuple[Monomial, int]]) -> Index:
    factors: dict[Monomial, int] = {}
    for monomial, factor in summands:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (not term[0], *map(str, term[0])))
    elif not kept or not kept[0][0]:
        return factors.get((), 0)
    return Expression(tuple(kept))


def _bounds_settle(difference: Index) -> bool:
    """Whether `difference <= 0` follows from the bounds of its parts."""
    if largest(difference) <= 0:
        return True
    for monomial, factor in terms(difference):
        if factor > 0 and len(monomial) == 1 and isinstance(least := monomial[0], Minimum):
            return any(_bounds_settle(difference + factor * (side - of(least))) for side in (least.left, least.right))
    # Intervals forget that a variable stays under a symbolic extent; put that extent in its place.
    replaced = _collect(
        term
        for monomial, factor in terms(difference)
        for term in (terms(_greatest(monomial) * factor) if factor > 0 else ((monomial, factor),))
    )
    return largest(replaced) <= 0


@lru_cache(maxsize=4096)
def _is_never_positive(dimension: Dimension) -> bool:
    """Halves the symbols' ranges until each piece is settled. Within a narrow one, every minimum has a winner."""
    pending = [dimension]
    for _ in range(MOST_PROOF_STEPS):
        piece = pending.pop()
        if not _bounds_settle(piece) and not _holds_without_quotients(piece):
            free = symbols(piece)
            corners = itertools.product(*((leaf.low, leaf.high) for leaf in free))
            if any(largest(substitute(piece, dict(zip(free, corner, strict=True)))) > 0 for corner in corners):
                return False
            if (table := tabulate(piece, MOST_ENUMERATED)) is None:
                widest = max(free, key=lambda leaf: leaf.high - leaf.low)
                middle = (widest.low + widest.high) // 2
                for low, high in ((middle + 1, widest.high), (widest.low, middle)):
                    pending.append(substitute(piece, {widest: symbol(widest.name, low, high)}))
            elif table.max() > 0:
                return False
        if not pending:
            return True
    return False


def _holds_without_quotients(dimension: Dimension) -> bool:
    """Whether `dimension <= 0` follows from `x - d < d * (x // d) <= x`, which intervals forget."""
    for monomial, factor in terms(dimension):
        match monomial:
            case (Quotient(numerator, int(divisor)) as quotient,):
                bound = numerator if factor > 0 else numerator - (divisor - 1)
                # An integer is at most 0 if d times it is under d.
                scaled = (dimension - factor * of(quotient)) * divisor + factor * bound - (divisor - 1)
                return _bounds_settle(scaled) or _holds_without_quotients(scaled)
    return False


def _greatest(monomial: Monomial) -> Index:
    """With each variable at its last value, if no factor can be negative."""
    if not any(isinstance(atom, Variable) for atom in monomial) or any(_atom_bounds(atom)[0] < 0 for atom in monomial):
        return Expression(((monomial, 1),)) if monomial else 1
    return product(atom.extent - 1 if isinstance(atom, Variable) else of(atom) for atom in monomial)


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    if isinstance(atom, Variable):
        return 0, largest(atom.extent) - 1
    left, right = bounds(atom.left), bounds(atom.right)
    if isinstance(atom, Minimum):
        return min(left[0], right[0]), min(left[1], right[1])
    corners = [numerator // max(divisor, 1) for numerator in left for divisor in right]
    return min(corners), max(corners)


def _split(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`whole` and `rest` such that `index == whole * divisor + rest`, taking out each term that divides."""
    if len(terms(divisor)) != 1:
        return _split_by_sum(index, divisor)
    ((atoms, scale),) = terms(divisor)
    whole, rest = [], []
    for monomial, factor in terms(index):
        if not monomial and not atoms:
            whole.append((monomial, factor // scale))
            rest.append((monomial, factor % scale))
        elif factor % scale == 0 and all(monomial.count(atom) >= atoms.count(atom) for atom in atoms):
            remaining = list(monomial)
            for atom in atoms:
                remaining.remove(atom)
            whole.append((tuple(remaining), factor // scale))
        else:
            rest.append((monomial, factor))
    return _collect(whole), _collect(rest)


def _split_by_sum(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Long division by a sum such as `tokens + 1`. It is kept only if it settles the quotient."""
    leading = _collect(sorted(terms(divisor), key=lambda term: len(term[0]))[-1:])
    whole: Index = 0
    rest = index
    for _ in terms(index) if leading != 0 else ():
        step = _split(rest, leading)[0]
        whole, rest = whole + step, rest - step * divisor
        if rest == 0 or _is_below(rest, divisor):
            return whole, rest
        if step == 0:
            break
    return 0, index


@lru_cache(maxsize=4096, typed=True)
def _divide(numerator: Index, divisor: Index) -> Index:
    whole, rest = _split(numerator, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return whole
    # (g * a + b) // (g * d) is a // d when 0 <= b < g. This is what frees a vector's lane from a division.
    scale = math.gcd(*(factor for _, factor in terms(divisor)))
    for common in sorted({math.gcd(scale, factor) for _, factor in terms(rest)} - {1}, reverse=True):
        coarse, fine = _split(rest, common)
        if _is_below(fine, common):
            return whole + coarse // _collect((atoms, factor // common) for atoms, factor in terms(divisor))
    match terms(rest):
        case (((Quotient(inner, first),), 1),):
            return whole + inner // (first * divisor)
    quotient = Quotient(rest, divisor)
    low, high = _atom_bounds(quotient)
    return whole + (low if low == high else of(quotient))


def _is_below(index: Index, limit: Index) -> bool:
    return bounds(index)[0] >= 0 and at_most(index + 1, limit)
