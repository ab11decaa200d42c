"""Operators from outside ONNX's standard domain. The onnx library has no schemas for them, so each brings its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sketchfuse.ir.errors import require

from .call import Translation


@dataclass(frozen=True)
class VendorOperator:
    domain: str
    name: str
    translate: Translation
    inputs: Sequence[str] | None = None
    """Their names, with optional ones in brackets. A last name that ends in `...` repeats. None takes any inputs."""
    attributes: Mapping[str, Any] | None = field(default_factory=dict)
    """Each one's default, or else its type if it is required; None for one that may be absent. None takes any."""

    @property
    def positions(self) -> dict[str, int]:
        return {name.strip("[]."): position for position, name in enumerate(self.inputs or ())}

    def check_inputs(self, given: Sequence[bool]) -> None:
        if self.inputs is None:
            return
        repeats = any(name.endswith("...") for name in self.inputs)
        require(repeats or not any(given[len(self.inputs) :]), f"takes at most {len(self.inputs)} inputs")
        for position, name in enumerate(self.inputs):
            is_given = position < len(given) and given[position]
            require(is_given or name.startswith("["), f"input {name.strip('.')!r} is missing")

    def with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if self.attributes is None:
            return dict(given)
        for name in given:
            require(name in self.attributes, f"has no attribute {name!r}")
        for name, default in self.attributes.items():
            kind = default if isinstance(default, type) else type(default)
            require(name in given or kind is not default, f"attribute {name!r} is missing")
            if name in given and default is not None:
                require(isinstance(given[name], kind), f"attribute {name!r} must be of type {kind.__name__}")
        return {**self.attributes, **given}


def microsoft_operator(name: str, translate: Translation, inputs: str, **attributes: object) -> VendorOperator:
    """`inputs` has spaces between the names."""
    return VendorOperator("com.microsoft", name, translate, inputs.split(), attributes)
