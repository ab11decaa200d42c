"""The loops over a sketch that has one domain: as few as possible, and each even in every address."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.tiling import Range, blocks
from sketchfuse.ir.index import Dimension, Index, Variable
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import Shape

from ..tile.operations import Axis, Element, Formula, Lanes, Tile
from ..view import first_step
from .accesses import Access, Views, addresses, lane_cost, reads, turn_cost, writes

TURNED_BLOCK = 256
"""The side of what one point transposes, so that both its reads and its writes are runs of several cache lines."""


@dataclass(frozen=True)
class Loop:
    """Runs over one or more variables that are contiguous in every access, the outermost first."""

    variables: tuple[Variable, ...]
    is_reduced: bool
    strides: tuple[Index | None, ...]
    """For each access; None where it moves unevenly."""

    @property
    def extent(self) -> Dimension:
        return index.product(variable.extent for variable in self.variables)


@dataclass(frozen=True)
class Nest:
    at: Subscripts
    loops: tuple[Loop, ...]
    """Outermost in memory first."""
    accesses: tuple[Access, ...]
    """The largest tensor's first."""
    stores: frozenset[int]
    """Which of those write."""

    @property
    def largest(self) -> list[int]:
        """Which accesses are of the largest size."""
        return [number for number, access in enumerate(self.accesses) if access.size == self.accesses[0].size]

    def joined(self, inner: Loop, counted: Collection[int], may_join: Callable[[Loop], bool]) -> tuple[Nest, Loop]:
        """Merges a loop with those that continue it in the `counted` accesses. The others then move unevenly."""
        loops = list(self.loops)
        for outer in reversed(self.loops):
            steps = [None if step is None else step * inner.extent for step in inner.strides]
            even = [step is not None and step == own for step, own in zip(steps, outer.strides, strict=True)]
            if outer is not inner and may_join(outer) and all(even[number] for number in counted):
                strides = tuple(step if is_even else None for step, is_even in zip(inner.strides, even, strict=True))
                loops.remove(outer)
                place, inner = loops.index(inner), Loop(outer.variables + inner.variables, outer.is_reduced, strides)
                loops[place] = inner
        return replace(self, loops=tuple(loops)), inner

    def subscripts(self, positions: Mapping[Loop, Index]) -> Subscripts:
        """The domain's subscripts at these positions. A loop that is left out stands at 0."""
        values: dict[index.Symbol | Variable, Index] = {}
        for loop in self.loops:
            extents = [variable.extent for variable in loop.variables]
            values |= zip(loop.variables, index.unravel(positions.get(loop, 0), extents), strict=True)
        return tuple(index.substitute(subscript, values) for subscript in self.at)


@dataclass(frozen=True)
class Vectors:
    """How a target wants a nest cut into vectors."""

    lanes: int
    """Of one register, for choosing the loop."""
    width: Callable[[Dimension], int]
    """Of the vectors along a loop of this extent."""
    per_point: int = 1
    """How many of them a point of the grid takes."""
    operations: float = 1
    """For each element."""
    shuffles: bool = False
    """Whether lanes can be rearranged cheaply, so that vectors may be turned and folded."""


@dataclass(frozen=True)
class Sweep:
    """A nest as a grid. A point takes a block of the lane loop, unless that is reduced, and all the reduced loops."""

    counters: tuple[Index, ...]
    axes: tuple[Axis, ...]
    over: tuple[Axis, ...]
    lanes: Lanes | None
    at: Subscripts
    row_at: Subscripts
    """The same with the reduced loops at 0."""


@dataclass(frozen=True)
class _Choice:
    """One way to lay the lanes."""

    cost: float
    nest: Nest
    along: Loop
    turned_to: Loop | None = None
    folded: int = 1


@dataclass(frozen=True)
class _Block:
    """What one point takes of a loop."""

    name: str
    size: int
    least: int = 1
    """A shorter remainder would have to go element by element, so the last block takes it in."""

    def cut(self, extent: Dimension) -> tuple[Index, Range]:
        """As `blocks` does."""
        size = self.size
        if not isinstance(extent, int) or not 0 < extent % size < self.least or extent < size:
            return blocks(self.name, extent, size)
        count, rest = divmod(extent, size)
        counter = index.variable(self.name, count)
        is_last = (counter + 1) // count
        return counter, Range(counter * size, (counter + 1) * size + is_last * rest, size + rest)


