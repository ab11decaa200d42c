"""Keeps a pipeline from moving its tensors element by element, where they lie across its lanes."""

from collections.abc import Iterator
from dataclasses import replace

from sketchfuse.ir import index
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.placement import Placement
from sketchfuse.ir.index import Index, Variable

from ..kernels.accesses import Views, addresses, lane_cost, reads, turn_cost, writes
from ..kernels.nest import TURNED_BLOCK, turned_run
from ..tile import operations as tile
from ..tile.operations import Axis, Dot, Element, Formula, Lanes, Map, Place, Read, Statement, Tile

MOST_STAGED = 1 << 16
"""Elements."""


def turned(operation: Map, views: Views, lanes: int) -> Map | None:
    """The map with its lanes along one axis for reading and another for writing, if that is cheaper."""
    formula, stores = operation.formula, operation.stores
    if not set(formula.tiles).isdisjoint(store.tile for store in stores):
        return None  # Squares may overlap, and an update must not be made twice.
    read = reads(formula, operation.results, views)
    written, operations = writes(stores, views), len(formula.sketch.nodes) + 1

    def strides(axis: Axis, touched: list[Index]) -> list[Index | None]:
        return [index.stride(address, axis.position) for address in touched]

    def plain(axis: Axis) -> float:
        return lane_cost(axis.range.likely, strides(axis, addresses(read + written)), lanes, operations)

    def turning(axis: Axis) -> float:
        return turn_cost(axis.range.likely, strides(axis, addresses(read)), len(stores), lanes, operations)

    long = [axis for axis in operation.axes if axis.range.likely >= lanes]
    across = next((axis for axis in long if set(strides(axis, addresses(written))) == {1}), None)
    along = min((axis for axis in long if axis is not across), key=turning, default=None)
    if across is None or along is None or turning(along) >= min(map(plain, operation.axes)):
        return None
    width = turned_run(along.range.stop - along.range.start, TURNED_BLOCK, lanes)
    return replace(operation, lanes=Lanes(along.variable, width, turned_to=across.variable))


def with_turned_operands(body: tuple[Statement, ...], views: Views, lanes: int, pitch: int) -> tuple[Statement, ...]:
    """Puts a map before each `dot`, for whatever that would otherwise gather along its columns."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, tile.For):
            inner = with_turned_operands(statement.body, views, lanes, pitch)
            written = set(tile.tiles_written_in(inner))
            added = (step for step in inner if step not in statement.body)
            hoisted = [step for step in added if _is_fixed(step, statement.counter, written)]
            result += [*hoisted, replace(statement, body=tuple(step for step in inner if step not in hoisted))]
        elif isinstance(statement, Dot) and len(statement.rows) == len(statement.epilogues) == 1:
            result += _staged(statement, views, lanes, pitch)
        else:
            result.append(statement)
    return tuple(result)


def _is_fixed(statement: Statement, turn: Index, written: set[Tile]) -> bool:
    """Whether it is a map that does the same at every turn."""
    if not isinstance(statement, Map) or not written.isdisjoint(statement.formula.tiles):
        return False
    return all(index.leaves(start).isdisjoint(tile.variables_in(turn)) for start in statement.stores[0].tile.origin)


def _staged(dot: Dot, views: Views, lanes: int, pitch: int) -> Iterator[Statement]:
    """Copies of its right operand and of its epilogue's inputs, where those need turning, and then the `dot`."""
    formula, right, (epilogue,) = dot.formula, dot.right, dot.epilogues
    if isinstance(right, Read) and right.value not in dot.formula.sketch.part([dot.left.value]).readers:
        copy = _copy(formula, right, dot.depth, dot.columns, views, lanes, pitch)
        if copy and right.value is not dot.left.value:
            yield copy
            rest = formula.sketch.part([dot.left.value])
            held = {value: own for value, own in formula.held.items() if value in (*rest.inputs, dot.left.value)}
            formula = Formula(rest, held={**held, right.value: copy.stores[0].tile})
    after = epilogue.formula
    pulled = list(placement.pulls(after.sketch, epilogue.results))
    for value, at in pulled:
        is_stored = value in after.sketch.inputs and value in views and value not in after.held
        if is_stored and value not in after.placement.at and sum(other is value for other, _ in pulled) == 1:
            source = Formula.reading({})
            if copy := _copy(source, Read(value, at), dot.rows[0], epilogue.axes[-1], views, lanes, pitch):
                yield copy
                after = replace(after, held={**after.held, value: copy.stores[0].tile})
    yield replace(dot, formula=formula, epilogues=(replace(epilogue, formula=after),))


def _copy(formula: Formula, read: Read, down: Axis, columns: Axis, views: Views, lanes: int, pitch: int) -> Map | None:
    """Stages a value with its columns side by side. None unless that turns it."""
    room = index.round_up(columns.range.most, pitch)
    steps = {columns.variable: 1, down.variable: room}
    starts: dict[index.Symbol | Variable, Index] = {axis.variable: axis.range.start for axis in (down, columns)}
    strides, extents = [], []
    for subscript in read.at:
        moving = [axis for axis in (down, columns) if axis.variable in index.leaves(subscript)]
        if len(moving) > 1 or any(index.stride(subscript, axis.position) != 1 for axis in moving):
            return None
        strides.append(steps[moving[0].variable] if moving else 0)
        extents.append(moving[0].range.most if moving else 1)
    if sorted(filter(None, strides)) != sorted(steps.values()) or room * down.range.most > MOST_STAGED:
        return None
    origin = tuple(index.substitute(subscript, starts) for subscript in read.at)
    name, dtype = f"{read.value.name}.turned", read.value.dtype.arithmetic
    staged = Tile(name, dtype, tuple(extents), Place.SCRATCH, tuple(strides), origin, padded=room)
    part = formula.sketch.part([read.value])
    held = {value: own for value, own in formula.held.items() if value in (*part.inputs, read.value)}
    source = Formula(part, Placement({read.value: read.at}, frozenset()), held)
    return turned(Map((columns, down), source, (Element(read.value, staged, read.at),)), views, lanes)
