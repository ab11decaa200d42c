"""Products of bfloat16 operands, two channels to a lane, summed in float32."""

from tvm import tirx

from sketchfuse.ir.index import Index

from ..code import Code, Expr, lanes_of, vector_type, widen
from ..memory import StridedArray
from ..vectors import lanes

# TVM cannot spell the instruction's operand type, so a wrapper takes the pairs as integers.
DOT_PRODUCT = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @dot_pairs(<16 x float> %total, <16 x i32> %left, <16 x i32> %right) alwaysinline nounwind {
  %a = bitcast <16 x i32> %left to <32 x bfloat>
  %b = bitcast <16 x i32> %right to <32 x bfloat>
  %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %total, <32 x bfloat> %b, <32 x bfloat> %a)
  ret <16 x float> %sum
}
"""


def load_pairs(tensor: StridedArray, address: Index, count: int) -> Expr:
    """`count` neighbouring pairs, each as one 32-bit integer."""
    halves = tirx.BufferLoad(tensor.buffer, [tensor.code.index(address + lanes(2 * count))])
    return tensor.code.bind(tirx.reinterpret(vector_type("uint32", count), halves))


def dot_pairs(left: Expr, right: Expr, total: Expr) -> Expr:
    return tirx.call_pure_extern("float32x16", "dot_pairs", total, widen(left, 16), right)


def half_of_pairs(code: Code, pairs: Expr, half: int) -> Expr:
    """The first or second of each pair as float32, for CPUs that lack the instruction."""
    count = lanes_of(pairs)
    shifted = tirx.LShift(pairs, widen(tirx.const(16, "uint32"), count))
    masked = tirx.BitwiseAnd(pairs, widen(tirx.const(0xFFFF0000, "uint32"), count))
    return code.bind(tirx.reinterpret(vector_type("float32", count), masked if half else shifted))
