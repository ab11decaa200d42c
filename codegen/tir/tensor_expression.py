"""A sketch as TVM tensor expressions: what its kernel computes, with no schedule. It is for reading."""

from collections.abc import Callable, Mapping
from typing import Any

from tvm import te, tirx

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.conditional_reads import Lookup
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.generators import Generator
from sketchfuse.ir.ops.components.index_maps import Subscripts, replace_at
from sketchfuse.ir.ops.components.reductions import Combining
from sketchfuse.ir.types import broadcast_subscripts

from .code import Expr, within_shape

_REDUCERS = {
    "sum": te.sum,
    "max": te.max,
    "min": te.min,
    "product": te.comm_reducer(lambda x, y: x * y, lambda type: tirx.const(1, type)),
}
_BUILT_IN: Mapping[type, Callable[..., Expr]] = {
    ops.Add: tirx.Add, ops.Sub: tirx.Sub, ops.Mul: tirx.Mul, ops.Div: tirx.Div, ops.Where: tirx.Select,
    ops.Copy: lambda x: x,
}  # fmt: skip


def tensor_expression(sketch: Sketch) -> str:
    """One stage for each component, as TVMScript. Functions that TVM lacks or defines otherwise appear as calls."""
    scope = _Scope()
    for value in sketch.inputs:
        scope.tensors[value] = te.placeholder(scope.shape(value), str(value.dtype.numpy), value.name)
    for node in sketch.nodes:
        scope.compute(node)
    return str(te.create_prim_func([scope.tensors[value] for value in (*sketch.inputs, *sketch.outputs)]).script())


class _Scope:
    def __init__(self) -> None:
        self.tensors: dict[Value, Any] = {}
        self.leaves: dict[index.Symbol | index.Variable, Expr] = {}

    def shape(self, value: Value) -> list[Expr]:
        return [self.index(extent) for extent in value.shape]

    def index(self, subscript: Index) -> Expr:
        total = tirx.IntImm("int64", 0)
        for monomial, factor in index.terms(subscript):
            term = tirx.IntImm("int64", factor)
            for atom in monomial:
                if isinstance(atom, index.Quotient | index.Minimum):
                    operation = tirx.floordiv if isinstance(atom, index.Quotient) else tirx.min
                    term *= operation(self.index(atom.left), self.index(atom.right))
                else:
                    term *= self.leaves.setdefault(atom, tirx.Var(atom.name, "int64"))
            total += term
        return total

    def named(self, value: Expr, extent: Index) -> Index:
        leaf = index.Variable(f"subscript{len(self.leaves)}", extent)
        self.leaves[leaf] = value
        return index.of(leaf)

    def read(self, value: Value, at: Subscripts, fill: Expr = None) -> Expr:
        if value not in self.tensors:
            assert value.data is not None
            element = tirx.const(value.data.item(), str(value.dtype.numpy))
        else:
            element = self.tensors[value](*map(self.index, at))
        pairs = within_shape(at, value.shape)
        tests = [self.index(left) <= self.index(right) for left, right in pairs if not index.at_most(left, right)]
        return tirx.if_then_else(tirx.all(*tests), element, fill) if fill is not None and tests else element

    def compute(self, node: Node) -> None:
        result = node.output

        def element(*axes: Expr) -> Expr:
            return self._element(node, tuple(map(self.named, axes, result.shape)))

        self.tensors[result] = te.compute(self.shape(result), element, result.name)

    def _reduction(self, extents: tuple[Index, ...]) -> tuple[list[Any], Subscripts]:
        axes = [
            te.reduce_axis((self.index(0), self.index(extent)), f"k{number}") for number, extent in enumerate(extents)
        ]
        return axes, tuple(self.named(axis.var, extent) for axis, extent in zip(axes, extents, strict=True))

    def _element(self, node: Node, at: Subscripts) -> Expr:
        operator, inputs, dtype = node.operator, node.inputs, str(node.output.dtype.numpy)
        zero = tirx.const(0, dtype)
        match operator:
            case Contraction():
                return self._product(node, at, dtype)
            case Combining():
                return self._combination(node, operator, at)
            case ops.CumulativeSum(axis):
                axes, (step,) = self._reduction((node.output.shape[axis],))
                earlier = self.index(step) <= self.index(at[axis])
                return te.sum(tirx.Select(earlier, self.read(inputs[0], replace_at(at, axis, step)), zero), axes)
            case Generator():
                return self.index(operator.element(at))
            case Lookup(axis):
                table, positions = inputs
                given = self.read(positions, operator.position(at, table.rank, positions.rank)).astype("int64")
                position = self.named(tirx.floormod(given, self.index(table.shape[axis])), table.shape[axis])
                return self.read(table, operator.source(at, table.rank, position))
            case ops.Concat(axis):
                element, start = zero, at[axis]
                for operand in inputs:
                    element = self.read(operand, replace_at(at, axis, start), element)
                    start -= operand.shape[axis]
                return element
            case ops.Pad(before, mode="constant"):
                fill = self.read(inputs[1], ()) if inputs[1:] else zero
                return self.read(inputs[0], tuple(a - b for a, b in zip(at, before, strict=True)), fill)
        operands = [self.read(*element) for element in placement.operands_at(node, at)]
        if isinstance(operator, ops.Cast):
            return operands[0].astype(dtype)
        if not isinstance(operator, Elementwise):
            return operands[0]
        built_in = _BUILT_IN.get(type(operator))
        return built_in(*operands) if built_in else tirx.call_pure_extern(dtype, operator.name, *operands)

    def _product(self, node: Node, at: Subscripts, dtype: str) -> Expr:
        product, (left, right) = Product.of(node), node.inputs
        axes, (*tap, channel) = self._reduction((*product.window, product.channels))
        if product.sliding:
            places = (product.sliding.position(axis, at[axis + 2], offset) for axis, offset in enumerate(tap))
            source = (at[0], at[1] // product.columns * product.channels + channel, *places)
            seen = self.read(left, source, tirx.const(product.operator.fill, str(left.dtype.numpy)))
            return te.sum(seen.astype(dtype) * self.read(right, (at[1], channel, *tap)).astype(dtype), axes)
        first, second = (*at[:-1], channel), (*at[:-2], channel, at[-1])
        factors = [
            self.read(value, broadcast_subscripts(subscripts, value.shape)).astype(dtype)
            for value, subscripts in ((left, first), (right, second))
        ]
        return te.sum(factors[0] * factors[1], axes)

    def _combination(self, node: Node, operator: Combining, at: Subscripts) -> Expr:
        (operand,) = node.inputs
        if isinstance(operator, ops.Window):
            axes, taps = self._reduction(operator.size)
            source = tuple(
                operator.sliding.position(axis, place, tap)
                for axis, (place, tap) in enumerate(zip(at, taps, strict=True))
            )
        else:
            axes, steps = self._reduction(
                tuple(old if new == 1 else 1 for old, new in zip(operand.shape, node.output.shape, strict=True))
            )
            source = tuple(place + step for place, step in zip(at, steps, strict=True))
        fill = tirx.const(operator.identity(operand.dtype), str(operand.dtype.numpy))
        return _REDUCERS[operator.kind](self.read(operand, source, fill), axes)
