"""Computes the elements of a sketch's tensors, wherever a schedule asks for them.

Lowering builds the loops around a root, and gets any prologue and any epilogue from here. A plug-in's template does
the same with `read` and `finish`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tvm import tirx

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.sketch import Sketch, is_literal
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.conditional_reads import Lookup, Pad
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.generators import Generator
from sketchfuse.ir.ops.components.index_maps import IndexMap, Subscripts
from sketchfuse.ir.types import DType

from .code import Code, Expr, convert, lanes_of, widen, within_shape
from .concatenation import read_concatenation
from .lookups import checks_indices
from .memory import Registers, StridedArray
from .rounding import Products
from .scalar import functions, storage
from .scalar.vector import Vector
from .vectors import lanes


@dataclass(frozen=True, eq=False)
class Elements:
    code: Code
    sketch: Sketch
    stored: Callable[[Value], StridedArray]
    """The memory of the kernel's inputs and outputs."""
    report_bad_index: Callable[[Node, Index], None]
    """Given a lookup, and the extent of its axis."""
    products: Products
    """Those of the whole kernel."""
    held: Mapping[Value, StridedArray] = field(default_factory=dict)
    """Virtual tensors of which the schedule keeps a piece in memory of its own."""
    given: Mapping[Value, Expr] = field(default_factory=dict)
    """Values whose element is in hand, wherever it is asked for."""

    def within(self, part: Sketch, held: Mapping[Value, StridedArray], given: Mapping[Value, Expr]) -> Elements:
        """For one formula of a tile program."""
        return replace(self, sketch=part, held=held, given=given)

    def tensor(self, value: Value) -> StridedArray:
        return self.held[value] if value in self.held else self.stored(value)

    def constant(self, number: float, dtype: DType) -> Expr:
        return storage.constant(number, dtype)

    def apply(self, operator: Elementwise, dtype: DType, *operands: Expr) -> Expr:
        bound = [self.code.bind(operand) for operand in operands]
        return self.code.bind(functions.apply(self.code, operator, bound, dtype))

    def multiply_add(self, dtype: DType, left: Expr, right: Expr, total: Expr) -> Expr:
        """`left * right + total` as one expression, which TVM turns into a fused multiply-add."""
        if dtype.is_float:
            return left * right + total
        return self.apply(ops.Add(), dtype, self.apply(ops.Mul(), dtype, left, right), total)

    def give(self, value: Value, at: Subscripts, element: Expr) -> None:
        """Say what an element is, for the rest of the open block: a root's result, or one kept from before."""
        self.code.record((self, value, at), self.code.bind(element))

    def read(self, value: Value, at: Subscripts) -> Expr:
        """An element, computed once however many ask. It is a scalar if it is the same in all lanes."""
        if value in self.given:
            return self.given[value]
        return self.code.remember((self, value, at), lambda: self._compute(value, at))

    def read_padded(self, value: Value, at: Subscripts, fill: Expr) -> Expr:
        """Like `read`, but gives `fill` outside the tensor. No prologue is applied to the fill."""
        inside = self.inside(value, at)
        if inside is False:
            return fill
        if inside is not True and (partial := self._read_some_lanes(value, at, fill)) is not None:
            return partial
        clamped = tuple(index.clamp(place, 0, extent - 1) for place, extent in zip(at, value.shape, strict=True))
        padded = [extent for old, new, extent in zip(at, clamped, value.shape, strict=True) if old != new]
        has_elements = self.code.at_most(*((1, extent) for extent in padded))
        if has_elements is True:
            return self.code.bind(self.code.select(inside, self.read(value, clamped), fill))
        # A bounded extent may be 0 in this run, and then there is no nearest element to read.
        element = Registers(self.code, "padded", value.dtype, lanes=max(map(self.code.width, at)))
        element[0] = fill
        with self.code.when(has_elements):
            element[0] = self.code.select(inside, self.read(value, clamped), fill)
        return self.code.bind(element[0])

    def inside(self, value: Value, at: Subscripts) -> Expr | bool:
        return self.code.at_most(*within_shape(at, value.shape))

    def locate(self, value: Value, at: Subscripts) -> tuple[StridedArray, Index] | None:
        """The memory and address of an element, if only index maps lie between it and memory."""
        while (node := self.sketch.producers.get(value)) is not None:
            if not isinstance(node.operator, IndexMap):
                return None
            ((value, at),) = placement.operands_at(node, at)
        return None if is_literal(value) else (self.tensor(value), self.tensor(value).address(at))

    def finish(self, at: Subscripts, result: Expr | None = None) -> None:
        """Run the epilogue and store every output, given the root's `result` at this point of the domain."""
        placed = placement.place(self.sketch, at)
        if result is not None:
            root = placement.anchor(self.sketch)
            self.give(root, placed.at[root], result)
        for value in self.sketch.outputs:
            self.tensor(value).store(placed.at[value], self.placed(value, placed))

    def placed(self, value: Value, placed: placement.Placement) -> Expr:
        """The value's element where it is placed, found forwards from what has been given."""
        if value in self.given or value not in self.sketch.producers:
            return self.read(value, placed.at[value])

        def compute() -> Expr:
            node = self.sketch.producers[value]
            if isinstance(node.operator, IndexMap) and node.inputs[0] in placed.forwards:
                return self.placed(node.inputs[0], placed)
            for operand in node.inputs:
                if operand in placed.forwards:
                    self.placed(operand, placed)
            return self._compute(value, placed.at[value])

        return self.code.remember((self, value, placed.at[value]), compute)

    def _compute(self, value: Value, at: Subscripts) -> Expr:
        node = self.sketch.producers.get(value)
        if node is None:
            if value.data is not None and is_literal(value):
                return self.constant(value.data.item(), value.dtype)
            return self.tensor(value).load(*at)
        match node.operator:
            case ops.Mul() if value in self.products.rounded:
                left, right = Vector.alike(self.code, self._operands(node, at))
                return left.rounded_product(right).expr
            case ops.Add() | ops.Sub() if any(map(self._is_fused, node.inputs)):
                return self._fused_sum(node, at)
            case Elementwise() as operator:
                return self.apply(operator, node.inputs[-1].dtype, *self._operands(node, at))
            case Pad(mode="constant", before=before):
                fill = self.read(node.inputs[1], ()) if node.inputs[1:] else self.constant(0, value.dtype)
                return self.read_padded(node.inputs[0], tuple(a - b for a, b in zip(at, before, strict=True)), fill)
            case IndexMap() | Pad():
                return self.read(*placement.operands_at(node, at)[0])
            case ops.Concat():
                return read_concatenation(self.code, node, at, self.read)
            case Lookup() as operator:
                return self._look_up(node, operator, at)
            case Generator() as operator:
                # TVM's analysis fails when it follows a bounded dimension into floating point.
                return Vector.of(self.code, convert(self.code.index(operator.element(at)), "int64")).opaque().expr
        raise AssertionError(f"the schedule has not given {value.name!r} at {at}")

    def _operands(self, node: Node, at: Subscripts) -> list[Expr]:
        return [self.read(*element) for element in placement.operands_at(node, at)]

    def _is_fused(self, value: Value) -> bool:
        return value in self.products.fused and value in self.sketch.producers and value not in self.given

    def _fused_sum(self, node: Node, at: Subscripts) -> Expr:
        """A sum or a difference. If both terms are products, the second is rounded."""
        first, second = placement.operands_at(node, at)
        is_first = self._is_fused(first[0])
        (product, place), (other, other_place) = (first, second) if is_first else (second, first)
        factors = self._operands(self.sketch.producers[product], place)
        left, right, term = Vector.alike(self.code, [*factors, self.read(other, other_place)])
        if isinstance(node.operator, ops.Sub):
            left, term = (left, -term) if is_first else (-left, term)
        return left.multiply_add(right, term).expr

    def _look_up(self, node: Node, operator: Lookup, at: Subscripts) -> Expr:
        code = self.code
        table, positions = node.inputs
        extent = table.shape[operator.axis]
        given = convert(self.read(positions, operator.position(at, table.rank, positions.rank)), "int64")
        count = lanes_of(given)
        zero, size = (widen(convert(code.index(end), "int64"), count) for end in (0, extent))
        position = code.bind(code.select(given < zero, given + size, given))
        if checks_indices(node):
            safe = code.bind(tirx.Max(tirx.Min(position, size - 1), zero))
            moved = code.fold_lanes(tirx.BitwiseXor(safe, position), tirx.BitwiseOr)
            with code.when(tirx.NE(moved, tirx.IntImm("int64", 0))):
                self.report_bad_index(node, extent)
            # In a run where a bounded axis is empty, even the clamped index is out of range.
            with code.when(code.at_most((extent, 0))):
                self.report_bad_index(node, extent)
            position = safe
        subscript = code.name(convert(position, code.index_type), extent)
        return self.read(table, operator.source(at, table.rank, subscript))

    def _read_some_lanes(self, value: Value, at: Subscripts, fill: Expr) -> Expr | None:
        """At a border that is known now, a shorter vector and a shuffle replace a gather."""
        count = max(map(self.code.width, at))
        if count == 1 or lanes_of(fill) > 1 or any(self.code.lane_stride(place) is None for place in at):
            return None
        (lane,) = index.leaves(lanes(count))

        def shifted(to: Index) -> Subscripts:
            return tuple(index.substitute(place, {lane: to}) for place in at)

        kept = []
        for number in range(count):
            ends = list(zip(shifted(number), value.shape, strict=True))
            if all(index.at_most(0, place) and index.at_most(place + 1, extent) for place, extent in ends):
                kept.append(number)
            elif not any(index.at_most(place, -1) or index.at_most(extent, place) for place, extent in ends):
                return None
        if not kept:
            return fill
        if not self.code.has_vectors_of(len(kept)):
            return None
        some = widen(self.read(value, shifted(kept[0] + lanes(len(kept)))), len(kept))
        picks = [number - kept[0] if number in kept else len(kept) for number in range(count)]
        return self.code.bind(self.code.shuffle([some, fill], picks))
