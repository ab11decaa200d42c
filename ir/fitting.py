"""Finds the formula behind a table of sizes, so that arithmetic which the index algebra lacks can end in it."""

import math
from fractions import Fraction

import numpy as np

from . import index
from .index import Dimension
from .types import Array

LONGEST_TABLE = 1 << 22
_LONGEST_SIMPLIFIED = 1 << 18
"""The most entries that `simplified` tabulates. Past that it leaves the dimension as it is."""
_EXACT_IN_FLOAT64 = 1 << 53
_LARGEST_DIVISOR_BITS = 16
_LARGEST_ENTRY = 1 << 40
"""Times the largest divisor, it stays within int64."""


def argument_of(dimension: Dimension) -> Dimension:
    """The dimension without its constant term and common factor. A table over that has no gaps."""
    varying = [(monomial, factor) for monomial, factor in index.terms(dimension) if monomial]
    common = math.gcd(*(factor for _, factor in varying)) * (1 if varying[0][1] > 0 else -1)
    return index.Expression(tuple((monomial, factor // common) for monomial, factor in varying))


def table_of(dimension: Dimension) -> Array | None:
    """Its value for each value of its `argument_of`, or None if those are too many."""
    argument = argument_of(dimension)
    low, high = index.bounds(argument)
    if high - low >= LONGEST_TABLE or index.magnitude(dimension) >= _EXACT_IN_FLOAT64:
        return None
    factor = index.terms(dimension)[0][1] // index.terms(argument)[0][1]
    return np.arange(low, high + 1) * factor + index.largest(dimension - argument * factor)


def fitted(argument: Dimension, table: Array) -> Dimension | None:
    """`(a * argument + b) // d`, if that gives every entry of the table, which runs over the argument's bounds."""
    if not np.all((np.abs(table) < _LARGEST_ENTRY) & (table == np.floor(table))):
        return None
    values, steps = table.astype(np.int64), np.arange(len(table))
    centred = steps - steps.mean()
    slope = Fraction(float(centred @ (values - values[0]) / max(centred @ centred, 0.5)))
    for ratio in dict.fromkeys(slope.limit_denominator(1 << bits) for bits in range(_LARGEST_DIVISOR_BITS + 1)):
        residues = values * ratio.denominator - steps * ratio.numerator
        if residues.max() - residues.min() < ratio.denominator:
            from_first = argument - index.bounds(argument)[0]
            return (from_first * ratio.numerator + int(residues.max())) // ratio.denominator
    return None


def simplified(dimension: Dimension) -> Dimension:
    """An equal dimension that is no longer. Clamps and remainders often cancel in ways that only a table shows."""
    free = index.symbols(dimension)
    table = index.tabulate(dimension, _LONGEST_SIMPLIFIED) if len(free) == 1 and index.size(dimension) > 2 else None
    found = None if table is None else fitted(index.of(free[0]), table)
    return found if found is not None and index.size(found) < index.size(dimension) else dimension
