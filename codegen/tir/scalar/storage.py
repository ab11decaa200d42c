"""Moves elements between memory and registers.

In registers the 16-bit floats are float32, the 4-bit codes are bytes, and a bool is a uint8 that holds 0 or 1.
"""

import math
from typing import Any

from tvm import tirx

from sketchfuse.ir.types import DType

from ...target.cpu import CpuTarget
from ..code import Code, Expr, element_type, lanes_of, vector_type
from . import codes, halves
from .vector import Vector, exact, immediate

__all__ = ["constant", "exact", "load", "register_type", "saturate", "storage_type", "store"]

ADDRESS_SPACES = {"global": "__global", "shared": "__local", "local": "__private"}


def register_type(dtype: DType) -> str:
    return "uint8" if dtype == DType.BOOL else str(dtype.arithmetic.numpy)


def storage_type(code: Code, dtype: DType) -> str:
    """The element type of a buffer that holds `dtype`. With float16, TVM would demand cl_khr_fp16."""
    return register_type(dtype) if dtype.arithmetic == dtype or dtype.is_nibble else "uint16"


def constant(value: Any, dtype: DType) -> Expr:
    """Pass it through `exact`, unless it goes only to `store` or `functions.apply`."""
    return immediate(value, register_type(dtype))


def load(code: Code, buffer: Any, position: Expr, dtype: DType) -> Expr:
    """`position` is a scalar, a ramp or any vector of positions."""
    if isinstance(code.target, CpuTarget):
        return _decode(Vector.of(code, tirx.BufferLoad(buffer, [position])), dtype).expr
    return Vector.join([_load_run(code, buffer, start, count, dtype) for start, count in _runs(code, position)]).expr


def store(code: Code, buffer: Any, position: Expr, value: Expr, dtype: DType) -> None:
    vector = Vector.of(code, value, lanes_of(position)).to(register_type(dtype))
    if isinstance(code.target, CpuTarget):
        code.append(tirx.BufferStore(buffer, _encode(vector, dtype).expr, [position]))
        return
    runs = _runs(code, position)
    for (start, _), part in zip(runs, vector.split() if len(runs) > 1 else [vector], strict=True):
        _store_run(buffer, start, part, dtype)


def saturate(code: Code, value: Expr, dtype: DType) -> Expr:
    """A float32 that stays finite when it is stored in 16 bits. Infinities and NaN stay as they are."""
    x, largest = Vector.of(code, value), halves.LARGEST[dtype]
    return abs(x).equals(math.inf).select(x, x.clamp(-largest, largest)).expr


def _decode(stored: Vector, dtype: DType) -> Vector:
    if dtype == DType.BOOL:
        # A caller in C may mean true by any byte but 0.
        return stored.at_most(1)
    if dtype.is_nibble:
        return codes.nibble(stored)
    return stored if dtype.arithmetic == dtype else halves.decode(stored, dtype)


def _encode(value: Vector, dtype: DType) -> Vector:
    if dtype.is_nibble:
        return value & 15
    return value if dtype.arithmetic == dtype else halves.encode(value, dtype)


# On OpenCL, TVM moves a vector in one piece only where it can prove the alignment, which vloadn does not need.


def _runs(code: Code, position: Expr) -> list[tuple[Expr, int]]:
    """The start and length of each run of neighbours: one for the whole vector, or one for each lane."""
    count = lanes_of(position)
    if count == 1:
        return [(position, 1)]
    if not isinstance(position, tirx.Ramp):
        return [(lane.expr, 1) for lane in Vector.of(code, position).split()]
    if isinstance(position.stride, tirx.IntImm) and position.stride.value == 1:
        return [(position.base, count)]
    base, stride = code.bind(position.base), code.bind(position.stride)
    return [(base + stride * lane, 1) for lane in range(count)]


def _load_run(code: Code, buffer: Any, start: Expr, count: int, dtype: DType) -> Vector:
    if count == 1 and dtype != DType.F16:
        return _decode(Vector.of(code, tirx.BufferLoad(buffer, [start])), dtype)
    element = "float32" if dtype == DType.F16 else storage_type(code, dtype)
    name, address = _access("vload", buffer, start, count, dtype)
    loaded = Vector.of(code, tirx.call_extern(vector_type(element, count), name, 0, address))
    return loaded if dtype == DType.F16 else _decode(loaded, dtype)


def _store_run(buffer: Any, start: Expr, value: Vector, dtype: DType) -> None:
    stored = value if dtype == DType.F16 else _encode(value, dtype)
    if value.lanes == 1 and dtype != DType.F16:
        value.code.append(tirx.BufferStore(buffer, stored.expr, [start]))
        return
    name, address = _access("vstore", buffer, start, value.lanes, dtype)
    value.code.append(tirx.Evaluate(tirx.call_extern("void", name, stored.expr, 0, address)))


def _access(verb: str, buffer: Any, start: Expr, count: int, dtype: DType) -> tuple[str, Expr]:
    """The built-in function that moves a run, and its pointer."""
    address = tirx.address_of(tirx.BufferLoad(buffer, [start]))
    if dtype != DType.F16:
        return f"{verb}{count}", address
    # The cast is printed as a call. Its type is a number in name only: TVM would turn a handle into void*.
    as_halves = tirx.call_pure_extern(element_type(start), f"({ADDRESS_SPACES[buffer.scope()]} half*)", address)
    return f"{verb}_half{count if count > 1 else ''}", as_halves
