"""Operands of a micro-kernel that takes several steps of depth at once. They travel as 32-bit words."""

from collections.abc import Sequence

from tvm import tirx

from sketchfuse.ir.index import Index
from sketchfuse.ir.types import DType

from ...tile.microkernel import WORD_BITS, MicroKernel
from ..code import Code, Expr, convert, lanes_of, vector_type, widen
from ..memory import StridedArray
from ..scalar.storage import register_type
from ..scalar.vector import Vector
from ..vectors import lanes

_LLVM_TYPES = {DType.F32: "float", DType.I32: "i32"}


def load_words(array: StridedArray, address: Index, kernel: MicroKernel, count: int) -> Expr:
    """One step of `count` rows or columns. Elements that are stored narrower than the instruction takes are widened."""
    elements = tirx.BufferLoad(array.buffer, [array.code.index(address + lanes(kernel.depth * count))])
    if array.dtype.size < kernel.operand.size:
        elements = convert(elements, register_type(kernel.operand))
    words = count * kernel.depth * kernel.operand.size * 8 // WORD_BITS
    return array.code.bind(tirx.reinterpret(vector_type("uint32", words), elements))


def load_as(array: StridedArray, address: Index, element: str, size: int, count: int) -> Vector:
    """Elements of `size` bytes from an array of bytes."""
    loaded = tirx.BufferLoad(array.buffer, [array.code.index(address + lanes(size * count))])
    return Vector.of(array.code, tirx.reinterpret(vector_type(element, count), loaded)).opaque()


def words_of(code: Code, parts: Sequence[Expr], depth: int) -> Expr:
    """Words of `depth` fields that hold these integers, the first in the low bits, and zeros after the last."""
    count, bits = max(map(lanes_of, parts)), WORD_BITS // depth
    fields = []
    for number, part in enumerate(parts):
        given = Vector.of(code, part, count).opaque()
        field = given.to("int32")
        if not given.is_unsigned and bits < WORD_BITS:
            field &= (1 << bits) - 1
        fields.append(field << number * bits if number else field)
    total = fields[0]
    for field in fields[1:]:
        total |= field
    return total.unsigned().expr


def bytes_of(code: Code, words: Expr, dtype: DType) -> Expr:
    return code.bind(tirx.reinterpret(vector_type(register_type(dtype), 4 * lanes_of(words)), code.bind(words)))


def interleaved(code: Code, parts: Sequence[Expr], count: int, dtype: DType) -> Expr:
    """The first lane of each vector, then the second of each, and so on."""
    vectors = [code.bind(widen(part, count)) for part in parts]
    if (len(parts), dtype.size) == (4, 1):
        return bytes_of(code, words_of(code, vectors, 4), dtype)
    return code.bind(
        code.shuffle(vectors, [part * count + lane for lane in range(count) for part in range(len(parts))])
    )


def multiply_words(code: Code, kernel: MicroKernel, left: Expr, right: Expr, total: Expr) -> Expr:
    """For vectors of any length. The function must import the kernel's `wrapper`."""
    assert kernel.instruction is not None
    count, width = lanes_of(total), kernel.instruction.lanes
    first, second = (right, left) if kernel.right == DType.U8 else (left, right)
    result = vector_type(register_type(kernel.accumulator), width)

    def piece(vector: Expr, start: int) -> Expr:
        if (length := lanes_of(vector)) in (1, width):
            return widen(vector, width)
        return code.shuffle([code.bind(vector)], [(start + lane) % length for lane in range(width)])

    pieces = [
        tirx.call_pure_extern(result, kernel.name, *(piece(operand, start) for operand in (total, first, second)))
        for start in range(0, count, width)
    ]
    return pieces[0] if count == width else code.shuffle(list(map(code.bind, pieces)), range(count))


def part_of_words(code: Code, words: Expr, kernel: MicroKernel, part: int) -> Expr:
    """One element of each word, in the accumulator's type. A bfloat16 is the top half of a float32."""
    assert (kernel.operand, kernel.accumulator) == (DType.BF16, DType.F32)
    count = lanes_of(words)
    shifted = tirx.LShift(words, widen(tirx.const(16, "uint32"), count))
    masked = tirx.BitwiseAnd(words, widen(tirx.const(0xFFFF0000, "uint32"), count))
    return code.bind(tirx.reinterpret(vector_type("float32", count), masked if part else shifted))


def wrapper(kernel: MicroKernel) -> str:
    """LLVM IR for a function that takes the operands as words, since TVM cannot spell every operand type."""
    instruction = kernel.instruction
    assert instruction is not None
    name, count = instruction.name, instruction.lanes
    total, words = f"<{count} x {_LLVM_TYPES[kernel.accumulator]}>", f"<{count} x i32>"
    operand, halves = f"<{count * 4 // kernel.operand.size} x {instruction.operand}>", f"<{2 * count} x i16>"
    # The empty statement keeps LLVM from regrouping the additions of several steps, which spills the accumulators.
    addition = [f"%new = add {total} %total, %products", f'%sum = call {total} asm "", "=v,0"({total} %new) #0']
    if instruction.accumulates:
        steps = [f"%sum = call {total} @{name}({total} %total, {operand} %a, {operand} %b)"]
    elif instruction.widening:
        steps = [
            f"%pairs = call {halves} @{name}({operand} %a, {operand} %b)",
            f"%products = call {total} @{instruction.widening}({halves} %pairs, {halves} splat (i16 1))",
            *addition,
        ]
    else:
        steps = [f"%products = call {total} @{name}({operand} %a, {operand} %b)", *addition]
    lines = [
        f"define {total} @{kernel.name}({total} %total, {words} %first, {words} %second) alwaysinline nounwind {{",
        f"%a = bitcast {words} %first to {operand}",
        f"%b = bitcast {words} %second to {operand}",
        *steps,
        f"ret {total} %sum",
        "}",
        "attributes #0 = { nounwind memory(none) }",
    ]
    return "\n".join(lines)
