"""Operators that users write as NumPy functions."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Value
from sketchfuse.ir.operator import Composite

from .functions import applied


def define_operator(function: Callable[..., Any]) -> type[Composite]:
    """An operator class, like those of `ops`, that means what this NumPy function does.

    The function's positional parameters are the operands. Its keyword-only ones are the attributes, and each needs
    an annotation or a default to give its type.
    """
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    if not function.__name__.isidentifier() or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise UserError("an operator is made from a function with a name, and with no ** parameter")
    operands = [parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    attributes = [_field(function, parameter) for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]

    def decompose(self: Composite, builder: Builder, *values: Value) -> tuple[Value, ...]:
        return applied(builder, function, values, vars(self))

    # Operands are counted by this signature. Its first two names cannot be those of the user's parameters.
    leading = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in ("__self", "__builder")]
    decompose.__signature__ = inspect.Signature([*leading, *operands])  # type: ignore[attr-defined]
    members = {"name": function.__name__, "decompose": decompose, "__doc__": function.__doc__}
    kind = dataclasses.make_dataclass(
        function.__name__, attributes, bases=(Composite,), namespace=members, frozen=True, kw_only=True
    )
    kind.__module__ = function.__module__
    return kind


def _field(function: Callable[..., Any], parameter: inspect.Parameter) -> tuple[str, Any, Any]:
    name, annotation, default = parameter.name, parameter.annotation, parameter.default
    place = f"the attribute {name!r} of {function.__name__}"
    if name in ("decompose", *dir(Composite), *Composite.__annotations__, "name"):
        raise UserError(f"{place} has a name that every operator uses; choose another")
    if annotation is parameter.empty:
        if type(default) not in (bool, int, float, str):
            raise UserError(f"{place} needs an annotation, such as `{name}: float` or `{name}: tuple[int, ...]`")
        annotation = type(default)
    return name, annotation, dataclasses.field() if default is parameter.empty else default
