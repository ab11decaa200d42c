"""Operands of a micro-kernel that takes several steps of depth at once. Those of one lane fill a 32-bit word."""

from tvm import tirx

from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ...tile.microkernel import MicroKernel
from ..code import Code, Expr, lanes_of, vector_type, widen
from ..memory import StridedArray
from ..scalar.storage import register_type
from ..vectors import lanes

_LLVM_TYPES = {DType.F32: "float", DType.I32: "i32"}


def load_words(array: StridedArray, address: Index, kernel: MicroKernel, count: int) -> Expr:
    elements = tirx.BufferLoad(array.buffer, [array.code.index(address + lanes(kernel.depth * count))])
    return array.code.bind(tirx.reinterpret(vector_type("uint32", count), elements))


def multiply_words(kernel: MicroKernel, left: Expr, right: Expr, total: Expr) -> Expr:
    """The function must import the kernel's `wrapper`."""
    count = lanes_of(right)
    result = vector_type(register_type(kernel.accumulator), count)
    return tirx.call_pure_extern(result, kernel.name, total, right, widen(left, count))


def part_of_words(code: Code, words: Expr, kernel: MicroKernel, part: int) -> Expr:
    """One element of each word, in the accumulator's type. A bfloat16 is the top half of a float32."""
    assert (kernel.operand, kernel.accumulator) == (DType.BF16, DType.F32)
    count = lanes_of(words)
    shifted = tirx.LShift(words, widen(tirx.const(16, "uint32"), count))
    masked = tirx.BitwiseAnd(words, widen(tirx.const(0xFFFF0000, "uint32"), count))
    return code.bind(tirx.reinterpret(vector_type("float32", count), masked if part else shifted))


def wrapper(kernel: MicroKernel) -> str:
    """LLVM IR for a function that takes the operands as words, since TVM cannot spell every operand type."""
    assert kernel.instruction is not None
    name, count = kernel.instruction.name, kernel.instruction.lanes
    total, words = f"<{count} x {_LLVM_TYPES[kernel.accumulator]}>", f"<{count} x i32>"
    operand = f"<{count * kernel.depth} x {kernel.instruction.operand}>"
    return f"""
declare {total} @{name}({total}, {operand}, {operand})
define {total} @{kernel.name}({total} %total, {words} %right, {words} %left) alwaysinline nounwind {{
  %b = bitcast {words} %right to {operand}
  %a = bitcast {words} %left to {operand}
  %sum = call {total} @{name}({total} %total, {operand} %b, {operand} %a)
  ret {total} %sum
}}
"""
