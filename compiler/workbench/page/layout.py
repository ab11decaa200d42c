"""Lays out a graph with no cycles in rows, from the top down.

A line that passes rows runs straight down a lane of its own, which all such lines from one box share. So it has two
bends however long it is, and the drawing grows only in step with the graph.
"""

from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter

Point = tuple[float, float]
Edge = tuple[int, int]

_CELLS = 5
"""A box is one column wide, and a lane one cell."""
_FARTHEST_SEARCH = 40 * _CELLS


def lay_out(boxes: int, edges: Iterable[Edge]) -> tuple[list[Point], dict[Edge, list[Point]]]:
    """Where each box stands, in columns and rows, and the bends of each edge."""
    sources: list[list[int]] = [[] for _ in range(boxes)]
    readers: list[list[int]] = [[] for _ in range(boxes)]
    for source, reader in edges:
        sources[reader].append(source)
        readers[source].append(reader)
    rows = _rows(sources, readers)
    cells, lanes = _cells(rows, sources, readers)
    left = min((*cells.values(), *lanes.values()), default=0)

    def point(cell: int, row: int) -> Point:
        return (cell - left) / _CELLS, row

    routes = {
        (source, reader): [
            point(lanes[source], row)
            for row in sorted({rows[source] + 1, rows[reader] - 1})
            if rows[source] < row < rows[reader]
        ]
        for source in range(boxes)
        for reader in readers[source]
    }
    return [point(cells[box], rows[box]) for box in range(boxes)], routes


def _rows(sources: Sequence[Sequence[int]], readers: Sequence[Sequence[int]]) -> list[int]:
    """Each box stands below all that it reads, or just above its first reader if it reads nothing."""
    order = list(TopologicalSorter(dict(enumerate(sources))).static_order())
    rows = [0] * len(sources)
    for box in order:
        rows[box] = max((rows[source] + 1 for source in sources[box]), default=0)
    for box in order:
        if not sources[box] and readers[box]:
            rows[box] = min(rows[reader] for reader in readers[box]) - 1
    return rows


def _cells(
    rows: Sequence[int], sources: Sequence[Sequence[int]], readers: Sequence[Sequence[int]]
) -> tuple[dict[int, int], dict[int, int]]:
    """The middle cell of each box, and the lane of each that has one. Each takes the free place nearest its sources."""
    by_row: list[list[int]] = [[] for _ in range(max(rows, default=-1) + 1)]
    for box, row in enumerate(rows):
        by_row[row].append(box)
    last_read = [max((rows[reader] for reader in its_readers), default=0) for its_readers in readers]
    cells: dict[int, int] = {}
    lanes: dict[int, int] = {}
    passing: list[int] = []

    for row, boxes in enumerate(by_row):
        passing = [box for box in passing if last_read[box] > row]
        places = _Row(lanes[box] for box in passing)
        wanted = {}
        for box in boxes:
            above = [cells[source] for source in sources[box] if rows[source] == row - 1]
            if above:
                wanted[box] = min(above, key=abs)  # So that the trunk does not drift.
        for box in sorted(wanted, key=wanted.__getitem__):
            cells[box] = places.take(wanted[box], _CELLS)
        for box in by_row[row - 1] if row else ():
            if last_read[box] > row:
                lanes[box] = places.take(cells[box], 1)
                passing.append(box)
        # A box that reads nothing goes beside another operand of its reader.
        for box in boxes:
            if box not in wanted:
                others = (cells[other] for reader in readers[box] for other in sources[reader] if other in cells)
                cells[box] = places.take(next(others, 0), _CELLS)
    return cells, lanes


class _Row:
    def __init__(self, taken: Iterable[int]) -> None:
        self._taken = set(taken)
        self._last = max(self._taken, default=0)

    def take(self, wanted: int, width: int) -> int:
        """Takes free cells of this odd width, near the wanted one or else at the end, and gives their middle."""
        nearest_first = (wanted + side * distance for distance in range(_FARTHEST_SEARCH) for side in (1, -1))
        spans = (range(middle - width // 2, middle + width // 2 + 1) for middle in nearest_first)
        span = next(filter(self._taken.isdisjoint, spans), range(self._last + 1, self._last + 1 + width))
        self._taken.update(span)
        self._last = max(self._last, span[-1])
        return span[width // 2]
