"""Calls to NVIDIA's instructions, or to their twins. The `.cl` files here define both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from tvm import tirx

from sketchfuse.ir import ops
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.types import DType

from ...target.device import DeviceProfile
from ..code import Code, Expr, element_type, lanes_of, vector_type
from ..elements import Elements
from ..memory import Registers
from ..scalar.storage import register_type
from ..scalar.vector import Vector
from .code import helper_text

_APPROXIMATED_WIDTHS = (1, 2, 4, 8)
"""Those that vectors.cl has its functions for."""

_APPROXIMATIONS: dict[type[Elementwise], str] = {
    ops.Erf: "sf_erf",
    ops.Exp: "sf_exponential",
    ops.Sigmoid: "sf_sigmoid",
    ops.Maximum: "sf_maximum",
    ops.Minimum: "sf_minimum",
}


@dataclass(frozen=True, eq=False)
class ApproximateElements(Elements):
    """Where results keep 11 bits anyway, some functions take the fast instructions. NaN and infinities stay right."""

    def apply(self, operator: Elementwise, dtype: DType, *operands: Expr) -> Expr:
        name, count = _APPROXIMATIONS.get(type(operator)), max(map(lanes_of, operands))
        if name is None or dtype.arithmetic != DType.F32 or count not in _APPROXIMATED_WIDTHS:
            return super().apply(operator, dtype, *operands)
        first, *others = Vector.alike(self.code, operands)
        return first.call(_for_lanes(name, count), *others).expr


def to_halves(code: Code, value: Expr, saturates: bool) -> Expr:
    """Two, four or eight floats as the words that hold them as halves."""
    vector = Vector.of(code, value)
    vector = vector.call(_for_lanes("sf_saturate", vector.lanes)) if saturates else vector
    words = vector_type("uint32", vector.lanes // 2)
    return code.bind(tirx.call_pure_extern(words, f"sf_narrow{vector.lanes}", vector.expr))


def from_halves(code: Code, words: Expr) -> Expr:
    count = 2 * lanes_of(words)
    return code.bind(tirx.call_pure_extern(vector_type("float32", count), f"sf_widen{count}", words))


def address(code: Code, buffer: Any, position: Index) -> Expr:
    return address_of(tirx.BufferLoad(buffer, [code.index(position)]))


class Instructions:
    """Those that a warp, or a whole work-group, must come to together. Local memory is in cells of 16 bytes."""

    def __init__(self, code: Code, profile: DeviceProfile, shared_cells: Callable[[], Any]) -> None:
        """`shared_cells` gives the local memory through which twins see other lanes."""
        self._code, self._profile, self._shared_cells = code, profile, cache(shared_cells)
        self._wgmma_shapes: dict[tuple[str, int], None] = {}

    @property
    def definitions(self) -> tuple[str, ...]:
        """The OpenCL C that the calls so far need."""
        twins = self._profile.twins
        shapes = ((_wgmma_twin if twins else _wgmma)(*shape) for shape in self._wgmma_shapes)
        return helper_text("twins.cl" if twins else "ptx.cl"), helper_text("vectors.cl"), *shapes

    @property
    def uses_wgmma(self) -> bool:
        return bool(self._wgmma_shapes)

    def copy(self, cell: Expr, source: Expr, is_inside: Expr | bool, is_reused: bool) -> None:
        """Starts to copy a cell from global memory, or to fill it with zeros. What is reused goes through the cache."""
        inside = int(is_inside) if isinstance(is_inside, bool) else is_inside
        self._do("sf_copy_cached" if is_reused else "sf_copy", cell, source, inside)

    def commit_copies(self) -> None:
        self._do("sf_commit_copies")

    def await_copies(self, pending: int) -> None:
        """Until only this many of the work-item's commits are still on their way."""
        self._do("sf_await_copies", pending)

    def shuffle(self, value: Expr, distance: int) -> Expr:
        """The floats of the lane whose number differs from this one's in the bits of `distance`."""
        code = self._code
        parts = (self._across("float32", "sf_shuffle", lane.expr, distance) for lane in Vector.of(code, value).split())
        return Vector.join([Vector.of(code, part) for part in parts]).expr

    def load_matrices(self, cell: Expr, transposed: bool = False) -> Expr:
        return self._across("uint32x4", "sf_load_transposed" if transposed else "sf_load_matrices", cell)

    def mma(self, operand: str, left: Expr, right: Expr, sums: Expr) -> Expr:
        return self._across(vector_type(element_type(sums), 4), f"sf_mma_{operand}", left, right, sums)

    def has_wgmma(self) -> Expr:
        """A constant once the program is built."""
        return tirx.call_pure_extern("bool", "sf_has_wgmma")

    def publish_copies(self) -> None:
        """Lets `wgmma` see what this work-item has put in local memory."""
        self._do("sf_publish_copies")

    def start_wgmma(self, sums: Registers) -> None:
        self._pin(sums)
        self._do("sf_start_wgmma")

    def wgmma(self, operand: str, columns: int, sums: Expr, left: Expr, block: Expr, start: Index, line: int) -> None:
        """`sums` and `block` are addresses. `start` and `line` are in cells."""
        self._wgmma_shapes[operand, columns] = None
        self._do(f"sf_wgmma_{operand}_{columns}", sums, left, block, self._code.index(start), line, *self._shared())

    def commit_wgmma(self) -> None:
        self._do("sf_commit_wgmma")

    def await_wgmma(self, sums: Registers) -> None:
        self._do("sf_await_wgmma")
        self._pin(sums)

    def _pin(self, sums: Registers) -> None:
        with self._code.loop("sum", sums.count, unroll=True) as number:
            sums[number] = tirx.call_extern("float32x4", "sf_pin", sums[number])

    def _across(self, type: str, name: str, *arguments: Expr) -> Expr:
        return self._code.bind(tirx.call_extern(type, name, *arguments, *self._shared()))

    def _do(self, name: str, *arguments: Expr) -> None:
        self._code.append(tirx.Evaluate(tirx.call_extern("void", name, *arguments)))

    def _shared(self) -> list[Expr]:
        return [address(self._code, self._shared_cells(), 0)] if self._profile.twins else []


