"""Finds the layers that a model repeats."""

from collections.abc import Hashable, Sequence

LONGEST_LAYER = 64
FEWEST_HIDDEN = 4


def representatives(items: Sequence[Hashable]) -> list[int]:
    """For each item, the one that stands for it: its like in the first of several equal runs, or else itself."""
    result = list(range(len(items)))
    taken = [False] * len(items)
    for hidden, period, start in sorted(_repeats(items), key=lambda found: (-found[0], *found[1:])):
        if not any(taken[start : start + period + hidden]):
            for offset in range(period + hidden):
                taken[start + offset], result[start + offset] = True, start + offset % period
    return result


def _repeats(items: Sequence[Hashable]) -> list[tuple[int, int, int]]:
    """How many items each fold would hide, the length of its layer, and where it starts."""
    found = []
    for period in range(1, LONGEST_LAYER + 1):
        matching = 0
        for start in reversed(range(len(items) - period)):
            matching = matching + 1 if items[start] == items[start + period] else 0
            if (hidden := matching // period * period) >= FEWEST_HIDDEN:
                found.append((hidden, period, start))
    return found
