"""The two levels of operator: composites, which users write, and the components that they decompose into.

An operator is a frozen dataclass whose fields are its attributes.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, ClassVar

from .errors import require
from .types import TensorType


class AclClass(Enum):
    """How Arm Compute Library's dynamic fusion treats an operator, or the nearest one that it has."""

    SIMPLE = "simple"
    COMPLEX = "complex"
    UNFUSABLE = "unfusable"


@dataclass(frozen=True)
class Operator:
    # Not an ABC: fusion asks `isinstance` of every node many times, and ABCs answer slowly.
    name: ClassVar[str]
    """As `.sf` spells it: the class's name in snake case, unless the class says otherwise."""
    acl_class: ClassVar[AclClass] = AclClass.COMPLEX

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        """The type of each result. Raises `ValidationError` if the operands or attributes are refused."""
        raise NotImplementedError

    def validate(self, *operands: TensorType) -> TensorType | tuple[TensorType, ...]:
        """Check the operator against its operands' types, with no data, and give its result's type."""
        results = self.result_types(*operands)
        return results[0] if len(results) == 1 else results

    def __call__(self, *operands: Any) -> Any:
        """Apply the operator to arrays and numbers. Within `jit` it joins the graph; elsewhere NumPy computes it."""
        from .calling import call  # The interpreter needs this module's classes.

        return call(self, operands)


@dataclass(frozen=True)
class Component(Operator):
    """A primitive with one result. Fusion and code generation know only these.

    Subclasses define `infer(*types) -> TensorType` and `evaluate(*arrays) -> Array`, naming each operand.
    """

    infer: ClassVar[Callable[..., TensorType]]
    evaluate: ClassVar[Callable[..., Any]]

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        check_operand_count(type(self).infer, 1, len(operands))
        return (self.infer(*operands),)


@dataclass(frozen=True)
class Composite(Operator):
    """An operator defined by what it decomposes into, which also gives its types and its NumPy meaning.

    Subclasses define `decompose(builder, *values)`, naming each operand. It refuses bad operands with
    `require`, looks at types alone, and returns a value or a tuple of them.
    """

    decompose: ClassVar[Callable[..., Any]]

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        from .builder import Builder  # The builder needs this module's classes.

        check_operand_count(type(self).decompose, 2, len(operands))
        builder = Builder()
        results = builder.expand(self, *(builder.input("operand", operand) for operand in operands))
        return tuple(result.type for result in results)


def check_operand_count(method: Callable[..., Any], leading: int, given: int) -> None:
    """Compare an operand count with a method's parameters, after the `leading` ones that are not operands."""
    names, required, variadic = _operands_of(method, leading)
    require(
        required <= given and (variadic or given <= len(names)),
        f"takes the operands ({', '.join(names)}), but got {given}",
    )


@cache
def _operands_of(method: Callable[..., Any], leading: int) -> tuple[tuple[str, ...], int, bool]:
    parameters = list(inspect.signature(method).parameters.values())[leading:]
    fixed = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL]
    required = sum(parameter.default is parameter.empty for parameter in fixed)
    names = [
        f"[{parameter.name}]" if position >= required else parameter.name
        for position, parameter in enumerate(parameters)
    ]
    return tuple(names), required, len(fixed) < len(parameters)