def sweep(nest: Nest, vectors: Vectors, may_reduce_lanes: bool = True) -> Sweep:
    plain = (loop for loop in reversed(nest.loops) if may_reduce_lanes or not loop.is_reduced)
    choices = [_Choice(_cost(loop, vectors), nest, loop) for loop in plain]
    if vectors.shuffles:
        choices += (_folds if any(loop.is_reduced for loop in nest.loops) else _turns)(nest, vectors)
    best = min(choices, key=lambda choice: choice.cost, default=None)
    nest = best.nest if best else nest
    names = (f"{'k' if loop.is_reduced else 'i'}{number}" for number, loop in enumerate(nest.loops))
    variables = {loop: Variable(name, loop.extent) for name, loop in zip(names, nest.loops, strict=True)}
    positions: dict[Loop, Index] = {loop: index.of(variable) for loop, variable in variables.items()}
    lanes, blocked = _lanes_and_blocks(best, variables, vectors) if best else (None, {})
    counters, axes, over = [], [], []
    for loop, variable in variables.items():
        if loop.is_reduced:
            over.append(Axis.whole(variable.name, loop.extent))
        elif loop in blocked:
            counter, block = blocked[loop].cut(loop.extent)
            counters.append(counter)
            axes.append(Axis(variable, block))
        else:
            counters.append(positions[loop])
    row = {loop: position for loop, position in positions.items() if not loop.is_reduced}
    if best and best.folded > 1:
        row[best.along] = row[best.along] // best.folded * best.folded
    return Sweep(tuple(counters), tuple(axes), tuple(over), lanes, nest.subscripts(positions), nest.subscripts(row))


def _cost(loop: Loop, vectors: Vectors) -> float:
    return lane_cost(index.likely(loop.extent), loop.strides, vectors.lanes, vectors.operations)


