"""Whether a pipeline's tiles can stay in the registers of a warp, as `fragments` keeps them.

They can if each operation touches only those elements of tiles that lie at its own row and column, since the same lane
then holds them all.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.graph import Value
from sketchfuse.ir.ops.components.conditional_reads import Lookup
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import DType

from ..kernels import tilings
from ..kernels.accesses import reads, writes
from ..tile import operations as tile
from ..tile.operations import Axis, Formula
from .tensor_cores import FRAGMENT


def check_lane_locality(grid: tile.Grid) -> Verdict:
    operations = list(tile.operations(grid.body))
    rows = next(tile.volume(operation.rows) for operation in operations if isinstance(operation, tile.Dot))
    if all(_is_local(operation, rows) for operation in operations):
        return ACCEPTED
    return Verdict(tilings.RULE, "its stages do not all keep to the same rows, so tiles cannot stay in registers")


def row_and_column_axes(axes: Sequence[Axis], rows: int) -> tuple[tuple[Axis, ...], Axis | None]:
    """A map's axes, given how many rows a tile has. A map over the rows alone has no columns."""
    if tile.volume(axes) == rows:
        return tuple(axes), None
    columns = next((axis for axis in reversed(axes) if axis.range.most > 1), None)
    return tuple(axis for axis in axes if axis is not columns), columns


def _is_local(operation: tile.Operation, rows: int) -> bool:
    """`rows` is how many a tile has."""
    match operation:
        case tile.Map(axes=axes):
            return _Matrix(rows, *row_and_column_axes(axes, rows)).holds_map(operation)
        case tile.Reduce(axes=axes, over=(over,), formula=formula, operand=operand):
            return (
                operation.result.dtype == DType.F32
                and _Matrix(rows, axes, None).holds_map(operation.epilogue)
                and _Matrix(rows, axes, over).holds(formula, [(operand, formula.placement.at[operand])])
            )
        case tile.Dot(rows=axes, formula=formula, left=left, epilogues=(epilogue,)):
            return (
                not _is_right_from_tiles(operation)
                and _Matrix(rows, axes, operation.columns).holds_map(epilogue)
                and _Matrix(rows, axes, operation.depth).holds(formula, [(left.value, left.at)])
            )
    return False


def _is_right_from_tiles(dot: tile.Dot) -> bool:
    """Every warp needs all of a right operand, so that must come from memory."""
    if not isinstance(dot.right, tile.Read):
        return False
    sources = (dot.right.value, *dot.formula.sketch.part([dot.right.value]).inputs)
    return not dot.formula.held.keys().isdisjoint(sources)


@dataclass(frozen=True)
class _Matrix:
    """The box over which a formula is computed."""

    rows: int
    """How many it must have."""
    row_axes: tuple[Axis, ...]
    columns: Axis | None

    def holds_map(self, operation: tile.Map) -> bool:
        return self.holds(operation.formula, operation.results, operation.stores)

    def holds(
        self, formula: Formula, results: Sequence[tuple[Value, Subscripts]], stores: Iterable[tile.Element] = ()
    ) -> bool:
        """Whether each access to a tile is to the element in hand, or to the one element of its row."""
        columns = self.columns
        if _moves_held_elements(formula) or tile.volume(self.row_axes) != self.rows:
            return False
        if columns and not (columns.range.most > 1 and columns.is_aligned(FRAGMENT)):
            return False
        row = index.ravel(
            [axis.position - axis.range.start for axis in self.row_axes], [axis.range.most for axis in self.row_axes]
        )
        allowed = {(self._simplified(row), self.rows)}
        if columns:
            place = row * columns.range.most + columns.position - columns.range.start
            allowed.add((self._simplified(place), self.rows * columns.range.most))
        accesses = reads(formula, results, {}) + writes([store for store in stores if not store.tile.tensor], {})
        return all((self._simplified(access.address), access.size) in allowed for access in accesses if access.size)

    def _simplified(self, address: index.Index) -> index.Index:
        """With each axis that has one position fixed at that."""
        single = (axis for axis in self.row_axes if axis.range.most == 1)
        return index.substitute(address, {axis.variable: axis.range.start for axis in single})


def _moves_held_elements(formula: Formula) -> bool:
    from_tiles = {*formula.held, *formula.sketch.downstream(formula.held)}
    conditional = (node for node in formula.sketch.nodes if isinstance(node.operator, ops.Pad | Lookup))
    return any(node.inputs[0] in from_tiles for node in conditional)
