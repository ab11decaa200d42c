"""Exact rewrites that keep tensors in their codes for as long as possible."""

from collections.abc import Callable

import numpy as np

from sketchfuse.ir import index, ops
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.ops.components.conditional_reads import Lookup
from sketchfuse.ir.ops.components.index_maps import IndexMap
from sketchfuse.ir.ops.components.reductions import Combining
from sketchfuse.ir.ops.composites.integer_products import SIGN_BIT, with_other_sign
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, Shape

from ..rewriting import Rewriter, rewrite


def keep_codes(graph: Graph) -> Graph:
    """Dequantises after whatever only moves or selects elements, and not at all if the same codes would come back."""
    return rewrite(graph, _keep_codes)


def dequantiser(node: Node | None) -> Node | None:
    """The node, if it gives one real number for each of its codes."""
    is_plain = node is not None and type(node.operator) is ops.Dequantize
    return node if node and is_plain and node.inputs[0].shape == node.output.shape else None


def _keep_codes(rewriter: Rewriter, node: Node) -> Value | None:
    operator = node.operator
    if isinstance(operator, ops.Quantize):
        return _requantise(rewriter, operator, *node.inputs)
    source = dequantiser(rewriter.producer(node.inputs[0])) if node.inputs else None
    if source is None:
        return None
    codes, scale, zero = (Term(rewriter, value) for value in source.inputs)
    if scale.rank == zero.rank == 0:
        moved = _on_codes(rewriter, node, source)
        return moved and rewriter.add(source.operator, moved, scale.value, zero.value)
    if isinstance(operator, IndexMap):
        new_scale, new_zero = (_moved(part, operator, codes.shape, node.output.shape) for part in (scale, zero))
        if new_scale and new_zero:
            return codes.apply(operator).apply(source.operator, new_scale, new_zero).value
    return None


def _on_codes(rewriter: Rewriter, node: Node, source: Node) -> Value | None:
    """The node's result as codes, given that its first operand has one scale and one zero point."""
    operator, (codes, scale, zero), others = node.operator, source.inputs, node.inputs[1:]
    if isinstance(operator, IndexMap):
        return rewriter.add(operator, codes)
    if codes.dtype.is_nibble:
        return None  # Constants are stored two to a byte, and only a dequantiser reads those.
    if isinstance(operator, Lookup) or (isinstance(operator, ops.Pad) and operator.mode != "constant"):
        return rewriter.add(operator, codes, *others)
    if isinstance(operator, ops.Pad) and all(fill.data is not None and fill.data == 0 for fill in others):
        return rewriter.add(operator, codes, zero)
    if isinstance(operator, ops.Concat):
        sources = [dequantiser(rewriter.producer(value)) for value in node.inputs]
        if all(other and _are_equal(other.inputs[1:], (scale, zero)) for other in sources):
            return rewriter.add(operator, *(other.inputs[0] for other in sources if other))
    if _selects(node) and scale.data is not None and scale.data > 0 and _sees_an_element(node):
        return rewriter.add(operator, codes)
    return None


def _selects(node: Node) -> bool:
    return isinstance(node.operator, Combining) and node.operator.kind in ("max", "min")


def _sees_an_element(node: Node) -> bool:
    """The maximum of nothing is infinite, which no code stands for."""
    if any(index.bounds(extent)[0] < 1 for extent in node.inputs[0].shape):
        return False
    if not isinstance(window := node.operator, ops.Window):
        return True
    sides = zip(window.before, window.after, window.size, window.dilation, strict=True)
    return all(max(before, after) < (size if gap == 1 else 1) for before, after, size, gap in sides)


