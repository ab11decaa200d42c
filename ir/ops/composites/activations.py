"""Activations that are not components themselves."""

import math
from dataclasses import dataclass

import numpy as np

from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import AclClass, Composite
from ...types import DType, normalise_axis
from ..components.elementwise import Copy, Div, Exp, Maximum, Minimum, Mul, Sub
from ..components.reductions import Reduce
from .composing import cast, widened

__all__ = ["Clamp", "Relu", "Softmax"]


class Relu(Composite):
    """`max(x, 0)`. NaN passes through."""

    acl_class = AclClass.SIMPLE

    def decompose(self, builder: Builder, x: Value) -> Value:
        return builder.add(Maximum(), x, builder.constant(0, x.dtype))


@dataclass(frozen=True)
class Clamp(Composite):
    """Holds each element within the bounds that are given. NaN passes through."""

    min: float | None = None
    max: float | None = None
    acl_class = AclClass.SIMPLE

    def decompose(self, builder: Builder, x: Value) -> Value:
        require(x.dtype != DType.BOOL, "takes numbers; cast bool first")
        low, high = -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max
        require(low <= high, f"min ({self.min}) must be at most max ({self.max})")
        result = x
        if low > -math.inf:
            result = builder.add(Maximum(), result, _bound(builder, low, x.dtype))
        if high < math.inf:
            result = builder.add(Minimum(), result, _bound(builder, high, x.dtype))
        return builder.add(Copy(), x) if result is x else result


def _bound(builder: Builder, bound: float, dtype: DType) -> Value:
    if dtype.is_integer:
        least, greatest = dtype.limits
        bound = min(max(bound, least), greatest)
        require(bound == int(bound), f"the bounds of {dtype} elements must be whole, not {bound}")
    with np.errstate(over="ignore"):
        return builder.constant(bound, dtype)


@dataclass(frozen=True)
class Softmax(Composite):
    """`exp(beta * x)`, divided by its sum along `axis`."""

    axis: int = -1
    beta: float = 1.0
    acl_class = AclClass.UNFUSABLE

    def decompose(self, builder: Builder, x: Value) -> Value:
        axes = (normalise_axis(self.axis, x.rank),)
        wide = widened(builder, x)
        if self.beta != 1:
            wide = builder.add(Mul(), wide, builder.constant(self.beta, wide.dtype))
        powers = builder.add(Exp(), builder.add(Sub(), wide, builder.add(Reduce("max", axes), wide)))
        share = builder.add(Div(), builder.constant(1, wide.dtype), builder.add(Reduce("sum", axes), powers))
        return cast(builder, builder.add(Mul(), powers, share), x.dtype)