def _lanes_and_blocks(
    choice: _Choice, variables: Mapping[Loop, Variable], vectors: Vectors
) -> tuple[Lanes, dict[Loop, _Block]]:
    """A point takes one position of any other loop that is not reduced."""
    along, across = choice.along, choice.turned_to
    width = min(vectors.width(along.extent), index.largest(along.extent))
    if across:
        lines = min(index.largest(across.extent), TURNED_BLOCK)
        run = turned_run(along.extent, min(max(width * vectors.per_point // lines, 1), TURNED_BLOCK), vectors.lanes)
        lanes = Lanes(variables[along], run, turned_to=variables[across])
        return lanes, {along: _Block("block", run, least=run), across: _Block("lines", lines, least=vectors.lanes)}
    width -= width % choice.folded
    lanes = Lanes(variables[along], width, folded=choice.folded)
    return lanes, {along: _Block("block", width * vectors.per_point)}


def turned_run(extent: Dimension, about: int, lanes: int) -> int:
    """Whole vectors, which nearly divide an extent. Where only a run knows that, one vector, so that a run fits."""
    if not isinstance(extent, int):
        return lanes
    runs = range(max(min(about, extent) // lanes, 1) * lanes, 0, -lanes)
    return min(runs, key=lambda run: index.ceiling_divide(extent, run) * (run + 2 * lanes))


def _turns(nest: Nest, vectors: Vectors) -> Iterator[_Choice]:
    """Writing along the loops in which the stores are contiguous, and reading along those too or along another."""
    inner = next((loop for loop in nest.loops if all(loop.strides[number] == 1 for number in nest.stores)), None)
    if inner is None:
        return
    joined, whole = nest.joined(inner, nest.largest, lambda _: True)
    if whole is not inner and isinstance(inner.extent, int):
        # A small tensor that kept the loops apart is spread over the lanes, one element for each run.
        pairs = list(zip(whole.strides, inner.strides, strict=True))
        strides = [stride for stride, own in pairs if stride is not None or own != 0]
        spreading = (len(pairs) - len(strides)) * 2 * (vectors.lanes / inner.extent + 1)
        cost = lane_cost(index.likely(whole.extent), strides, vectors.lanes, vectors.operations + spreading)
        if vectors.lanes % inner.extent == 0:
            yield _Choice(cost, joined, whole)
    for along in nest.loops:
        joined, across = nest.joined(inner, nest.stores, lambda loop: loop is not along)  # noqa: B023
        if along is not inner and min(index.likely(along.extent), index.likely(across.extent)) >= vectors.lanes:
            read = [stride for number, stride in enumerate(along.strides) if number not in nest.stores]
            cost = turn_cost(index.likely(along.extent), read, len(nest.stores), vectors.lanes, vectors.operations)
            yield _Choice(cost, joined, along, across)


def _folds(nest: Nest, vectors: Vectors) -> Iterator[_Choice]:
    """Where each row has a short run in memory and then the next row follows, one vector takes several rows' runs."""
    inner = nest.loops[-1]
    run, is_long = inner.extent, any(loop.is_reduced for loop in nest.loops[:-1])
    if not (is_long and inner.is_reduced and isinstance(run, int) and 2 * run <= vectors.width(run)):
        return
    joined, along = nest.joined(inner, nest.largest, lambda loop: not loop.is_reduced and isinstance(loop.extent, int))
    if along is not inner:
        # What a row has only one of is touched outside the reduced loops.
        strides = [stride for stride, own in zip(along.strides, inner.strides, strict=True) if own != 0]
        cost = lane_cost(index.likely(along.extent), strides, vectors.lanes, vectors.operations)
        yield _Choice(cost + (len(inner.strides) - len(strides)) / vectors.lanes, joined, along, folded=run)


def output_stores(sketch: Sketch, placed: placement.Placement) -> tuple[Element, ...]:
    return tuple(Element(value, Tile.stored(value), placed.at[value]) for value in sketch.outputs)


def domain_nest(sketch: Sketch, views: Views) -> Nest:
    """For a sketch with no root, or with only reductions or a scan."""
    shape = placement.anchor(sketch).shape
    at = placement.variables(shape)
    placed = placement.place(sketch, at)
    wanted = [(root.inputs[0], at) for root in sketch.roots] + [(value, placed.at[value]) for value in sketch.outputs]
    written, read = writes(output_stores(sketch, placed), views), reads(Formula(sketch), wanted, views)
    operator = sketch.roots[0].operator if sketch.roots else None
    if isinstance(operator, ops.CumulativeSum):
        axis = operator.axis % len(shape)
        return _nest(shape, written, read, [axis], whole=[axis])
    return _nest(shape, written, read, placement.reduced_axes(sketch) if operator else ())


def _nest(
    shape: Shape, written: list[Access], read: list[Access], reduced: Collection[int], whole: Collection[int] = ()
) -> Nest:
    """The addresses are in `placement.variables(shape)`. The `whole` axes are neither split nor merged."""
    at, accesses = placement.variables(shape), sorted(written + read, key=lambda access: -access.size)
    stores = frozenset(number for number, access in enumerate(accesses) if any(access is own for own in written))
    touched = addresses(accesses)
    while split := _find_split(touched, _variables(at[axis] for axis in whole)):
        at = tuple(index.substitute(subscript, split) for subscript in at)
        touched = [index.substitute(address, split) for address in touched]

    def steps(variable: Variable) -> list[int]:
        return [first_step(address, index.of(variable)) for address in touched]

    fixed, summed = (_variables(at[axis] for axis in axes) for axes in (whole, reduced))
    loops: list[Loop] = []
    for variable in sorted(_variables(at), key=steps, reverse=True):
        strides = tuple(index.stride(address, index.of(variable)) for address in touched)
        inner = Loop((variable,), variable in summed, strides)
        if loops and {variable, loops[-1].variables[0]}.isdisjoint(fixed) and _continues(loops[-1], inner):
            inner = Loop((*loops.pop().variables, variable), inner.is_reduced, inner.strides)
        loops.append(inner)
    return Nest(at, tuple(loops), tuple(accesses), stores)


def _variables(subscripts: Iterable[Index]) -> list[Variable]:
    leaves = (leaf for subscript in subscripts for leaf in sorted(index.leaves(subscript), key=str))
    return [leaf for leaf in leaves if isinstance(leaf, Variable)]


def _find_split(touched: Sequence[Index], fixed: Collection[Variable]) -> dict[index.Symbol | Variable, Index]:
    """A variable that some address divides, as two variables in which that address is even."""
    for address in touched:
        for monomial, _ in index.terms(address):
            for atom in monomial:
                if not isinstance(atom, index.Quotient):
                    continue
                for variable in _variables([atom.left]):
                    if index.of(variable) == atom.left and variable.extent % atom.right == 0 and variable not in fixed:
                        high = index.variable(f"{variable.name}.high", variable.extent // atom.right)
                        return {variable: high * atom.right + index.variable(f"{variable.name}.low", atom.right)}
    return {}


def _continues(outer: Loop, inner: Loop) -> bool:
    """Whether a step of the outer loop goes on, in every access, from where the inner one ends."""
    pairs = zip(outer.strides, inner.strides, strict=True)
    is_contiguous = all(short is not None and long == short * inner.extent for long, short in pairs)
    return outer.is_reduced == inner.is_reduced and is_contiguous
