"""One ONNX node, as the function that translates it sees it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from sketchfuse.ir import fitting, index
from sketchfuse.ir.errors import ValidationError, require
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Operand, Term
from sketchfuse.ir.types import Array, DType, shape_text

from .elements import Element, Unknown, is_number
from .known import NEEDS_FIXED_SIZES, Evaluator, RunTimeValue
from .limits import LARGEST_FOLD
from .recording import Recorder
from .refusals import Unsupported
from .sizes import Sizes

_LONGEST_LIST = 2**16


@dataclass(frozen=True)
class Call:
    """Operands and attributes are both found by the name that the operator's schema gives them, so an attribute
    that later became an input needs no second translation."""

    sizes: Sizes
    version: int
    """The opset in which this meaning of the operator began."""
    values: Sequence[Value | None]
    positions: Mapping[str, int]
    """Where each named input is in `values`."""
    attributes: Mapping[str, Any]
    """With the schema's defaults filled in."""
    wanted: Sequence[bool]
    """Which outputs the model names."""
    keeps_state: bool
    """As in `Bindings`."""

    @property
    def builder(self) -> Recorder:
        return self.sizes.builder

    @property
    def evaluator(self) -> Evaluator:
        return self.sizes.evaluator

    @property
    def x(self) -> Term:
        """The first operand."""
        return self.operands[0]

    @property
    def operands(self) -> list[Term]:
        """All that are given."""
        return [Term(self.builder, value) for value in self.values if value is not None]

    def operand(self, name: str) -> Term | None:
        position = self.positions.get(name, len(self.values))
        value = self.values[position] if position < len(self.values) else None
        return None if value is None else Term(self.builder, value)

    def required(self, name: str) -> Term:
        if (operand := self.operand(name)) is None:
            raise ValidationError(f"input {name!r} must be a tensor")
        return operand

    def __getitem__(self, attribute: str) -> Any:
        """An attribute; None if it is not set, or is not part of this version."""
        return self.attributes.get(attribute)

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def term(self, operand: Operand, dtype: DType) -> Term:
        return Term.of(self.builder, operand, dtype)

    def refit(self, x: Term, shape: Iterable[Dimension]) -> Term:
        """`x`, which must have this shape. Where that cannot be proved, each run checks."""
        wanted = tuple(shape)
        fitted = self.try_refit(x, wanted)
        require(fitted.shape == wanted, f"an operand of {x.value.type} must have the shape {shape_text(wanted)}")
        return fitted

    def try_refit(self, x: Term, shape: Iterable[Dimension]) -> Term:
        """As `refit`, but leaves `x` as it is if it can never have the shape, for the caller to say what is wrong."""
        return Term(self.builder, self.builder.refit(x.value, tuple(shape)))

    def fixed(self, name: str, *, decides_shape: bool = True) -> Array | None:
        """An operand that must be known while compiling."""
        operand = self.operand(name)
        try:
            return None if operand is None else self.evaluator.array(operand.value)
        except RunTimeValue as error:
            source = f"the data in input {error.inputs[0]!r}" if error.inputs else "data"
            raise Unsupported(
                f"its {name!r} must be known while compiling, but depends on {source}",
                error.inputs if decides_shape else (),
            ) from None

    def folded(self, operand: Term) -> Term:
        """The operand as a constant if it can be worked out now, or else as it is."""
        try:
            array = self.evaluator.array(operand.value)
        except (RunTimeValue, Unsupported):
            return operand
        is_new = not operand.value.is_constant and array.dtype != object
        return Term(self.builder, self.builder.constant(array)) if is_new else operand

    def elements(self, name: str) -> tuple[Element, ...]:
        """An attribute or an operand, as a flat list of numbers, dimensions and unknowns. Empty if it is absent."""
        operand = self.operand(name)
        if operand is None:
            attribute = () if self[name] is None else self[name]
            return attribute if isinstance(attribute, tuple) else (attribute,)
        count = operand.value.type.elements
        if not isinstance(count, int):
            raise Unsupported(f"the length of its {name!r} {NEEDS_FIXED_SIZES}")
        require(count <= _LONGEST_LIST, f"{name!r} cannot have {count} elements")
        description = self.evaluator.describe(operand.value)
        return (description,) * count if isinstance(description, Unknown) else tuple(description.ravel().tolist())

    def numbers(self, name: str, *, decides_shape: bool = True) -> tuple[Any, ...]:
        """As `elements`, where they must all be known."""
        elements = self.elements(name)
        if not all(map(is_number, elements)):
            self.fixed(name, decides_shape=decides_shape)
            is_ranged = any(index.symbols(*value.shape) for value in self.builder.inputs)
            too_large = f"is computed through a tensor of over {LARGEST_FOLD} elements"
            raise Unsupported(f"its {name!r} {NEEDS_FIXED_SIZES if is_ranged else too_large}")
        return elements

    def item(self, name: str, position: int) -> Term:
        """One element of an operand, as a scalar."""
        return self.required(name).reshape((-1,)).slice(0, position, 1).reshape(())

    def dimensions(self, name: str, most: Dimension | None = None) -> tuple[Dimension, ...]:
        """As `elements`, with the unknown ones measured. Those cannot be negative, nor above `most`."""
        return tuple(
            self.sizes.measure(self.item(name, position), f"its {name!r}", most)
            if isinstance(element, Unknown)
            else fitting.simplified(element)
            for position, element in enumerate(self._whole(name, self.elements(name)))
        )

    def extents(self, name: str) -> tuple[Dimension, ...]:
        """As `dimensions`, for a shape. A formula may be negative, but only at sizes that the model cannot take."""
        return tuple(size if isinstance(size, int) else index.maximum(size, 0) for size in self.dimensions(name))

    def integers(self, name: str) -> tuple[int, ...]:
        return self._whole(name, self.numbers(name))

    def _whole(self, name: str, elements: tuple[Any, ...]) -> tuple[Any, ...]:
        operand = self.operand(name)
        require(operand is None or operand.dtype.is_integer, f"{name!r} must hold integers")
        return elements


Translation: TypeAlias = Callable[[Call], Term | Sequence[Term | None]]
"""Appends a node's meaning and gives its outputs. Those that are not wanted may be None, or left off the end."""
