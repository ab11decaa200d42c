"""Reads a `.sf` file: its declarations, and its model's inputs and outputs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from sketchfuse.ir import index
from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.graph import Graph, Value
from sketchfuse.ir.ops.control import computed_symbols
from sketchfuse.ir.types import Array, TensorType

from ...system.limits import checked_type
from ..bindings import Bindings
from .expansion import Expansion, Scope, element_type
from .growth import check_growth
from .library import Library
from .syntax import Fault, Place, Text, Tree, at, spelling
from .weights import read_weights


def read_sf(
    path: str | Path,
    bindings: Bindings | None = None,
    weights_path: str | Path | None = None,
    library: Library | None = None,
) -> Graph:
    try:
        content = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text, as a .sf file must be; save it as UTF-8") from error
    return parse_sf(
        content, bindings, None if weights_path is None else read_weights(Path(weights_path)), path, library
    )


def parse_sf(
    content: str,
    bindings: Bindings | None = None,
    weights: Mapping[str, Array] | None = None,
    path: str | Path = "<text>",
    library: Library | None = None,
) -> Graph:
    """The graph of a model's text. `path` appears in messages, and the files that the text names lie beside it."""
    text = Text(str(path), content)
    tree = text.parse()
    if not _items(tree, "model"):
        raise UserError(f"{path} holds no model; one starts like 'model net(x: f32[1, 3]) -> (y) {{'")
    try:
        weights = _own_weights(tree, Path(path)) if weights is None else weights
        return _graph(tree, Path(path), bindings or Bindings(), weights, library or Library())
    except Fault as fault:
        raise text.error(fault) from None


def _graph(file: Tree, path: Path, bindings: Bindings, weights: Mapping[str, Array] | None, library: Library) -> Graph:
    model, *others = _items(file, "model")
    if others:
        raise Fault(others[0], "a file holds one model; make the others blocks")
    name, inputs, outputs, body = model.children
    blocks = _by_name(_items(file, "block"))
    # These are only for the refusal of a name that is declared twice: among a block's parameters, or as a block.
    for block in blocks.values():
        _by_name(block.children[1].children)
    _by_name(item for item in file.children if item.data in ("block", "imported"))
    models = {key: _beside(path, line.children[1]) for key, line in _by_name(_items(file, "imported")).items()}
    if bindings.data_bound is not None and not models:
        raise UserError("--data-bound is for ONNX models; in a .sf file, each size has its range on a `dim` line")
    check_growth(body, blocks, library.operators)
    expansion = Expansion(blocks, models, weights, library, bindings.data_bound)
    scope = Scope(dict(_inputs(_by_name(inputs.children), _by_name(_items(file, "dim")), bindings, expansion)))
    expansion.run(body, scope)
    results = {key: _output(output, scope, expansion) for key, output in _by_name(outputs.children).items()}
    if not results:
        raise Fault(outputs, "a model needs at least one output")
    expansion.fill_constants()
    metadata = {key: spelling(line.children[1]) for key, line in _by_name(_items(file, "metadata")).items()}
    graph = expansion.builder.finish(results, spelling(name), metadata)
    symbols = {*graph.symbols, *computed_symbols(graph)}
    for key, line in _by_name(_items(file, "dim")).items():
        if not index.leaves(expansion.dimensions[key]) <= symbols:
            raise Fault(line, f"{key!r} is in no input's shape, so it cannot have a range of sizes")
    return graph


def _items(file: Tree, kind: str) -> list[Tree]:
    return [item for item in file.children if item.data == kind]


def _by_name(trees: Iterable[Tree]) -> dict[str, Tree]:
    named: dict[str, Tree] = {}
    for tree in trees:
        name = spelling(tree.children[0])
        if named.setdefault(name, tree) is not tree:
            raise Fault(tree, f"{name!r} is already declared on line {named[name].meta.line}")
    return named


def _own_weights(file: Tree, path: Path) -> Mapping[str, Array] | None:
    lines = _items(file, "weights")
    if not lines:
        return None
    with at(lines[-1]):
        require(len(lines) == 1, "a model has one weights file")
        return read_weights(_beside(path, lines[0].children[0], ", or use --weights"))


def _beside(path: Path, quotation: Place, other_remedy: str = "") -> Path:
    """A file from a stranger must not reach into other folders."""
    name = spelling(quotation)
    if Path(name).name != name or not name.isprintable():
        raise Fault(quotation, f"name a file beside this one{other_remedy}")
    return path.parent / name


def _inputs(
    inputs: Mapping[str, Tree], dims: Mapping[str, Tree], bindings: Bindings, expansion: Expansion
) -> dict[str, Value]:
    """Declare the inputs, settling each named dimension by `--shape`, else `--dim`, else its `dim` line."""
    extents = {name: declaration.children[1].children[1:] for name, declaration in inputs.items()}
    shaped = {
        spelling(extent): size
        for name, shape in bindings.shapes.items()
        for extent, size in zip(extents.get(name, ()), shape, strict=False)
        if extent.data == "name"
    }
    given = expansion.dimensions
    given |= shaped | dict(bindings.dimensions)
    for name, line in dims.items():
        given.setdefault(name, _default(line, expansion))
    formulas: dict[str, index.Dimension] = {}

    def declared(extent: Tree) -> int | str:
        if extent.data == "name":
            return spelling(extent)
        size = expansion.extent(extent, Scope({}))
        if isinstance(size, int):
            return size
        formulas[f"({size})"] = size
        return f"({size})"

    open_shapes = {name: list(map(declared, shape)) for name, shape in extents.items()}
    named = {extent for shape in open_shapes.values() for extent in shape}
    # Names that are neither in an input nor on a `dim` line go through, for `bind` to refuse.
    passed = {name: size for name, size in given.items() if name in named or name not in dims}
    shapes = replace(bindings, dimensions=passed | formulas).bind(open_shapes)
    values = {}
    for name, declaration in inputs.items():
        with at(declaration.children[1]):
            type = checked_type(TensorType(element_type(declaration.children[1]), shapes[name]))
        values[name] = expansion.builder.input(name, type)
    return values


def _default(line: Tree, expansion: Expansion) -> index.Dimension:
    name, *ends = line.children
    low, *rest = (expansion.extent(end, Scope({})) for end in ends if end is not None)
    if not rest:
        return low
    high, step = (*rest, 1)[:2]
    if not (isinstance(low, int) and isinstance(high, int) and isinstance(step, int) and low <= high and step):
        raise Fault(line, "a range of sizes runs from a fixed size to one at least as large, as in 1..512")
    return index.symbol(spelling(name), low, high, step)


def _output(output: Tree, scope: Scope, expansion: Expansion) -> Value:
    name, declared, source = output.children
    value = expansion.tensor(source or name, scope)
    if declared is not None and (wanted := expansion.tensor_type(declared, Scope({}))) != value.type:
        raise Fault(declared, f"the output {spelling(name)!r} is {value.type}, not {wanted}")
    return value
