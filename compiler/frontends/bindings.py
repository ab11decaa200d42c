"""Binds the dimensions that a model leaves open."""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from sketchfuse.ir import index
from sketchfuse.ir.arguments import suggestion
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Value, defining_axes
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.types import Array, Shape, TensorType

from .formulas import formula

Declared = Sequence[int | str | None] | None
"""A shape as a model declares it: each extent fixed, named or unknown. None if even the rank is unknown."""


@dataclass(frozen=True)
class Bindings:
    """What `--shape`, `--dim`, `--constant`, `--outputs` and `--data-bound` say, for one variant."""

    shapes: Mapping[str, Sequence[Dimension]] = field(default_factory=dict)
    dimensions: Mapping[str, Dimension] = field(default_factory=dict)
    constants: Mapping[str, Array] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    """Each is a name, or names with commas between them."""
    data_bound: int | None = None
    own_names: frozenset[str] = frozenset()
    """The dimensions that a shape or a formula uses. The model need not know them."""
    is_part: bool = False
    """Whether the model is inlined in another, whose own inputs tell the symbols."""
    keeps_state: bool = False
    """Whether `--state` is given, so that a cache had better be spelled as a concatenation."""

    @staticmethod
    def of_call(operands: Mapping[str, Value], data_bound: int | None = None) -> "Bindings":
        """For a model that another calls. An operand that is a constant may then choose a branch or a shape."""
        shapes = {name: value.shape for name, value in operands.items() if value.data is None or value.rank}
        constants = {name: value.data for name, value in operands.items() if value.data is not None}
        return Bindings(shapes, constants=constants, data_bound=data_bound, is_part=True)

    def bind(self, inputs: Mapping[str, Declared], unused: Collection[str] = ()) -> dict[str, Shape]:
        """Every input's shape, but for the `unused`. A name that `--shape` settles for one input is settled for all."""
        names = {extent: None for shape in inputs.values() for extent in shape or () if isinstance(extent, str)}
        _refuse_strangers("--shape", "input", self.shapes, inputs)
        _refuse_strangers("--dim", "named dimension", self.dimensions.keys() - self.own_names, names)
        self.check_constants(inputs)
        known, given = dict(self.dimensions), dict(self.shapes)
        for name, extents in given.items():
            _match("--shape", name, inputs[name], extents, known)
        for name, array in self.constants.items():
            if name not in given and (array.ndim or inputs[name] is None):
                _match("--constant", name, inputs[name], given.setdefault(name, array.shape), known)
        for name in [name for name in names if name not in known and not name.isdigit()]:
            # Exporters name an axis by its formula, as in `past + new`.
            with suppress(UserError):
                known[name] = formula(name, list(known), known.__getitem__, name)
        shapes: dict[str, Shape] = {}
        unbound: dict[str, Declared] = {}
        for name, declared in inputs.items():
            if name in unused:
                continue
            shape = tuple(given[name]) if name in given else _resolve(declared, known)
            if shape is None:
                unbound[name] = declared
            else:
                shapes[name] = shape
        if len(unbound) == 1:
            raise UserError(_describe_one(*unbound.popitem(), known))
        if unbound:
            raise UserError(_describe_many(unbound, known))
        return shapes

    def check_constants(self, inputs: Collection[str]) -> None:
        _refuse_strangers("--constant", "input", self.constants, inputs)

    def constant(self, name: str, type: TensorType) -> Array:
        """An input's fixed value. One number fills it, floats are rounded, and nothing else may change."""
        given, problem = self.constants[name], f"--constant: input {name!r} is {type}"
        if not all(isinstance(extent, int) for extent in type.shape):
            raise UserError(f"{problem}, but a constant cannot have a range of sizes")
        if given.ndim and given.shape != type.shape:
            raise UserError(f"{problem}, but the value has the shape {_text(given.shape)}")
        with np.errstate(all="ignore"):
            converted = given.astype(type.dtype.numpy)
            is_kept = np.isfinite(converted) == np.isfinite(given) if type.dtype.is_float else converted == given
        if not np.all(is_kept):
            raise UserError(f"{problem}, which cannot hold {given[~is_kept].flat[0]}")
        return np.broadcast_to(converted, list(map(index.largest, type.shape)))

    def chosen_outputs(self, tensors: Collection[str]) -> list[str]:
        """A tensor's name may hold a comma itself."""
        names = [name for given in self.outputs for name in ([given] if given in tensors else given.split(","))]
        for name in names:
            if name not in tensors:
                raise UserError(f"--outputs: the model has no tensor {name!r}{suggestion(name, tensors)}")
        return list(dict.fromkeys(names))


def check_symbols(shapes: Sequence[Shape]) -> None:
    """A run must be able to tell each symbol from the shapes of its inputs."""
    found = defining_axes(shapes)
    for symbol in index.symbols(*(extent for shape in shapes for extent in shape)):
        if symbol not in found:
            raise UserError(
                f"--dim {symbol.name}: no axis of an input follows from this range alone, so no run could tell it"
            )


