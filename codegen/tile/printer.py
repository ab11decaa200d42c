"""Tile programs as text, for people. Nothing reads it back."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass

from sketchfuse.ir import index
from sketchfuse.ir.fusion.tiling import count_of
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.printer import call_text, name_text

from . import operations as tile
from .operations import Axis, Element, Formula, Place, Tile, TileProgram

INDENT = "  "


def program_text(program: TileProgram) -> str:
    return "".join(f"{line}\n" for grid in program for line in _grid(grid))


def _grid(grid: tile.Grid) -> Iterator[str]:
    counters = ", ".join(f"{variable} < {_index(variable.extent)}" for variable in grid.variables)
    yield f"grid {counters}".rstrip() + f":{_notes(grid.config)}"
    tiles = tile.tiles_written_in(grid.body)
    yield from _indented(_declaration(target) for target in tiles if target.place is not Place.STORED)
    yield from _indented(_body(grid.body))


def _declaration(target: Tile) -> str:
    origin = f" from {_subscripts(target.origin)}" if any(subscript != 0 for subscript in target.origin) else ""
    return f"tile {_typed(target)} in {target.place.value}{origin}"


def _body(body: tuple[tile.Statement, ...]) -> Iterator[str]:
    for statement in body:
        match statement:
            case tile.For(counter, inner, carried):
                values = ", ".join(f"{name_text(value.tile.name)} = {value.initial:g}" for value in carried)
                turns = f"{counter} < {_index(count_of(counter))}" if counter != 0 else "one turn"
                yield f"for {turns}, carrying {values}:" if values else f"for {turns}:"
                yield from _indented(_body(inner))
            case tile.Shift(target, distance, count):
                yield f"shift {name_text(target.name)}: {_index(count)} elements, back by {distance}"
            case tile.Skip(flag):
                yield f"skip this turn if {name_text(flag.name)}"
            case tile.Part(position, counters, operation):
                own = ", ".join(f"{counter} < {_index(counter.extent)}" for counter in counters)
                yield f"part {own}".rstrip() + f" at {_index(position)}:"
                yield from _indented(_body((operation,)))
            case tile.Map():
                yield f"map {_axes(statement.axes)}".rstrip() + f":{_notes(statement.lanes)}"
                yield from _indented(_map(statement))
            case _:
                yield from _root(statement)


def _root(operation: tile.Root) -> Iterator[str]:
    formula = operation.formula
    after: Iterable[str] = ()
    match operation:
        case tile.Reduce() | tile.Scan():
            name = f"reduce {operation.operator.kind}" if isinstance(operation, tile.Reduce) else "scan"
            head = f"{name} {_axes(operation.axes)}".rstrip() + f" over {_axes(operation.over)}"
            notes = _notes(operation.lanes, getattr(operation, "config", None))
            taken = _read(operation.operand, formula.placement.at[operation.operand])
            after = map(_store, operation.keeps if isinstance(operation, tile.Reduce) else ())
        case tile.Dot(right=right):
            head = f"dot {_axes((*operation.rows, operation.columns))} over {_axes([operation.depth])}"
            notes = _notes(operation.config)
            if isinstance(right, tile.Panels):
                second = f"panels of {right.width} columns"
            else:
                second = _read(right.value, right.at)
            taken = f"{_read(operation.left.value, operation.left.at)} times {second}"
        case tile.Window(stencil=stencil):
            head = f"window {_axes(operation.axes)} over {'x'.join(map(str, stencil.sliding.size))} taps"
            run = f"{operation.pixels} pixels along {operation.run}" if operation.run else None
            notes = _notes(operation.lanes, run)
            taken = f"{name_text(stencil.operand.name)} around {_subscripts(operation.at)}"
        case tile.Transform(operand=operand, points=points):
            side = f"F({operation.outputs}, {operation.convolution.window[0]}) {'input' if operand else 'output'}"
            head, notes = f"transform {side} {_axes((operation.tiles, operation.channels))}", ""
            taken = name_text((operand or points).name)
            after = [f"stage {name_text(points.name)}"] if operand else []
    assigned = f"{_typed(operation.result)} = " if operation.result else ""
    yield f"{assigned}{head}:{notes}"
    yield from _indented((*_formula(formula), f"take {taken}", *after))
    for epilogue in tile.epilogues(operation):
        yield "then:"
        yield from _indented(_map(epilogue, operation.result))


def _map(operation: tile.Map, result: Tile | None = None) -> Iterator[str]:
    yield from _formula(operation.formula, result)
    yield from map(_store, operation.stores)


def _formula(formula: Formula, result: Tile | None = None) -> Iterator[str]:
    for load in formula.loads:
        is_implied = load.tile is result and load.value.name == load.tile.name
        if not is_implied:
            yield f"{name_text(load.value.name)} = load {name_text(load.tile.name)}{_subscripts(load.at)}"
    for node in formula.sketch.nodes:
        yield f"{name_text(node.output.name)} = {call_text(node.operator, *map(_operand, node.inputs))}"


def _store(store: Element) -> str:
    verb = "store" if store.tile.place is Place.STORED else "stage"
    source = "" if store.value.name == store.tile.name else f" = {name_text(store.value.name)}"
    return f"{verb} {name_text(store.tile.name)}{_subscripts(store.at)}{source}"


def _operand(value: Value) -> str:
    return f"{float(value.data.item()):g}" if value.data is not None and value.data.size == 1 else name_text(value.name)


def _read(value: Value, at: Subscripts) -> str:
    return f"{name_text(value.name)}{_subscripts(at)}"


def _typed(target: Tile) -> str:
    return f"{name_text(target.name)}: {target.dtype}[{', '.join(map(str, target.extents))}]"


def _axes(axes: Iterable[Axis]) -> str:
    def text(axis: Axis) -> str:
        start, stop = axis.range.start, axis.range.stop
        if axis.is_whole:
            return f"{axis.variable} < {_index(axis.variable.extent)}"
        if isinstance(stop - start, int):
            return f"{axis.variable} in {_index(start)} +: {stop - start}"
        return f"{axis.variable} in {_index(start)} : {_index(stop)}"

    return ", ".join(text(axis) for axis in axes if axis.variable.extent != 1)


def _subscripts(at: Subscripts) -> str:
    return f"[{', '.join(map(_index, at))}]" if at else ""


def _index(subscript: Index) -> str:
    def atom_text(atom: index.Atom, is_alone: bool) -> str:
        if isinstance(atom, index.Minimum):
            return f"min({_index(atom.left)}, {_index(atom.right)})"
        if isinstance(atom, index.Quotient):
            sides = (
                _index(side) if index.size(side) < 2 and " " not in _index(side) else f"({_index(side)})"
                for side in (atom.left, atom.right)
            )
            return " // ".join(sides) if is_alone else f"({' // '.join(sides)})"
        return name_text(atom.name) if isinstance(atom, index.Symbol) else atom.name

    text = ""
    for monomial, factor in sorted(index.terms(subscript), key=lambda term: term[1] < 0):
        scale = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
        atoms = [atom_text(atom, factor == 1 and len(monomial) == 1) for atom in monomial]
        text += f"{' - ' if factor < 0 else ' + '}{' * '.join([*scale, *atoms])}"
    if text.startswith(" - "):
        return "-" + text.removeprefix(" - ")
    return text.removeprefix(" + ") or "0"


def _notes(*choices: object) -> str:
    """A target's choices, with settings that are at their defaults left out."""
    notes = []
    for choice in choices:
        if isinstance(choice, tile.Lanes):
            notes.append(f"{choice.width} lanes along {choice.variable}")
            notes += [f"turned to {choice.turned_to}"] if choice.turned_to else []
            notes += [f"{choice.folded} to a row"] if choice.folded > 1 else []
        elif is_dataclass(choice):
            settings = ((field, getattr(choice, field.name)) for field in fields(choice))
            notes += [f"{field.name}={value}" for field, value in settings if value != field.default]
        elif choice is not None:
            notes.append(str(choice))
    return f"  # {', '.join(notes)}" if notes else ""


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (INDENT + line for line in lines)
