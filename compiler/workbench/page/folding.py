"""Finds the layers that a model repeats."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

LONGEST_LAYER = 64
FEWEST_HIDDEN = 4


class _Repeat(NamedTuple):
    """A layer of `period` items from `start` on, and the `hidden` items after it that repeat it."""

    start: int
    period: int
    hidden: int


def representatives(items: Sequence[Hashable]) -> list[int]:
    """For each item, the one that stands for it: its like in the first of several equal runs, or else itself."""
    result = list(range(len(items)))
    taken = [False] * len(items)
    best_first = sorted(_repeats(items), key=lambda repeat: (-repeat.hidden, repeat.period, repeat.start))
    for start, period, hidden in best_first:
        if not any(taken[start : start + period + hidden]):
            for offset in range(period + hidden):
                taken[start + offset], result[start + offset] = True, start + offset % period
    return result


def _repeats(items: Sequence[Hashable]) -> Iterator[_Repeat]:
    for period in range(1, LONGEST_LAYER + 1):
        matching = 0
        for start in reversed(range(len(items) - period)):
            matching = matching + 1 if items[start] == items[start + period] else 0
            if (hidden := matching // period * period) >= FEWEST_HIDDEN:
                yield _Repeat(start, period, hidden)