def _text(shape: Sequence[object]) -> str:
    text = ", ".join("?" if extent is None else str(extent) for extent in shape)
    return f"[{text if text.isprintable() else ascii(text)[1:-1]}]"


def shell_word(text: str) -> str:
    """The model's text as one word of a command that is safe to show and to paste."""
    return shlex.quote(text if text.isprintable() else ascii(text)[1:-1])


def _refuse_strangers(option: str, kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in sorted(given):
        if name not in known:
            choices = ", ".join(map(repr, known)) or "none"
            raise UserError(f"{option}: the model has no {kind} {name!r}; it has {choices}")


def _match(option: str, name: str, declared: Declared, given: Sequence[Dimension], known: dict[str, Dimension]) -> None:
    if declared is None:
        return
    fixed_differ = any(isinstance(old, int) and old != new for old, new in zip(declared, given, strict=False))
    if len(declared) != len(given) or fixed_differ:
        raise UserError(f"{option}: input {name!r} is {_text(declared)} in the model, so it cannot be {_text(given)}")
    for old, new in zip(declared, given, strict=True):
        if isinstance(old, str) and known.setdefault(old, new) != new:
            other = known[old] if isinstance(known[old], int) else "a range, from --dim"
            raise UserError(f"{option}: input {name!r} makes dimension {old!r} {new}, but it is also {other}")


def _resolve(declared: Declared, known: Mapping[str, Dimension]) -> Shape | None:
    """The shape, if all of it is bound."""
    if declared is None or _unbound_axes(declared, known):
        return None
    return tuple(known[extent] if isinstance(extent, str) else extent for extent in declared if extent is not None)


def _unbound_axes(declared: Declared, known: Mapping[str, Dimension]) -> dict[int, str | None]:
    """With the name of each, if it has one."""
    return {
        axis: extent
        for axis, extent in enumerate(declared or ())
        if not isinstance(extent, int) and extent not in known
    }


def _example(name: str, declared: Declared, known: Mapping[str, Dimension]) -> str:
    """A `--shape` that agrees with what is bound already."""
    if declared is None:
        return f"--shape {shell_word(f'{name}=AxBx...')}"
    sizes = (
        known.get(extent, 1) if isinstance(extent, str) else 1 if extent is None else extent for extent in declared
    )
    shape = "x".join(str(index.largest(size)) for size in sizes)
    return f"--shape {shell_word(f'{name}={shape}')}"


def _dim_options(names: Iterable[str | None]) -> list[str]:
    return [f"--dim {shell_word(f'{name}=1')}" for name in dict.fromkeys(names)]


def _listed(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"


def _fault(name: str, declared: Declared, axes: Collection[int]) -> str:
    if declared is None:
        return f"input {name!r} has no shape in the model"
    numbers = _listed([str(axis) for axis in axes])
    subject = f"axis {numbers} is" if len(axes) == 1 else f"axes {numbers} are"
    return f"input {name!r} is {_text(declared)}, and {subject} unbound"


def _describe_one(name: str, declared: Declared, known: Mapping[str, Dimension]) -> str:
    axes, example = _unbound_axes(declared, known), _example(name, declared, known)
    if declared is None:
        return f"{_fault(name, declared, axes)}; give one with {example}"
    other_way = "" if None in declared else " or " + " ".join(_dim_options(axes.values()))
    return f"{_fault(name, declared, axes)}; bind {'it' if len(axes) == 1 else 'them'}, as with {example}{other_way}"


def _describe_many(inputs: Mapping[str, Declared], known: Mapping[str, Dimension]) -> str:
    """A line for each named dimension and for each input that needs `--shape`; then options that bind them all."""
    places: dict[str, dict[str, int]] = {}
    unnamed, examples = [], []
    for name, declared in inputs.items():
        axes = _unbound_axes(declared, known)
        for axis, dimension in axes.items():
            if dimension is not None:
                places.setdefault(dimension, {}).setdefault(name, axis)
        if declared is None or None in declared:
            unnamed.append(_fault(name, declared, [axis for axis, dimension in axes.items() if dimension is None]))
            examples.append(_example(name, declared, known))
    named = []
    for dimension, users in places.items():
        (name, axis), *others = users.items()
        more = f", and is in {len(others)} more input{'s' * (len(others) > 1)}" if others else ""
        named.append(f"dimension {dimension!r} is axis {axis} of input {name!r}{more}")
    lines = "".join(f"\n  {line}" for line in (*named, *unnamed))
    remedy = " ".join((*_dim_options(places), *examples))
    return f"{len(inputs)} inputs have unbound dimensions:{lines}\nbind them, as with {remedy}"
