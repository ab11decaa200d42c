"""Checks what lowering takes for granted in a tile program."""

from collections.abc import Iterable

from sketchfuse.ir.errors import CompilerBug
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index, Variable

from . import operations as tile
from .operations import Axis, Element, Formula, Place, Tile, TileProgram

Scope = frozenset[Variable]


def verify(program: TileProgram, sketch: Sketch, extras: Iterable[Value]) -> None:
    """`extras` are the kernel's packed and temporary tensors. Raises `CompilerBug`."""
    checker = _Checker({*sketch.inputs, *extras})
    for grid in program:
        checker.written.clear()
        checker.check_body(grid.body, frozenset((*grid.variables, *([grid.follows] if grid.follows else []))))
    for value in sketch.outputs:
        _require(value in checker.stored, f"nothing stores {value.name!r}")


class _Checker:
    def __init__(self, readable: set[Value]) -> None:
        self.readable = readable
        self.stored: set[Value] = set()
        self.written: set[Tile] = set()

    def check_body(self, body: tuple[tile.Statement, ...], scope: Scope) -> None:
        for statement in body:
            if isinstance(statement, tile.For):
                self.written.update(carried.tile for carried in statement.carried)
                self.check_body(statement.body, scope | tile.variables_in(statement.counter))
            elif isinstance(statement, tile.Shift):
                _require(statement.tile.place is Place.SCRATCH, f"{statement.tile.name} is shifted outside scratch")
                _require_bound([statement.count], scope)
            elif isinstance(statement, tile.Skip):
                _require(statement.flag in self.written, f"{statement.flag.name} is read before it is written")
            elif isinstance(statement, tile.Part):
                _require_bound([statement.position], scope)
                self._check_map(statement.map, scope | set(statement.counters))
            elif isinstance(statement, tile.Map):
                self._check_map(statement, scope)
            else:
                self._check_root(statement, scope)

    def _check_root(self, operation: tile.Root, scope: Scope) -> None:
        match operation:
            case tile.Reduce() | tile.Scan():
                inner = _extend(scope, (*operation.axes, *operation.over))
                _require_bound(operation.formula.placement.at[operation.operand], inner)
                _require_lanes(operation.lanes, inner - scope)
                operands = [operation.operand]
            case tile.Dot():
                inner = _extend(scope, (*operation.rows, operation.columns, operation.depth))
                reads = [read for read in (operation.left, operation.right) if isinstance(read, tile.Read)]
                for read in reads:
                    _require(len(read.at) == read.value.rank, f"{read.value.name!r} is read with the wrong rank")
                    _require_bound(read.at, inner)
                if isinstance(operation.right, tile.Panels):
                    _require(operation.columns.is_aligned(operation.right.width), "columns start inside a panel")
                operands = [read.value for read in reads]
            case tile.Window():
                inner = _extend(scope, operation.axes)
                _require_bound(operation.at, inner)
                _require_lanes(operation.lanes, inner - scope)
                operands = [operation.stencil.operand]
            case tile.Transform():
                inner = _extend(scope, (operation.tiles, operation.channels))
                operands = [operation.operand] if operation.operand else []
        self._check_formula(operation.formula, operands, inner)
        if operation.result:
            for value in operands:
                is_widened = operation.result.dtype.is_float == value.dtype.is_float
                is_widened &= operation.result.dtype.size >= value.dtype.size
                _require(is_widened, f"{operation.result.name} cannot accumulate {value.dtype}")
            self.written.add(operation.result)
        for store in operation.keeps if isinstance(operation, tile.Reduce) else ():
            self._check_store(store, inner)
        for epilogue in tile.epilogues(operation):
            self._check_map(epilogue, scope)
        self.written.update(tile.tiles_written(operation))
        self.written -= {operation.result}

    def _check_map(self, operation: tile.Map, scope: Scope) -> None:
        inner = _extend(scope, operation.axes)
        _require_lanes(operation.lanes, inner - scope)
        self._check_formula(operation.formula, [store.value for store in operation.stores], inner)
        for store in operation.stores:
            _require_bound(operation.formula.placement.at[store.value], inner)
            self._check_store(store, inner)

    def _check_formula(self, formula: Formula, results: Iterable[Value], scope: Scope) -> None:
        _require(not formula.sketch.roots, "a formula holds a root")
        for load in formula.loads:
            _check_element(load, scope)
        for source in formula.tiles:
            _require(
                source in self.written or source.tensor in self.stored, f"{source.name} is read before it is written"
            )
            _require_bound(source.origin, scope)
        supplied = {*formula.held, *(load.value for load in formula.loads), *formula.sketch.producers}
        for value in (*formula.sketch.inputs, *results):
            is_known = value in supplied or value in self.readable or value.is_constant
            _require(is_known, f"{value.name!r} is neither stored nor in a tile")

    def _check_store(self, store: Element, scope: Scope) -> None:
        _check_element(store, scope)
        if store.tile.tensor is None:
            self.written.add(store.tile)
        else:
            self.stored.add(store.tile.tensor)


def _check_element(element: Element, scope: Scope) -> None:
    name, target = element.value.name, element.tile
    _require(element.value.dtype.arithmetic == target.dtype.arithmetic, f"{name!r} is not of {target.name}'s type")
    rank = len(target.extents if target.place is Place.STORED else target.origin)
    _require(len(element.at) == rank, f"{target.name} is addressed with the wrong rank")
    _require_bound((*element.at, *target.origin), scope)


def _extend(scope: Scope, axes: Iterable[Axis]) -> Scope:
    axes = tuple(axes)
    for axis in axes:
        _require(axis.variable not in scope, f"{axis.variable} is bound twice")
        _require_bound((axis.range.start, axis.range.stop), scope)
        length = axis.range.stop - axis.range.start
        _require(not isinstance(length, int) or length <= axis.range.most, f"{axis.variable} passes its bound")
    return scope | {axis.variable for axis in axes}


def _require_lanes(lanes: tile.Lanes | None, own: Scope) -> None:
    _require(lanes is None or lanes.variable in own, "vectors lie along an axis that the operation lacks")


def _require_bound(subscripts: Iterable[Index], scope: Scope) -> None:
    for subscript in subscripts:
        _require(tile.variables_in(subscript) <= scope, f"{subscript} uses a variable that nothing binds")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise CompilerBug(f"the tile program is invalid: {problem}")
