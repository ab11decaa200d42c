"""Activation functions. Each passes NaN through, except ThresholdedRelu."""

import math
from dataclasses import dataclass

from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import AclClass, Composite
from ..components.elementwise import Abs, Erf, Exp, Expm1, Log1p, Maximum, Minimum, Sigmoid, Tanh
from .terms import Term, real

__all__ = [
    "Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Selu", "Softplus",
    "Softsign", "Swish", "ThresholdedRelu",
]  # fmt: skip


@dataclass(frozen=True)
class Activation(Composite):
    acl_class = AclClass.SIMPLE

    def formula(self, x: Term) -> Term:
        raise NotImplementedError

    def decompose(self, builder: Builder, x: Value) -> Value:
        return self.formula(real(builder, x)).cast(x.dtype).value


@dataclass(frozen=True)
class LeakyRelu(Activation):
    """`alpha * x` below zero."""

    alpha: float = 0.01

    def formula(self, x: Term) -> Term:
        return (x < 0).select(x * self.alpha, x)


@dataclass(frozen=True)
class ThresholdedRelu(Activation):
    """`x` above `alpha`, and zero elsewhere."""

    alpha: float = 1.0

    def formula(self, x: Term) -> Term:
        return (x > self.alpha).select(x, 0)


@dataclass(frozen=True)
class Elu(Activation):
    """`alpha * (exp(x) - 1)` below zero."""

    alpha: float = 1.0

    def formula(self, x: Term) -> Term:
        return (x < 0).select(x.apply(Expm1()) * self.alpha, x)


@dataclass(frozen=True)
class Selu(Activation):
    """`gamma * elu(x)`."""

    alpha: float = 1.6732632423543772
    gamma: float = 1.0507009873554805

    def formula(self, x: Term) -> Term:
        return Elu(self.alpha).formula(x) * self.gamma


@dataclass(frozen=True)
class Celu(Activation):
    """`alpha * (exp(x / alpha) - 1)` below zero."""

    alpha: float = 1.0

    def formula(self, x: Term) -> Term:
        require(self.alpha != 0, "alpha cannot be zero")
        return (x < 0).select((x / self.alpha).apply(Expm1()) * self.alpha, x)


@dataclass(frozen=True)
class Gelu(Activation):
    """`x` times the normal distribution function, or with `approximate`, times its likeness in tanh."""

    approximate: bool = False

    def formula(self, x: Term) -> Term:
        if self.approximate:
            scale = math.sqrt(2 / math.pi)
            step = (x * (x * x * (0.044715 * scale) + scale)).apply(Tanh())
        else:
            step = (x * math.sqrt(0.5)).apply(Erf())
        return x * (step * 0.5 + 0.5)


@dataclass(frozen=True)
class HardSigmoid(Activation):
    """`alpha * x + beta`, held between 0 and 1."""

    alpha: float = 0.2
    beta: float = 0.5

    def formula(self, x: Term) -> Term:
        return (x * self.alpha + self.beta).apply(Maximum(), 0).apply(Minimum(), 1)


class HardSwish(Activation):
    """`x * hard_sigmoid(x, alpha=1/6)`."""

    def formula(self, x: Term) -> Term:
        return x * HardSigmoid(1 / 6).formula(x)


@dataclass(frozen=True)
class Swish(Activation):
    """`x * sigmoid(alpha * x)`, also called SiLU."""

    alpha: float = 1.0

    def formula(self, x: Term) -> Term:
        return x * (x * self.alpha).apply(Sigmoid())


class Softplus(Activation):
    """`log(1 + exp(x))`, without overflow."""

    def formula(self, x: Term) -> Term:
        return x.apply(Maximum(), 0) + (-x.apply(Abs())).apply(Exp()).apply(Log1p())


class Softsign(Activation):
    """`x / (1 + |x|)`."""

    def formula(self, x: Term) -> Term:
        return x / (x.apply(Abs()) + 1)


class Mish(Activation):
    """`x * tanh(softplus(x))`."""

    def formula(self, x: Term) -> Term:
        # With e = exp(x), the tanh is n / (n + 2) for n = e * (e + 2). From 20 on it is 1, even in f64.
        power = x.apply(Minimum(), 20).apply(Exp())
        numerator = power * (power + 2)
        return x * (numerator / (numerator + 2))


class PRelu(Composite):
    """`slope * x` below zero. The slope broadcasts to `x`."""

    acl_class = AclClass.SIMPLE

    def decompose(self, builder: Builder, x: Value, slope: Value) -> Value:
        source = Term(builder, x)
        scaled = source * slope
        require(scaled.shape == x.shape, "the slope must broadcast to the source's shape")
        return (source < 0).select(scaled, source).value
