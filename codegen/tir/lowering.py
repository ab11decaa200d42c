"""What lowering a grid to TIR means on every target. Each adds how its teams get through an operation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Generic, TypeAlias, TypeVar

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.placement import Placement
from sketchfuse.ir.fusion.tiling import Range
from sketchfuse.ir.index import Index, Symbol, Variable
from sketchfuse.ir.ops.components.index_maps import Subscripts

from ..tile import operations as tile
from ..tile.operations import Axis, Element, Formula, Tile
from .code import Expr
from .elements import Elements
from .function import Function
from .memory import Registers, StridedArray

AnyFunction = TypeVar("AnyFunction", bound=Function)
Cell: TypeAlias = tuple[Registers, Index]
"""One place in an array of registers."""


@dataclass(frozen=True)
class Point:
    """Where the code under construction is in the program: the values of its variables, and the elements in hand."""

    values: Mapping[Symbol | Variable, Index] = field(default_factory=dict)
    results: Mapping[Tile, Expr] = field(default_factory=dict)
    cells: Mapping[Tile, Cell] = field(default_factory=dict)
    """This point's elements of tiles that live in registers."""

    def at(self, variable: Variable, value: Index) -> Point:
        return replace(self, values={**self.values, variable: value})

    def with_result(self, result: Tile, element: Expr) -> Point:
        return replace(self, results={**self.results, result: element})

    def with_cells(self, cells: Mapping[Tile, Cell]) -> Point:
        return replace(self, cells={**self.cells, **cells})

    def index(self, subscript: Index) -> Index:
        return index.substitute(subscript, self.values)

    def subscripts(self, at: Subscripts) -> Subscripts:
        return tuple(map(self.index, at))

    def axis(self, axis: Axis) -> Axis:
        own = axis.range
        return Axis(axis.variable, Range(self.index(own.start), self.index(own.stop), own.most))


class Lowering(ABC, Generic[AnyFunction]):
    def __init__(self, function: AnyFunction) -> None:
        self.function, self.code = function, function.code
        self._arrays: dict[Tile, StridedArray] = {}

    @abstractmethod
    def allocate(self, target: Tile) -> StridedArray:
        """Memory for a tile that is not stored, addressed from its first element."""

    def array(self, target: Tile, point: Point) -> StridedArray:
        if target.tensor:
            return self.function.tensor(target.tensor)
        return self.memory_of(target).moved(point.subscripts(target.origin))

    def memory_of(self, target: Tile) -> StridedArray:
        if target not in self._arrays:
            self._arrays[target] = self.allocate(target)
        return self._arrays[target]

    def elements(self, formula: Formula, point: Point) -> Elements:
        held = {value: self.array(source, point) for value, source in formula.held.items()}
        given = {load.value: self._load(load, point) for load in formula.loads}
        return self.function.elements.within(formula.sketch, held, given)

    def evaluator(self, formula: Formula, point: Point) -> Callable[..., Expr]:
        """Gives a result of the formula at this point. Results share the work that they have in common."""
        elements, places = self.elements(formula, point), formula.placement
        # Most values lie at the same subscripts.
        here = {at: point.subscripts(at) for at in set(places.at.values()) if _is_bound(at, point)}
        placed = Placement({value: here[at] for value, at in places.at.items() if at in here}, places.forwards)
        return lambda value: elements.placed(value, placed)

    def compute(self, operation: tile.Map, point: Point, stores: Iterable[Element] | None = None) -> None:
        """One element, or one vector, of a map. All is read before anything is written."""
        evaluate = self.evaluator(operation.formula, point)
        chosen = operation.stores if stores is None else tuple(stores)
        for store, element in [(store, evaluate(store.value)) for store in chosen]:
            self.store(store, point, element)

    def store(self, store: Element, point: Point, element: Expr) -> None:
        if store.tile in point.cells:
            registers, number = point.cells[store.tile]
            registers[number] = element
        else:
            self.array(store.tile, point).store(point.subscripts(store.at), element)

    @contextmanager
    def part(self, part: tile.Part, point: Point) -> Iterator[Point]:
        """A block that only the part's own points run. Gives the point with its counters."""
        code, position = self.code, point.index(part.position)
        extents = [counter.extent for counter in part.counters]
        with code.when(code.at_most((0, position), (position + 1, index.product(extents)))):
            places = index.unravel(code.in_range(position, index.product(extents)), extents)
            yield Point({**point.values, **dict(zip(part.counters, map(code.in_range, places, extents), strict=True))})

    def goes_on(self, skip: tile.Skip, point: Point) -> Expr:
        """Whether the rest of this turn must run."""
        return self.array(skip.flag, point).load() <= self.function.elements.constant(0, skip.flag.dtype)

    def scan(self, operation: tile.Scan, point: Point, width: int) -> None:
        """One row, or one vector of rows."""
        function, dtype = self.function, operation.result.dtype
        (along,) = operation.over or (Axis.whole("step", 1),)
        zero = function.elements.constant(0, dtype)
        block, earlier = (function.registers(name, dtype, lanes=width) for name in ("total", "earlier"))
        block[0] = earlier[0] = zero
        pairwise = function.pairwise_sum(block, along.range.most)

        def add_up_blocks() -> None:
            earlier[0] = zero
            pairwise.add_blocks_to(earlier)

        with self.code.loop("step", along.variable.extent) as step:
            here = point.at(along.variable, step)
            term = self.evaluator(operation.formula, here)(operation.operand)
            block[0] = function.elements.apply(ops.Add(), dtype, block[0], term)
            total = earlier[0] + block[0] if pairwise.is_long else block[0]
            self.compute(operation.epilogue, here.with_result(operation.result, total))
            pairwise.advance(after_block=add_up_blocks)

    def _load(self, load: Element, point: Point) -> Expr:
        if load.tile in point.results:
            return self.code.bind(point.results[load.tile])
        if load.tile in point.cells:
            registers, number = point.cells[load.tile]
            return self.code.bind(registers[number])
        return self.array(load.tile, point).load(*point.subscripts(load.at))


def _is_bound(at: Subscripts, point: Point) -> bool:
    return all(isinstance(leaf, Symbol) or leaf in point.values for subscript in at for leaf in index.leaves(subscript))
