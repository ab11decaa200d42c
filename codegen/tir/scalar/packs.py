"""From floats to bytes by x86's saturating packs, which take several registers at a time."""

from tvm import tirx

from ...target.cpu import CpuTarget
from ..code import Expr, vector_type
from .vector import CURRENT_ROUNDING, Vector

_FAMILIES = {4: "sse2.{}.128", 8: "avx2.{}", 16: "avx512.{}.512"}
MOST_REGISTERS = 4


def best_lanes(target: CpuTarget, available: int) -> int:
    """How many of these results to narrow together. AVX-512 narrows one register well, and gains only with four."""
    registers = min(available // target.lanes(), MOST_REGISTERS)
    is_gain = target.architecture == "x86_64" and (target.lanes() < 16 or registers == MOST_REGISTERS)
    return registers * target.lanes() if is_gain else 0


def can_pack(x: Vector) -> bool:
    return isinstance(x.code.target, CpuTarget) and best_lanes(x.code.target, x.lanes) == x.lanes


def packed(steps: Vector, zero: Vector, element: str) -> Vector:
    """`round(steps) + zero`, saturated. NaN converts to the least integer, as does whatever is too large."""
    assert isinstance(steps.code.target, CpuTarget)
    width = steps.code.target.lanes()
    held = steps.at_most(1024)  # Past any byte, whatever the zero point, but far from too large.
    wholes = [_rounded(held.pick(range(start, start + width))) for start in range(0, steps.lanes, width)]
    halves = [
        _pack("packssdw", "int16", wholes[first], wholes[min(first + 1, len(wholes) - 1)])
        for first in range(0, len(wholes), 2)
    ]
    if zero.literal != 0:
        offset = zero.pick([0]).to("int16").pick([0] * 2 * width)
        halves = [half.call("llvm.sadd.sat", offset) for half in halves]
    mixed = _pack("packuswb" if element == "uint8" else "packsswb", element, halves[0], halves[-1])
    # Packs work within each 128 bits, so those hold four lanes of each register in turn.
    return mixed.pick([lane % width // 4 * 16 + lane // width * 4 + lane % 4 for lane in range(steps.lanes)])


def _rounded(x: Vector) -> Vector:
    if x.lanes < 16:
        return x.call("llvm.x86.sse2.cvtps2dq" if x.lanes == 4 else "llvm.x86.avx.cvt.ps2dq.256", element="int32")
    others = x.like(0, "int32").expr, tirx.const(-1, "int16"), tirx.const(CURRENT_ROUNDING, "int32")
    return _call(x, "llvm.x86.avx512.mask.cvtps2dq.512", vector_type("int32", 16), x.expr, *others)


def _pack(name: str, element: str, first: Vector, second: Vector) -> Vector:
    family = _FAMILIES[first.lanes * first.bits // 32].format(name)
    return _call(first, f"llvm.x86.{family}", vector_type(element, 2 * first.lanes), first.expr, second.expr)


def _call(model: Vector, name: str, result: str, *operands: Expr) -> Vector:
    return model.bound(tirx.call_llvm_pure_intrin(result, name, *operands))
