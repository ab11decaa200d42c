"""Arithmetic on scalars and vectors of TIR that means exactly what it says.

TVM's own operators fold `x * 0` and `x + 0`, take `x != x` as false on CPUs, and let overflow be
undefined. These do none of that, and bind each result, so that a formula may use it any number of times.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from tvm import tirx

from sketchfuse.ir.index import ceiling_divide

from ...target.cpu import CpuTarget
from ..code import Code, Expr, convert, element_type, lanes_of, vector_type, widen

Operand: TypeAlias = "Vector | float"

DEEPEST_CHAIN = 3
"""TVM's LLVM back end expands each bound value into a tree and simplifies that, in time exponential in its depth."""

ROUNDER, DOUBLE_ROUNDER = 1.5 * 2**23, 1.5 * 2**52
"""Added to a float32 or a float64 that is not too large, they leave the nearest whole number in the low bits. Ties go
to the even one."""
CURRENT_ROUNDING = 4
"""The operand that tells an AVX-512 instruction to round in the thread's own mode."""
ROUNDED_PRODUCT = "sf_product_"
"""With the name of a type after it, an OpenCL function that the backend defines."""

_OPENCL_FLOATS = {2: "half", 4: "float", 8: "double"}
_OPENCL_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


def immediate(number: float, element: str) -> Expr:
    if element.startswith("float"):
        with np.errstate(over="ignore"):
            return tirx.FloatImm(element, float(np.dtype(element).type(number)))
    return tirx.const(int(number), element)


def exact(code: Code, value: Expr) -> Expr:
    """The value, or its bits if it is a constant that TVM would print wrongly in OpenCL C."""
    if isinstance(code.target, CpuTarget) or not isinstance(value, tirx.FloatImm | tirx.IntImm):
        return value
    element = element_type(value)
    if _prints_rightly(value.value, element):
        return value
    number = np.dtype(element).type(value.value)
    unsigned = f"uint{8 * number.itemsize}"
    return tirx.call_pure_extern(element, f"as_{opencl_type(element)}", immediate(number.view(unsigned), unsigned))


def _prints_rightly(number: float, element: str) -> bool:
    """TVM prints seven digits of a float, INFINITY and NAN as float, and the smallest int32 as a long."""
    if not element.startswith("float"):
        return (element, number) != ("int32", -(1 << 31))
    as_element = np.dtype(element).type
    if not math.isfinite(as_element(number)):
        return element == "float32"
    return bool(as_element(f"{number:e}") == as_element(number))


def opencl_type(element: str, count: int = 1) -> str:
    kind, size = np.dtype(element).kind, np.dtype(element).itemsize
    name = (_OPENCL_FLOATS if kind == "f" else _OPENCL_INTEGERS)[size]
    return f"{'u' if kind == 'u' else ''}{name}{count if count > 1 else ''}"


@dataclass(frozen=True, eq=False)
class Mask:
    """A truth in each lane. It is never bound, since TVM's type for it in OpenCL C is not a comparison's."""

    expr: Expr

    def __and__(self, other: Mask) -> Mask:
        return Mask(tirx.And(self.expr, other.expr))

    def __or__(self, other: Mask) -> Mask:
        return Mask(tirx.Or(self.expr, other.expr))

    def __invert__(self) -> Mask:
        return Mask(tirx.Not(self.expr))

    def select(self, chosen: Operand, otherwise: Operand) -> Vector:
        """At least one side is a Vector."""
        model = chosen if isinstance(chosen, Vector) else otherwise
        assert isinstance(model, Vector)
        return model.bound(tirx.Select(self.expr, model.like(chosen).expr, model.like(otherwise).expr))


