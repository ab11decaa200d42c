"""Prints a graph as `.sf` text that parses back to the same graph."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from . import host, index
from .graph import Graph, Node, Value
from .operator import Operator
from .types import Array, TensorType

_MOST_INLINE = 16
_BARE_NAME = re.compile(r"[^\W\d]\w*(\.(?!shape\b)\w+)*", re.ASCII)
_RESERVED = frozenset({"for", "in", "true", "false", "none", "inf", "nan"})


def to_text(graph: Graph, weights_file: str | None = None) -> str:
    """Large constants appear by name alone. `external_constants` has their values, for `weights_file`.

    The text of a `HostedGraph` is only for reading: its program in comments, and then a model for each block.
    """
    symbols = dict.fromkeys(
        (*graph.symbols, *sorted({symbol for node in graph.nodes for symbol in node.symbols}, key=str))
    )
    header = [f"metadata {name_text(key)} = {_quoted(value)}" for key, value in graph.metadata.items()]
    header += [f"dim {name_text(symbol.name)} = {symbol.range_text}" for symbol in symbols]
    if weights_file is not None and external_constants(graph):
        header.append(f"weights {_quoted(weights_file)}")
    if isinstance(graph, host.HostedGraph):
        parts = [[f"# {line}" for line in _program(graph)], *map(_block, range(len(graph.blocks)), graph.blocks)]
    else:
        _, *bodies = graph.with_bodies()
        # Each body is defined before the one that uses it.
        parts = [*map(_body_as_block, reversed(bodies)), _model(graph)]
    return "\n\n".join("\n".join(lines) for lines in (header, *parts) if lines) + "\n"


def external_constants(graph: Graph) -> dict[str, Array]:
    """The constants that the text leaves to a weights file."""
    constants = (value for part in graph.with_bodies() for value in part.constants)
    return {value.name: np.asarray(value.data) for value in constants if not _is_inline(value)}


def _signature(graph: Graph) -> str:
    inputs = ", ".join(f"{name_text(value.name)}: {type_text(value.type)}" for value in graph.inputs)
    outputs = ", ".join(
        name_text(name) if name == value.name else f"{name_text(name)} = {name_text(value.name)}"
        for name, value in graph.outputs.items()
    )
    return f"{name_text(graph.name)}({inputs}) -> ({outputs})"


def _model(graph: Graph) -> list[str]:
    return [f"model {_signature(graph)} {{", *_indented(_body(graph)), "}"]


def _body_as_block(body: Graph) -> list[str]:
    inputs, results = (
        ", ".join(name_text(value.name) for value in values) for values in (body.inputs, body.outputs.values())
    )
    return [f"block {name_text(body.name)}({inputs}) -> ({results}) {{", *_indented(_body(body)), "}"]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _block(number: int, block: host.Block) -> list[str]:
    return _model(dataclasses.replace(block.graph, name=f"block{number}"))


def _program(graph: host.HostedGraph) -> list[str]:
    numbers = {buffer: number for number, buffer in enumerate((*graph.input_buffers, *graph.output_buffers))}

    def places(*given: host.Place) -> str:
        return ", ".join(
            f"{name_text(place.buffer.name)}@{numbers.setdefault(place.buffer, len(numbers))}"
            + (f"[{_attribute(place.offset)}:]" if place.offset != 0 else "")
            for place in given
        )

    def lines(statements: Sequence[host.Statement]) -> Iterator[str]:
        for statement in statements:
            match statement:
                case host.Run(number):
                    block = graph.blocks[number]
                    yield f"{places(*block.destinations)} = block{number}({places(*block.sources)})"
                case host.Read(symbol, place, node):
                    yield f"{_atom(symbol)} = read {places(place)} for {name_text(node)}"
                case host.Assign(sizes, node):
                    pairs = (f"{_atom(symbol)} = {_attribute(size)}" for symbol, size in sizes.items())
                    yield f"{', '.join(pairs)} for {name_text(node)}"
                case host.Draw(low, high):
                    yield f"{_atom(low)}, {_atom(high)} = draw"
                case host.Choose(condition, then, otherwise):
                    yield from (f"if {places(condition)}:", *_indented(lines(then)))
                    yield from ("else:", *_indented(lines(otherwise)))
                case host.Repeat(count, condition, turn, turns, body, node):
                    settings = {"count": count, "turn": turn and turn.dimension, "turns": turns and turns.dimension}
                    given = "".join(f" {key}={_attribute(size)}" for key, size in settings.items() if size is not None)
                    yield f"repeat{given}{f' while {places(condition)}' if condition else ''} for {name_text(node)}:"
                    yield from _indented(lines(body))

    return [f"host {_signature(graph)}:", *_indented(lines(graph.program))]


def node_text(node: Node) -> str:
    targets = ", ".join(name_text(value.name) for value in node.outputs)
    return f"{targets} = {call_text(node.operator, *(name_text(value.name) for value in node.inputs))}"


def call_text(operator: Operator, *operands: str) -> str:
    """An operator applied to operands that are already text. Attributes at their defaults are left out."""
    attributes = (
        f"{field.name}={_attribute(getattr(operator, field.name))}"
        for field in dataclasses.fields(operator)
        if getattr(operator, field.name) != field.default
    )
    return f"{operator.name}({', '.join((*operands, *attributes))})"


def name_text(name: str) -> str:
    return name if _BARE_NAME.fullmatch(name) and name not in _RESERVED else _quoted(name)


def type_text(type: TensorType) -> str:
    return f"{type.dtype}{_attribute(type.shape)}"


def _body(graph: Graph) -> Iterator[str]:
    """Each constant stands just before its first reader."""
    waiting = dict.fromkeys(graph.constants)
    for node in graph.nodes:
        for value in node.inputs:
            if value in waiting:
                del waiting[value]
                yield _constant(value)
        yield f"{node_text(node)}  # {', '.join(type_text(value.type) for value in node.outputs)}"
    yield from map(_constant, waiting)


def _is_inline(value: Value) -> bool:
    # A safetensors file keeps that name for itself.
    return np.asarray(value.data).size <= _MOST_INLINE or value.name == "__metadata__"


def _constant(value: Value) -> str:
    if not _is_inline(value):
        return f"{name_text(value.name)} = weight {type_text(value.type)}"
    elements = ", ".join(_element(element, value.dtype.is_float) for element in np.asarray(value.data).reshape(-1))
    return f"{name_text(value.name)} = constant {type_text(value.type)} {f'[{elements}]' if value.rank else elements}"


def _element(element: np.generic, is_float: bool) -> str:
    if not is_float:
        return _attribute(element.item())
    # The fewest digits that give the element back. The reader goes through a double, which may round differently.
    short, exact = float(str(element)), element.astype(np.float64)
    return repr(short if np.float64(short).astype(element.dtype) == element else float(exact))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _attribute(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_attribute, value))}]"
    if isinstance(value, str):
        return name_text(str(value))
    if isinstance(value, Graph):
        return name_text(value.name)
    if isinstance(value, index.Expression):
        if whole := index.symbol_named_by(value):
            return name_text(whole.name)
        products = (
            " * ".join(([] if monomial and factor == 1 else [str(factor)]) + list(map(_atom, monomial)))
            for monomial, factor in value.terms
        )
        return " + ".join(products)
    return str(value).lower()


def _atom(atom: index.Atom) -> str:
    if isinstance(atom, index.Symbol) and atom.step > 1:
        return f"({name_text(atom.name)} // {atom.step})"
    if isinstance(atom, index.Symbol | index.Variable):
        return name_text(atom.name)
    left, right = _attribute(atom.left), _attribute(atom.right)
    return f"min({left}, {right})" if isinstance(atom, index.Minimum) else f"(({left}) // ({right}))"