def address_of(element: Expr) -> Expr:
    """TVM's own would point at a vector's scalars. The type is a number in name only."""
    return tirx.call_pure_extern("int32", "&", element)


def joined(code: Code, *parts: Expr) -> Expr:
    return Vector.join([Vector.of(code, part) for part in parts]).expr


def picked(code: Code, vector: Expr, *lanes: int) -> Expr:
    return Vector.of(code, vector).pick(lanes).expr


def viewed(code: Code, vector: Expr, dtype: DType) -> Expr:
    return Vector.of(code, vector).view(register_type(dtype)).expr


def scaled(code: Code, floats: Expr, factor: float) -> Expr:
    return (Vector.of(code, floats) * factor).expr


def flipped(code: Code, number: Index, bits: Index, below: int) -> Index:
    """`number` with `bits` flipped. Both are under `below`, which is a power of two."""
    return code.name(tirx.BitwiseXor(code.index(number), code.index(bits)), below)


def _for_lanes(name: str, count: int) -> str:
    return name if count == 1 else f"{name}{count}"


def _wgmma(operand: str, columns: int) -> str:
    """PTX names each sum, so there is a function for each width."""
    count = columns // 2
    sums = ", ".join(f"%{number}" for number in range(count))
    left = ", ".join(f"%{count + number}" for number in range(4))
    # The last operands say to add to the sums, to keep both signs and, for halves, not to transpose.
    depth, flags = (16, "1, 1, 1, 0") if operand == "f16" else (8, "1, 1, 1")
    return f"""
SF_INLINE void sf_wgmma_{operand}_{columns}(float4 *sums, uint4 left, __local float4 *block, int start, int line) {{
  float {", ".join(f"s{number} = sums[{number // 4}].s{number % 4}" for number in range(count))};
  asm volatile(SF_90A "wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{operand}.{operand} "
               "{{{sums}}}, {{{left}}}, %{count + 4}, {flags};"
               : {", ".join(f'"+f"(s{number})' for number in range(count))}
               : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(sf_describe(block + start, line)) : "memory");
  {" ".join(f"sums[{at // 4}] = (float4)(s{at}, s{at + 1}, s{at + 2}, s{at + 3});" for at in range(0, count, 4))}
}}
"""


def _wgmma_twin(operand: str, columns: int) -> str:
    return (
        f"#define sf_wgmma_{operand}_{columns}(sums, left, block, start, line, shared) "
        f"sf_wgmma(sums, {columns // 8}, left, block, start, line, {int(operand == 'f16')}, shared)\n"
    )
