"""The loops over a sketch that has one domain: as few as possible, and each even in every address."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.tiling import blocks
from sketchfuse.ir.index import Dimension, Index, Variable
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import Shape

from ..tile.operations import Axis, Element, Formula, Lanes, Tile
from ..view import first_step
from .accesses import Views, addresses, lane_cost, reads, writes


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


def sweep(nest: Nest, vectors: Vectors, may_reduce_lanes: bool = True) -> Sweep:
    def cost(loop: Loop) -> float:
        return lane_cost(index.likely(loop.extent), loop.strides, vectors.lanes, vectors.operations)

    choices = [loop for loop in reversed(nest.loops) if may_reduce_lanes or not loop.is_reduced]
    lane_loop = min(choices, key=cost, default=None)
    counters, axes, over, lanes = [], [], [], None
    positions: dict[Loop, Index] = {}
    for number, loop in enumerate(nest.loops):
        variable = Variable(f"{'k' if loop.is_reduced else 'i'}{number}", loop.extent)
        positions[loop] = index.of(variable)
        if loop is lane_loop:
            lanes = Lanes(variable, min(vectors.width(loop.extent), index.largest(loop.extent)))
        if loop.is_reduced:
            over.append(Axis.whole(variable.name, loop.extent))
        elif lanes and loop is lane_loop:
            counter, block = blocks("block", loop.extent, lanes.width * vectors.per_point)
            counters.append(counter)
            axes.append(Axis(variable, block))
        else:
            counters.append(positions[loop])
    row = {loop: position for loop, position in positions.items() if not loop.is_reduced}
    return Sweep(tuple(counters), tuple(axes), tuple(over), lanes, nest.subscripts(positions), nest.subscripts(row))


def output_stores(sketch: Sketch, placed: placement.Placement) -> tuple[Element, ...]:
    return tuple(Element(value, Tile.stored(value), placed.at[value]) for value in sketch.outputs)


def domain_nest(sketch: Sketch, views: Views) -> Nest:
    """For a sketch with no root, or with only reductions or a scan."""
    shape = placement.anchor(sketch).shape
    at = placement.variables(shape)
    placed = placement.place(sketch, at)
    wanted = [(root.inputs[0], at) for root in sketch.roots] + [(value, placed.at[value]) for value in sketch.outputs]
    touched = addresses(writes(output_stores(sketch, placed), views) + reads(Formula(sketch), wanted, views))
    operator = sketch.roots[0].operator if sketch.roots else None
    if isinstance(operator, ops.CumulativeSum):
        axis = operator.axis % len(shape)
        return _nest(shape, touched, [axis], whole=[axis])
    return _nest(shape, touched, placement.reduced_axes(sketch) if operator else ())


def _nest(shape: Shape, touched: Sequence[Index], reduced: Collection[int], whole: Collection[int] = ()) -> Nest:
    """The addresses are in `placement.variables(shape)`. The `whole` axes are neither split nor merged."""
    at = placement.variables(shape)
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
    return Nest(at, tuple(loops))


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
    pairs = zip(outer.strides, inner.strides, strict=True)
    return outer.is_reduced == inner.is_reduced and all(b is not None and a == b * inner.extent for a, b in pairs)
