"""One ONNX node, as the function that translates it sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import require
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Operand, Term
from sketchfuse.ir.types import Array, DType

from .known import NEEDS_FIXED_SIZES, Evaluator, RunTimeValue
from .refusals import Unsupported

_LONGEST_LIST = 2**16


@dataclass(frozen=True)
class Call:
    """Operands and attributes are both found by the name that the operator's schema gives them, so an attribute
    that later became an input needs no second translation."""

    builder: Builder
    evaluator: Evaluator
    version: int
    """The opset in which this meaning of the operator began."""
    values: Sequence[Value | None]
    positions: Mapping[str, int]
    """Where each named input is in `values`."""
    attributes: Mapping[str, Any]
    """With the schema's defaults filled in."""
    wanted: Sequence[bool]
    """Which outputs the model names."""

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

    def __getitem__(self, attribute: str) -> Any:
        """An attribute; None if it is not set, or is not part of this version."""
        return self.attributes.get(attribute)

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def term(self, operand: Operand, dtype: DType) -> Term:
        return Term.of(self.builder, operand, dtype)

    def fixed(self, name: str, *, decides_shape: bool = True) -> Array | None:
        """An operand that must be known while compiling."""
        operand = self.operand(name)
        try:
            return None if operand is None else self.evaluator.array(operand.value)
        except RunTimeValue as error:
            raise Unsupported(
                f"its {name!r} must be known while compiling, but depends on the data in input {error.inputs[0]!r}; "
                "make it a constant in the model",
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

    def elements(self, name: str, *, decides_shape: bool = True) -> tuple[Any, ...] | None:
        """An attribute, or an operand that must be known, as a flat list of numbers and bounded dimensions."""
        array = self.fixed(name, decides_shape=decides_shape)
        if array is None:
            return self[name] if isinstance(self[name], tuple | None) else (self[name],)
        require(array.size <= _LONGEST_LIST, f"{name!r} cannot have {array.size} elements")
        elements = tuple(array.ravel().tolist())
        if None in elements:
            raise Unsupported(f"its {name!r} {NEEDS_FIXED_SIZES}")
        return elements

    def numbers(self, name: str, *, decides_shape: bool = True) -> tuple[Any, ...]:
        """As `elements`, with no bounded dimension among them, and empty if absent."""
        numbers = self.elements(name, decides_shape=decides_shape) or ()
        if any(isinstance(each, index.Expression) for each in numbers):
            raise Unsupported(f"its {name!r} {NEEDS_FIXED_SIZES}")
        return numbers

    def dimensions(self, name: str) -> tuple[Dimension, ...]:
        return self._whole(name, self.elements(name) or ())

    def integers(self, name: str) -> tuple[int, ...]:
        return self._whole(name, self.numbers(name))

    def _whole(self, name: str, elements: tuple[Any, ...]) -> tuple[Any, ...]:
        operand = self.operand(name)
        require(operand is None or operand.dtype.is_integer, f"{name!r} must hold integers")
        return elements


Translation: TypeAlias = Callable[[Call], Term | Sequence[Term | None]]
"""Appends a node's meaning and gives its outputs. Those that are not wanted may be None, or left off the end."""
