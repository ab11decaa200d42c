"""A concatenation as a conditional read: only the operand that holds an element is evaluated."""

from collections.abc import Callable

from tvm import tirx

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts, replace_at

from .code import Code, Expr
from .memory import Registers
from .scalar import storage
from .vectors import lanes


def read_concatenation(code: Code, node: Node, at: Subscripts, read: Callable[[Value, Subscripts], Expr]) -> Expr:
    assert isinstance(node.operator, ops.Concat)
    axis, dtype = node.operator.axis, node.output.dtype
    position, width = at[axis], code.width(at[axis])
    low, high = _least_and_greatest(code, position, node.output.shape[axis])
    element = Registers(code, "joined", dtype, lanes=max(map(code.width, at)))
    element[0] = storage.constant(0, dtype)

    def take(operand: Value, own: Subscripts, start: Index, stop: Index) -> None:
        def whole() -> None:
            element[0] = read(operand, own)

        def some_lanes() -> None:
            # Aligned neighbours cannot straddle an end of the operand that is aligned too.
            if high - low == width - 1 and (low - start) % width == (low - stop) % width == 0:
                return
            with code.when(code.at_most((start, high), (low + 1, stop), (start + 1, stop))):
                nearest = read(operand, replace_at(own, axis, index.clamp(own[axis], 0, stop - start - 1)))
                element[0] = code.select(code.at_most((start, position), (position + 1, stop)), nearest, element[0])

        if not (index.at_most(high + 1, start) or index.at_most(stop, low)):
            code.branch(code.at_most((start, low), (high + 1, stop)), whole, some_lanes)

    start: Index = 0
    for operand, own in placement.operands_at(node, at):
        take(operand, own, start, start + operand.shape[axis])
        start += operand.shape[axis]
    return code.bind(element[0])


def _least_and_greatest(code: Code, position: Index, extent: Index) -> tuple[Index, Index]:
    """Among the lanes."""
    width = code.width(position)
    if width == 1:
        return position, position
    if isinstance(step := code.lane_stride(position), int):
        first = position - step * lanes(width)
        last = first + step * (width - 1)
        return (first, last) if step > 0 else (last, first)
    low, high = (code.name(code.fold_lanes(code.index(position), end), extent) for end in (tirx.Min, tirx.Max))
    return low, high