@dataclass(frozen=True, eq=False)
class Vector:
    """One or more lanes. The operands of an operation have one type; a Python number takes the other's."""

    code: Code
    expr: Expr
    literal: float | None = None
    """The value of every lane, if it is known now."""

    @staticmethod
    def of(code: Code, value: Expr, count: int = 1) -> Vector:
        if isinstance(value, tirx.FloatImm | tirx.IntImm):
            return Vector(code, widen(exact(code, value), count), value.value)
        return Vector(code, code.bind(widen(code.bind(value), count)))

    @staticmethod
    def alike(code: Code, values: Sequence[Expr]) -> list[Vector]:
        """Each in as many lanes as the widest has."""
        count = max(map(lanes_of, values))
        return [Vector.of(code, value, count) for value in values]

    @property
    def element(self) -> str:
        return element_type(self.expr)

    @property
    def lanes(self) -> int:
        return lanes_of(self.expr)

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.element).itemsize

    @property
    def is_float(self) -> bool:
        return self.element.startswith("float")

    @property
    def is_unsigned(self) -> bool:
        return self.element.startswith("uint")

    @property
    def on_cpu(self) -> bool:
        return isinstance(self.code.target, CpuTarget)

    @property
    def on_arm(self) -> bool:
        return isinstance(self.code.target, CpuTarget) and self.code.target.architecture == "aarch64"

    def has_feature(self, feature: str) -> bool:
        return isinstance(self.code.target, CpuTarget) and feature in self.code.target.features

    def bound(self, value: Expr) -> Vector:
        """Any expression as a Vector of the same code, computed once."""
        code = self.code
        if not self.on_cpu:
            return Vector(code, code.bind(value))
        used = tirx.analysis.undefined_vars(value)
        depth = 1 + max((code.remember(("depth", variable.name), lambda: 0) for variable in used), default=0)
        # The same simplifier raises errors on integers that wrap, and on a divisor that it finds to be 0.
        if depth > DEEPEST_CHAIN or isinstance(value, tirx.Div) or not element_type(value).startswith("float"):
            return Vector(code, value).opaque()
        variable = code.bind(value)
        code.record(("depth", variable.name), depth)
        return Vector(code, variable)

    def opaque(self) -> Vector:
        """The same value, hidden from TVM's simplifier by a trip through memory that LLVM removes."""
        return Vector(self.code, self.cell().get().expr, self.literal) if self.on_cpu else self

    def like(self, operand: Operand, element: str | None = None) -> Vector:
        """A number in as many lanes as this has."""
        if isinstance(operand, Vector):
            return operand
        return Vector.of(self.code, immediate(operand, element or self.element), self.lanes)

    def cell(self) -> Cell:
        """A variable that starts with this value."""
        cell = Cell(self.code, self.code.allocate("cell", vector_type(self.element, self.lanes), 1))
        cell.set(self)
        return cell

    # Types and lanes

    def to(self, element: str) -> Vector:
        """As C converts. A float must lie within the integer type."""
        return self if element == self.element else self.bound(convert(self.expr, element))

    def view(self, element: str) -> Vector:
        """The same bits as another type."""
        if element == self.element:
            return self
        if not self.on_cpu:
            return self.call(f"as_{opencl_type(element, self.lanes)}", element=element)
        return self.bound(tirx.reinterpret(vector_type(element, self.lanes), self.code.bind(self.expr)))

    def unsigned(self) -> Vector:
        return self.view(f"uint{self.bits}")

    def pick(self, picks: Sequence[int]) -> Vector:
        if list(picks) == list(range(self.lanes)):
            return self
        if self.lanes == 1:
            return self.bound(widen(self.expr, len(picks)))
        # TVM refuses a shuffle that gives more lanes than it takes.
        copies = [self.code.bind(self.expr)] * ceiling_divide(len(picks), self.lanes)
        return self.bound(self.code.shuffle(copies, picks))

    def split(self) -> list[Vector]:
        return [self.pick([lane]) for lane in range(self.lanes)]

    @staticmethod
    def join(parts: Sequence[Vector]) -> Vector:
        first, count = parts[0], sum(part.lanes for part in parts)
        if len(parts) == 1:
            return first
        if first.on_cpu:
            return first.bound(tirx.Shuffle([part.expr for part in parts], list(range(count))))
        # TVM would print a constructor in the manner of C++.
        literal = f"({opencl_type(first.element, count)})"
        operands = (part.expr for part in parts)
        return first.bound(tirx.call_pure_extern(vector_type(first.element, count), literal, *operands))

    def call(self, name: str, *others: Operand, element: str | None = None) -> Vector:
        """An LLVM intrinsic, an OpenCL built-in function or, on one lane, a function of the C library."""
        make = tirx.call_llvm_pure_intrin if name.startswith("llvm.") else tirx.call_pure_extern
        operands = [self.like(operand).expr for operand in (self, *others)]
        return self.bound(make(vector_type(element or self.element, self.lanes), name, *operands))

    def library(self, name: str, *others: Vector) -> Vector:
        """A function of math.h: built into OpenCL, but one call for each lane on a CPU."""
        if not self.on_cpu:
            return self.call(name, *others)
        name += "f" if self.bits == 32 else ""
        lanes = zip(self.split(), *(other.split() for other in others), strict=True)
        return Vector.join([first.call(name, *rest) for first, *rest in lanes])

    def instruction(self, name: str, *others: Operand) -> Vector:
        """A function of math.h that CPUs have an instruction for."""
        return self.call(f"llvm.{name}" if self.on_cpu else name, *others)

    # Arithmetic

    def _plain(self, node: Any, other: Operand) -> Vector:
        return self.bound(node(self.expr, self.like(other).expr))

    def _wrapping(self, node: Any, other: Operand) -> Vector:
        if self.is_float:
            return self._plain(node, other)
        # TVM promises LLVM that no integer overflows, signed or not; LLVM narrows this again, without the promise.
        # In C, unsigned types wrap, but the narrow ones are first promoted to int.
        work = f"int{2 * self.bits}" if self.on_cpu else f"uint{max(self.bits, 32)}"
        left, right = (convert(side.expr, work) for side in (self, self.like(other)))
        return self.bound(convert(node(left, right), self.element))

    def __add__(self, other: Operand) -> Vector:
        return self._wrapping(tirx.Add, other)

    def __sub__(self, other: Operand) -> Vector:
        return self._wrapping(tirx.Sub, other)

    def __mul__(self, other: Operand) -> Vector:
        return self._wrapping(tirx.Mul, other)

    def __truediv__(self, other: Operand) -> Vector:
        """Integers truncate, and trap where C's do; so does `%`."""
        return self._plain(tirx.Div, other)

    def __mod__(self, other: Operand) -> Vector:
        return self._plain(tirx.Mod, other)

    def __rsub__(self, other: float) -> Vector:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vector:
        return self.like(other) / self

    def __neg__(self) -> Vector:
        return self * -1 if self.is_float else 0 - self

    def __abs__(self) -> Vector:
        if self.is_float:
            return self.instruction("fabs")
        return self if self.is_unsigned else (self < 0).select(-self, self)

    def sqrt(self) -> Vector:
        return self.instruction("sqrt")

    def with_sign_of(self, other: Vector) -> Vector:
        return self.instruction("copysign", other)

    def multiply_add(self, factor: Operand, addend: Operand) -> Vector:
        """Rounded once if the processor has the instruction, and otherwise twice."""
        if self.on_cpu:
            return self.call("llvm.fmuladd", factor, addend)
        return self.bound(tirx.Add(tirx.Mul(self.expr, self.like(factor).expr), self.like(addend).expr))

    def rounded_product(self, factor: Vector) -> Vector:
        """One that is never fused with a sum that takes it."""
        if self.on_cpu:
            return (self * factor).call("llvm.arithmetic.fence")
        return self.call(ROUNDED_PRODUCT + opencl_type(self.element, self.lanes), factor)

    def polynomial(self, coefficients: Sequence[float]) -> Vector:
        """The lowest power comes first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.multiply_add(self, coefficient)
        return total

    def at_least(self, bound: Operand) -> Vector:
        """NaN stays NaN. x86's maximum gives its second operand if either is NaN, so this is one instruction."""
        if self.on_arm and self.is_float:
            return self.call("llvm.maximum", bound)
        return (self < bound).select(bound, self)

    def at_most(self, bound: Operand) -> Vector:
        if self.on_arm and self.is_float:
            return self.call("llvm.minimum", bound)
        return (self > bound).select(bound, self)

    def clamp(self, low: float, high: float) -> Vector:
        return self.at_least(low).at_most(high)

    # Bits

    def __and__(self, other: Operand) -> Vector:
        return self._plain(tirx.BitwiseAnd, other)

    def __or__(self, other: Operand) -> Vector:
        return self._plain(tirx.BitwiseOr, other)

    def __xor__(self, other: Operand) -> Vector:
        return self._plain(tirx.BitwiseXor, other)

    def __invert__(self) -> Vector:
        return self.bound(tirx.BitwiseNot(self.expr))

    def __lshift__(self, count: Operand) -> Vector:
        return self.unsigned()._plain(tirx.LShift, self.like(count).unsigned()).view(self.element)

    def __rshift__(self, count: Operand) -> Vector:
        return self._plain(tirx.RShift, count)

    # Comparisons: all are false for NaN.

    def __lt__(self, other: Operand) -> Mask:
        return Mask(tirx.LT(self.expr, self.like(other).expr))

    def __le__(self, other: Operand) -> Mask:
        return Mask(tirx.LE(self.expr, self.like(other).expr))

    def __gt__(self, other: Operand) -> Mask:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Mask:
        return self.like(other) <= self

    def equals(self, other: Operand) -> Mask:
        return Mask(tirx.EQ(self.expr, self.like(other).expr))

    def is_nan(self) -> Mask:
        return ~self.equals(self)


@dataclass(frozen=True, eq=False)
class Cell:
    """Carries a vector out of a loop or a branch."""

    code: Code
    buffer: Any

    def get(self) -> Vector:
        return Vector.of(self.code, tirx.BufferLoad(self.buffer, [self.code.index(0)]))

    def set(self, value: Vector) -> None:
        self.code.append(tirx.BufferStore(self.buffer, value.expr, [self.code.index(0)]))
