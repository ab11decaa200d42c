"""Finds the loops that suit a kernel's accesses: as few as possible, and each even in every address."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.ops.components.index_maps import Generator, Subscripts
from sketchfuse.ir.types import Shape

from ..view import first_step

if TYPE_CHECKING:
    from ..tir.elements import Elements


@dataclass(frozen=True)
class Loop:
    """Runs over one or more variables that are contiguous in every access, the outermost first."""

    variables: tuple[index.Variable, ...]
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
        values: dict[index.Symbol | index.Variable, Index] = {}
        for loop in self.loops:
            extents = [variable.extent for variable in loop.variables]
            values |= zip(loop.variables, index.unravel(positions.get(loop, 0), extents), strict=True)
        return tuple(index.substitute(each, values) for each in self.at)


def spread(position: Index, loops: Sequence[Loop]) -> dict[Loop, Index]:
    """One flat position as a position in each loop."""
    return dict(zip(loops, index.unravel(position, [loop.extent for loop in loops]), strict=True))


def accesses(elements: Elements, wanted: Sequence[tuple[Value, Subscripts]]) -> list[Index]:
    """The addresses that computing these elements touches, the largest tensor's first.

    Subscripts that are tested against a border or used as numbers count too, as they also tie loops down.
    """
    sketch = elements.sketch
    found: list[tuple[int, Index]] = []
    for value, at in placement.pulls(sketch, wanted):
        node = sketch.producers.get(value)
        if value in sketch.inputs or (value in sketch.outputs and (value, at) in wanted):
            found.append((index.largest(value.type.elements), elements.tensor(value).address(at)))
        if node is not None and isinstance(node.operator, Generator):
            found.append((0, node.operator.element(at)))
        elif node is not None and isinstance(node.operator, ops.Pad):
            found += [
                (0, each) for each, old, new in zip(at, node.inputs[0].shape, value.shape, strict=True) if old != new
            ]
    return [address for _, address in sorted(found, key=lambda each: -each[0])]


def domain_nest(elements: Elements) -> Nest:
    """The loops over the domain of a sketch with no root, or with only reductions or a scan."""
    sketch = elements.sketch
    shape = placement.anchor(sketch).shape
    at = placement.variables(shape)
    placed = placement.place(sketch, at)
    wanted = [(root.inputs[0], at) for root in sketch.roots] + [(each, placed.at[each]) for each in sketch.outputs]
    operator = sketch.roots[0].operator if sketch.roots else None
    if isinstance(operator, ops.CumulativeSum):
        axis = operator.axis % len(shape)
        return nest(shape, accesses(elements, wanted), [axis], whole=[axis])
    return nest(shape, accesses(elements, wanted), placement.reduced_axes(sketch) if operator else ())


def nest(shape: Shape, addresses: Sequence[Index], reduced: Collection[int] = (), whole: Collection[int] = ()) -> Nest:
    """`addresses` are in `placement.variables(shape)`. The `whole` axes are neither split nor merged."""
    at = placement.variables(shape)
    while split := _find_split(addresses, _variables(at[axis] for axis in whole)):
        at = tuple(index.substitute(each, split) for each in at)
        addresses = [index.substitute(address, split) for address in addresses]

    def steps(variable: index.Variable) -> list[int]:
        return [first_step(address, index.of(variable)) for address in addresses]

    fixed, summed = (_variables(at[axis] for axis in axes) for axes in (whole, reduced))
    loops: list[Loop] = []
    for variable in sorted(_variables(at), key=steps, reverse=True):
        inner = Loop(
            (variable,), variable in summed, tuple(index.stride(each, index.of(variable)) for each in addresses)
        )
        if loops and {variable, loops[-1].variables[0]}.isdisjoint(fixed) and _continues(loops[-1], inner):
            inner = Loop((*loops.pop().variables, variable), inner.is_reduced, inner.strides)
        loops.append(inner)
    return Nest(at, tuple(loops))


def lane_cost(extent: Dimension, strides: Iterable[Index | None], lanes: int, operations: float) -> float:
    """Instructions per element with the lanes along a loop. An access that is not contiguous goes lane by lane."""
    count = index.largest(extent)
    filled = count / -(-count // lanes)
    return (operations + sum(1 if stride in (0, 1) else 1.5 * filled for stride in strides)) / filled


def best_lane_loop(loops: Sequence[Loop], lanes: int, operations: float) -> Loop | None:
    return min(reversed(loops), key=lambda loop: lane_cost(loop.extent, loop.strides, lanes, operations), default=None)


def _variables(subscripts: Iterable[Index]) -> list[index.Variable]:
    leaves = (leaf for each in subscripts for leaf in sorted(index.leaves(each), key=str))
    return [leaf for leaf in leaves if isinstance(leaf, index.Variable)]


def _find_split(
    addresses: Sequence[Index], fixed: Collection[index.Variable]
) -> dict[index.Symbol | index.Variable, Index]:
    """A variable that some address divides, as two variables in which that address is even."""
    for address in addresses:
        for monomial, _ in index.terms(address):
            for atom in monomial:
                if not isinstance(atom, index.Quotient) or not isinstance(atom.right, int):
                    continue
                for variable in _variables([atom.left]):
                    if index.of(variable) == atom.left and variable.extent % atom.right == 0 and variable not in fixed:
                        high = index.variable(f"{variable.name}.high", variable.extent // atom.right)
                        return {variable: high * atom.right + index.variable(f"{variable.name}.low", atom.right)}
    return {}


def _continues(outer: Loop, inner: Loop) -> bool:
    pairs = zip(outer.strides, inner.strides, strict=True)
    return outer.is_reduced == inner.is_reduced and all(b is not None and a == b * inner.extent for a, b in pairs)