def _moved(parameter: Term, operator: IndexMap, old: Shape, new: Shape) -> Term | None:
    """A scale or zero point, for codes that have been through an index map."""
    if parameter.rank == 0:
        return parameter
    full = parameter.reshape((*(1,) * (len(old) - parameter.rank), *parameter.shape))
    if isinstance(operator, ops.Transpose):
        return full.apply(operator)
    if isinstance(operator, ops.Slice):
        return full if full.shape[operator.axis] == 1 else full.apply(operator)
    varying = [axis for axis, extent in enumerate(full.shape) if extent != 1]
    if isinstance(operator, ops.Reshape) and len(varying) == 1 and 0 not in new:
        extent, before = old[varying[0]], index.product(old[: varying[0]])
        # The axis may have become a part of a longer one, along which its entries then repeat.
        for axis, length in enumerate(new):
            outer = before // index.product(new[:axis])
            if outer * index.product(new[:axis]) == before and outer != 0 and length % (outer * extent) == 0:
                repeated = full.reshape((1, extent, 1)).broadcast((outer, extent, length // (outer * extent)))
                return repeated.reshape((length, *(1,) * (len(new) - axis - 1)))
    return None


def _requantise(rewriter: Rewriter, operator: ops.Quantize, x: Value, scale: Value, zero: Value) -> Value | None:
    producer = rewriter.producer(x)
    if (source := dequantiser(producer)) and _are_equal(source.inputs[1:], (scale, zero)) and scale.is_constant:
        return source.inputs[0] if np.all(scale.data) else None
    if producer and isinstance(producer.operator, ops.Concat) and scale.rank == zero.rank == 0:
        parts = (
            _requantise(rewriter, operator, part, scale, zero) or rewriter.add(operator, part, scale, zero)
            for part in producer.inputs
        )
        return None if rewriter.is_shared(x) else rewriter.add(producer.operator, *parts)
    return None


def _are_equal(firsts: tuple[Value, ...], seconds: tuple[Value, ...]) -> bool:
    return all(
        first is second
        or (first.type == second.type and first.data is not None and np.array_equal(first.data, second.data))  # type: ignore[arg-type]
        for first, second in zip(firsts, seconds, strict=True)
    )


def prefer_unsigned(graph: Graph) -> Graph:
    """Products take unsigned activations. So i8 codes are made as u8 in the first place, where a reader can use that.

    Each i8 tensor gets an unsigned twin, and whichever of the two nothing reads is dropped.
    """
    twins: dict[Value, Value] = {}

    def use_twins(rewriter: Rewriter, node: Node) -> Value | None:
        def twin(value: Value) -> Value | None:
            return with_other_sign(Term(rewriter, value)).value if value.is_constant else twins.get(value)

        if node.output.dtype == DType.I8 and (made := _unsigned(rewriter, node, twin)):
            twins[node.output] = made
        if dequantiser(node) and (codes := twins.get(node.inputs[0])):
            zero = with_other_sign(Term(rewriter, node.inputs[2])).value
            return rewriter.add(node.operator, codes, node.inputs[1], zero)
        if isinstance(node.operator, ops.Xor) and node.output.dtype == DType.U8 and _is_sign_bit(node.inputs[1]):
            cast = rewriter.producer(node.inputs[0])
            return twins.get(cast.inputs[0]) if cast and isinstance(cast.operator, ops.Cast) else None
        return None

    return rewrite(graph, use_twins)


def _is_sign_bit(value: Value) -> bool:
    return value.data is not None and value.rank == 0 and bool(value.data == SIGN_BIT)


def _unsigned(rewriter: Rewriter, node: Node, twin: Callable[[Value], Value | None]) -> Value | None:
    operator, inputs, name = node.operator, node.inputs, f"{node.output.name}.unsigned"
    if isinstance(operator, ops.Quantize):
        zero = with_other_sign(Term(rewriter, inputs[2])).value
        return rewriter.add(ops.Quantize(DType.U8), *inputs[:2], zero, name=name)
    keeps_order = _selects(node) or isinstance(operator, IndexMap | ops.Pad | ops.Concat | ops.Maximum | ops.Minimum)
    if not keeps_order:
        return None
    if isinstance(operator, ops.Pad) and operator.mode == "constant" and len(inputs) == 1:
        inputs = (*inputs, rewriter.constant(0, DType.I8))
    operands = list(map(twin, inputs))
    return rewriter.add(operator, *filter(None, operands), name=name) if all(operands) else None
