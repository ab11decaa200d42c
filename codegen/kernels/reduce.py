"""Reductions over the same rows, alone or stitched into softmax and the normalisations.

A point of the grid takes one row, or one vector of rows. It passes over the row once for each reduction, and a last
time to store. Where rows are too few to occupy the machine they are *split*: each pass is then a launch, which
leaves a partial result for each part of a row, and later launches combine those in a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.placement import Placement
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.types import TensorType

from ..tile.operations import Axis, Element, Formula, Grid, Map, Place, Reduce, Statement, Tile, in_registers, volume
from .accesses import Views
from .map import one_map
from .nest import TURNED_BLOCK, Sweep, Vectors, domain_nest, output_stores, sweep
from .product import split_part
from .scalars import dense_element

MOST_SPLITS = 4096


@dataclass(frozen=True)
class RowPass:
    root: Node
    settles: tuple[Value, ...]
    """The values with one element for each row that can be computed after this pass."""

    @property
    def operator(self) -> ops.Reduce:
        assert isinstance(self.root.operator, ops.Reduce)
        return self.root.operator


def rows_and_length(sketch: Sketch) -> tuple[int, int]:
    """In a likely run."""
    (operand,), result = sketch.roots[0].inputs, sketch.roots[0].output
    rows = index.likely(result.type.elements)
    return rows, index.likely(operand.type.elements) // rows


def most_splits(sketch: Sketch) -> int:
    _, length = rows_and_length(sketch)
    return min(length, MOST_SPLITS)


def partial_types(sketch: Sketch, splits: int) -> tuple[TensorType, ...]:
    """What launches pass on: the parts of each reduction, and then what the last pass needs to know of each row."""
    if splits == 1:
        return ()
    parts = (TensorType(root.output.dtype.arithmetic, (splits, *root.output.shape)) for root in sketch.roots)
    _, given = _last_pass(sketch)
    return (*parts, *(TensorType(value.dtype.arithmetic, value.shape) for value in given))


def reduce_grids(
    sketch: Sketch,
    views: Views,
    vectors: Vectors,
    temporaries: Sequence[Value],
    most_kept_bytes: int = 0,
    needs_split: Callable[[Sweep], bool] = lambda _: True,
) -> tuple[Grid, ...]:
    """`temporaries` are of `partial_types`. An operand that is needed again is kept in scratch if a row of it fits."""
    partials, passed = temporaries[: len(sketch.roots)], temporaries[len(sketch.roots) :]
    last, given = _last_pass(sketch)
    loops, apart = sweep(domain_nest(sketch, views), vectors), None
    if passed and not (loops.lanes and loops.lanes.folded > 1):
        apart = _stores_apart(last, dict(zip(given, passed, strict=True)), views, vectors)
    if apart:
        others = (value for value in sketch.outputs if value not in last.outputs and value not in given)
        sketch, views = sketch.part((*others, *given)), {**views, **apart.views}
        loops = sweep(domain_nest(sketch, views), vectors)
    row = _Row(sketch, loops, copies=apart.copies if apart else {})
    is_split = partials and needs_split(loops)
    grids = _split_grids(row, partials) if is_split else [_whole_rows(row, most_kept_bytes)]
    return (*grids, apart.grid) if apart else tuple(grids)


def _whole_rows(row: _Row, most_kept_bytes: int) -> Grid:
    body: list[Statement] = [row.reduce(row_pass, most_kept_bytes) for row_pass in _passes(row.sketch)]
    return Grid(row.loops.counters, (*body, *row.store(_along_rows(row.sketch))))


def _split_grids(whole: _Row, partials: Sequence[Value]) -> Iterator[Grid]:
    sketch, loops = whole.sketch, whole.loops
    passes, along_rows = _passes(sketch), _along_rows(sketch)
    split = index.variable("split", partials[0].shape[0])
    part = replace(loops, over=_split(loops, split, index.largest(partials[0].shape[0])))
    for number in range(len(passes) + bool(along_rows)):
        row = _Row(sketch, part, stores_settled=False)
        body: list[Statement] = [
            row.combine(earlier, partial) for earlier, partial in zip(passes[:number], partials, strict=False)
        ]
        if number < len(passes):
            body.append(row.reduce_part(passes[number], partials[number], split))
        else:
            body += row.store(along_rows)
        yield Grid((*loops.counters, split), tuple(body))
    if len(along_rows) < len(sketch.outputs):
        yield Grid(loops.counters, tuple(map(whole.combine, passes, partials)))


def _along_rows(sketch: Sketch) -> list[Value]:
    """The outputs that have more than one element for each row."""
    settled = {value for row_pass in _passes(sketch) for value in row_pass.settles}
    return [value for value in sketch.outputs if value not in settled]


def _last_pass(sketch: Sketch) -> tuple[Sketch, list[Value]]:
    """What stores the outputs along the rows, and the values that it is given for each row."""
    settled = [value for row_pass in _passes(sketch) for value in row_pass.settles]
    last = sketch.part(_along_rows(sketch), settled)
    return last, [value for value in last.inputs if value in settled]


@dataclass(frozen=True)
class _Apart:
    """The last pass as a launch with loops of its own."""

    grid: Grid
    copies: Mapping[Value, tuple[Tile, ...]]
    """Where the values for each row are stored."""
    views: Views


def _stores_apart(last: Sketch, passed: Mapping[Value, Value], views: Views, vectors: Vectors) -> _Apart | None:
    """Only if the outputs lie across the rows, so that they are best written many rows at a time."""
    if len({value.shape for value in last.outputs}) > 1 or not vectors.shuffles:
        return None
    own = {value: views[temporary] for value, temporary in passed.items()}
    counters, stores = one_map(last, {**views, **own}, replace(vectors, per_point=TURNED_BLOCK**2))
    if not (stores.lanes and stores.lanes.turned_to):
        return None
    held = {value: Tile.stored(temporary) for value, temporary in passed.items()}
    copies = {value: (held[value], *([Tile.stored(value)] if value in views else [])) for value in passed}
    return _Apart(Grid(counters, (replace(stores, formula=replace(stores.formula, held=held)),)), copies, own)


class _Row:
    """Writes one point's operations, and remembers what they have left in tiles."""

    def __init__(
        self, sketch: Sketch, loops: Sweep, stores_settled: bool = True, copies: Mapping[Value, tuple[Tile, ...]] = {}
    ) -> None:
        """`copies` says where some outputs go, in place of their own tensors."""
        self.sketch, self.loops, self.stores_settled, self.copies = sketch, loops, stores_settled, copies
        self.placed, self.row_placed = (placement.place(sketch, at) for at in (loops.at, loops.row_at))
        self.loads: dict[Value, Element] = {}

    def reduce(self, row_pass: RowPass, most_kept_bytes: int) -> Reduce:
        (operand,) = row_pass.root.inputs
        reduce = self._reduce(row_pass)
        axes = (*self.loops.axes, *self.loops.over)
        is_needed = operand in self.sketch.outputs or len(self.sketch.readers[operand]) > 1
        takes_work = not all(map(is_floating, reduce.formula.sketch.nodes))
        if is_needed and takes_work and volume(axes) * operand.dtype.arithmetic.size <= most_kept_bytes:
            lanes = self.loops.lanes and self.loops.lanes.variable
            lanes_innermost = sorted(axes, key=lambda axis: axis.variable == lanes)
            self.loads[operand] = dense_element(operand, lanes_innermost, Place.SCRATCH)
            reduce = replace(reduce, keeps=(self.loads[operand],))
        return replace(reduce, epilogue=self._settle(row_pass, reduce.result))

    def reduce_part(self, row_pass: RowPass, partial: Value, split: Index) -> Reduce:
        reduce, result = self._reduce(row_pass), row_pass.root.output
        store = Element(result, Tile.stored(partial), (split, *self.row_placed.at[result]))
        return replace(reduce, epilogue=replace(reduce.epilogue, stores=(store,)))

    def combine(self, row_pass: RowPass, partial: Value) -> Reduce:
        result, parts = row_pass.root.output, Axis.whole("part", partial.shape[0])
        formula = Formula.reading({partial: (parts.position, *self.row_placed.at[result])})
        tile = in_registers(result.name, result.dtype, self.loops.axes)
        lanes = replace(self.loops.lanes, folded=1) if self.loops.lanes and self.loops.axes else None
        epilogue = self._settle(row_pass, tile)
        return Reduce(row_pass.operator, self.loops.axes, (parts,), formula, partial, tile, epilogue, lanes=lanes)

    def store(self, values: Sequence[Value]) -> list[Statement]:
        stores = tuple(store for store in output_stores(self.sketch, self.placed) if store.value in values)
        axes = (*self.loops.axes, *self.loops.over)
        lanes = self.loops.lanes and replace(self.loops.lanes, folded=1)
        return [Map(axes, self._formula(values, self.placed), stores, lanes)] if values else []

    def _reduce(self, row_pass: RowPass) -> Reduce:
        (operand,), result, loops = row_pass.root.inputs, row_pass.root.output, self.loops
        formula = self._formula([operand], replace(self.placed, at={**self.placed.at, operand: loops.at}))
        tile = in_registers(result.name, result.dtype, loops.axes)
        bare = Map(loops.axes, Formula(Sketch((), ()), self.row_placed, loads=(Element(result, tile, ()),)), ())
        return Reduce(row_pass.operator, loops.axes, loops.over, formula, operand, tile, bare, lanes=loops.lanes)

    def _settle(self, row_pass: RowPass, result: Tile) -> Map:
        sketch, settles = self.sketch, row_pass.settles
        stored = [
            replace(store, tile=target)
            for store in output_stores(sketch, self.row_placed)
            if store.value in settles
            for target in self.copies.get(store.value, [store.tile])
        ]
        needed = [
            dense_element(value, self.loops.axes, Place.REGISTERS)
            for value in settles
            if any(reader.output not in settles for reader in sketch.readers.get(value, ()))
        ]
        stores = (*needed, *(stored if self.stores_settled else ()))
        self.loads[row_pass.root.output] = Element(row_pass.root.output, result, ())
        formula = self._formula([store.value for store in stores], self.row_placed)
        del self.loads[row_pass.root.output]
        self.loads |= {element.value: element for element in needed}
        return Map(self.loops.axes, formula, stores)

    def _formula(self, results: Sequence[Value], placed: Placement) -> Formula:
        # A kept operand is one element for each point of the row. Read any other way, it is computed again.
        given = [value for value in self.loads if value in placed.forwards or self._is_in_step(value, results, placed)]
        part = self.sketch.part(results, given)
        loads = tuple(self.loads[value] for value in given if value in (*part.inputs, *results))
        return Formula(part, placed, loads=loads)

    def _is_in_step(self, kept: Value, results: Sequence[Value], placed: Placement) -> bool:
        """Whether the results read the kept value only at the element of the row that is in hand."""
        anywhere = placement.variables(placement.anchor(self.sketch).shape)
        general = placement.place(self.sketch, anywhere)
        wanted = [(value, general.at.get(value, anywhere)) for value in results]
        asked = {at for value, at in placement.pulls(self.sketch, wanted) if value is kept}
        return placed is not self.row_placed and asked == {anywhere}


def _passes(sketch: Sketch) -> list[RowPass]:
    passes = []
    for number, root in enumerate(sketch.roots):
        waiting = sketch.downstream(later.output for later in sketch.roots[number + 1 :])
        ready, rows = sketch.downstream([root.output]) - waiting, root.output.type.elements
        settles = tuple(value for value in sketch.producers if value in ready and value.type.elements == rows)
        passes.append(RowPass(root, settles))
    return passes


def _split(loops: Sweep, split: Index, splits: int) -> tuple[Axis, ...]:
    """Cuts the outermost reduced loop that is long enough, or else the longest."""

    def unit(axis: Axis) -> int:
        return loops.lanes.width if loops.lanes and loops.lanes.variable == axis.variable else 1

    def pieces(axis: Axis) -> int:
        return min(axis.range.likely // unit(axis), 4 * splits)

    if not loops.over:
        raise AssertionError("a row of one element is not split")
    chosen = max(loops.over, key=pieces)
    part = split_part(chosen, split, splits, unit(chosen))
    return tuple(part if axis is chosen else axis for axis in loops.over)
