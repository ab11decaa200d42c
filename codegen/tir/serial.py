"""The kernels of the serial components: scalar loops over one row, the same for both targets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import tirx

from sketchfuse.ir import index, ops
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Dimension, Index
from sketchfuse.ir.ops.components.index_maps import Subscripts, replace_at
from sketchfuse.ir.types import DType, broadcast_subscripts

from .code import Code, Expr, convert
from .cpu.function import CpuFunction
from .function import Function
from .memory import Registers, StridedArray
from .opencl.function import OpenClFunction
from .scalar.vector import Vector

_GROUP_SIZE = 32
_SCATTERED_RUN = 256
"""How many neighbours a CPU's task moves for each position."""


def emit(function: Function, node: Node) -> None:
    match node.operator:
        case ops.Scatter() as scatter:
            _scatter(function, scatter, node)
        case ops.ArgSort() as sort:
            _arg_sort(function, sort, node)
        case ops.Suppress():
            _suppress(function, node)


@contextmanager
def _each_row(function: Function, counts: Sequence[Dimension]) -> Iterator[Subscripts]:
    if isinstance(function, CpuFunction):
        yield function.task(*counts)
        return
    assert isinstance(function, OpenClFunction)
    code, rows = function.code, index.product(counts)
    size = max(min(_GROUP_SIZE, function.profile.max_group_size, index.largest(rows)), 1)
    (group,), item = function.grid([index.ceiling_divide(rows, size)], size)
    with code.when(code.at_most((group * size + item + 1, rows))):
        yield function.places(code.in_range(group * size + item, rows), counts)


def _when(code: Code, truth: Expr) -> AbstractContextManager[None]:
    """For a bool as tensors hold it."""
    return code.when(tirx.NE(convert(truth, "int32"), tirx.IntImm("int32", 0)))


def _subscript(code: Code, number: Expr, extent: Dimension) -> Index:
    """For data that is known to lie within the extent."""
    return code.name(Vector.of(code, convert(number, code.index_type)).opaque().expr, extent)


class _Counter:
    """A subscript that changes as the kernel runs, and stays below `extent`."""

    def __init__(self, function: Function, extent: Dimension, start: Index) -> None:
        self._code, self._extent = function.code, extent
        self._register: Registers = function.registers("counter", DType.of(function.code.index_type))
        self.set(start)

    def get(self) -> Index:
        return self._code.name(self._register[0], self._extent)

    def set(self, value: Index) -> None:
        self._register[0] = self._code.index(value)


def _line(array: StridedArray, row: Subscripts, axis: int) -> StridedArray:
    """The elements along one axis."""
    return replace(array, strides=(array.strides[axis],), offset=array.address(replace_at(row, axis, 0)))


def _scatter(function: Function, scatter: ops.Scatter, node: Node) -> None:
    """The result's memory holds the first operand already."""
    code, elements, result = function.code, function.elements, function.tensor(node.output)
    _, positions, updates = node.inputs
    axis, extent, last = scatter.axis % updates.rank, node.output.shape[scatter.axis], updates.shape[-1]
    counts = replace_at(updates.shape, axis, 1)
    run = _SCATTERED_RUN if isinstance(function, CpuFunction) and counts[-1] != 1 else 1
    with (
        _each_row(function, replace_at(counts, -1, index.ceiling_divide(counts[-1], run))) as row,
        code.loop("update", updates.shape[axis]) as update,
        code.loop("along", index.minimum(run, last - row[-1] * run) if run > 1 else 1, below=run) as along,
    ):
        at = replace_at(replace_at(row, -1, row[-1] * run + along), axis, update)
        given = elements.read(positions, broadcast_subscripts(at, positions.shape))
        position = Vector.of(code, convert(given, "int64")).opaque().expr
        with code.when(tirx.And(position >= 0, position < convert(code.index(extent), "int64"))):
            place, value = replace_at(at, axis, _subscript(code, position, extent)), elements.read(updates, at)
            if scatter.combiner is not None:
                value = elements.apply(scatter.combiner, updates.dtype, result.load(*place), value)
            result.store(place, value)


class _Entry(NamedTuple):
    key: Expr
    position: Expr


def _order(function: Function, dtype: DType, descending: bool) -> Callable[[_Entry, _Entry], Expr]:
    """Whether one entry comes before another. NaN is the greatest key, and the lower position wins a tie."""
    apply = function.elements.apply

    def is_less(left: Expr, right: Expr) -> Expr:
        if not dtype.is_float:
            return apply(ops.Less(), dtype, left, right)
        not_above = apply(ops.Not(), DType.BOOL, apply(ops.LessEqual(), dtype, right, left))
        return apply(ops.And(), DType.BOOL, not_above, apply(ops.Equal(), dtype, left, left))

    def precedes(first: _Entry, second: _Entry) -> Expr:
        low, high = (second.key, first.key) if descending else (first.key, second.key)
        may_tie = apply(ops.Not(), DType.BOOL, is_less(high, low))
        wins_tie = apply(ops.And(), DType.BOOL, may_tie, apply(ops.Less(), DType.I64, first.position, second.position))
        return apply(ops.Or(), DType.BOOL, is_less(low, high), wins_tie)

    return precedes


@dataclass(frozen=True)
class _Heap:
    """A binary heap in two arrays. No entry `is_above` its parent."""

    function: Function
    keys: StridedArray
    positions: StridedArray
    capacity: Dimension
    is_above: Callable[[_Entry, _Entry], Expr]

    def __getitem__(self, slot: Index) -> _Entry:
        return _Entry(self.keys.load(slot), self.positions.load(slot))

    def __setitem__(self, slot: Index, entry: _Entry) -> None:
        self.keys.store((slot,), entry.key)
        self.positions.store((slot,), entry.position)

    def build(self, size: Index) -> None:
        if index.largest(size) > 1:
            with self.function.code.loop("parent", size // 2, below=self.capacity) as done:
                slot = self.function.code.in_range(size // 2 - 1 - done, self.capacity)
                self.sink(self[slot], slot, size)

    def sink(self, entry: _Entry, start: Index, size: Index) -> None:
        """Put an entry into the hole at `start`, or as far below it as it belongs."""
        code, most = self.function.code, index.largest(self.capacity)
        hole, children = _Counter(self.function, most, start), _Counter(self.function, 2 * most + 2, 2 * start + 1)
        # TIR has no loop on a condition here, so the levels that are left over pass idly.
        with code.loop("level", most.bit_length()):
            first = children.get()
            with code.when(code.at_most((first + 1, size))):
                left, right = (code.in_range(child, most) for child in (first, index.minimum(first + 1, size - 1)))
                step = _subscript(code, self.is_above(self[right], self[left]), 2)
                slot = code.in_range(left + step, most)
                child = self[slot]
                children.set(size)
                with _when(code, self.is_above(child, entry)):
                    self[hole.get()] = child
                    hole.set(slot)
                    children.set(2 * slot + 1)
        self[hole.get()] = entry


def _entry(function: Function, keys: Value, row: Subscripts, axis: int, position: Index) -> _Entry:
    code, key = function.code, function.elements.read(keys, replace_at(row, axis, position))
    return _Entry(code.bind(key), code.bind(convert(code.index(position), "int64")))


def _arg_sort(function: Function, sort: ops.ArgSort, node: Node) -> None:
    """A heap holds the entries that lead so far, with the last of them on top. It is then sorted in place."""
    code, (x,), count = function.code, node.inputs, node.output.shape[sort.axis]
    axis, precedes = sort.axis % x.rank, _order(function, x.dtype.arithmetic, sort.descending)
    with _each_row(function, replace_at(x.shape, axis, 1)) as row, code.when(code.at_most((1, count))):
        keys, positions = (
            _line(function.tensor(value), row, axis) for value in (*function.step.temporaries, node.output)
        )
        heap = _Heap(function, keys, positions, count, lambda upper, lower: precedes(lower, upper))
        with code.loop("filled", count) as slot:
            heap[slot] = _entry(function, x, row, axis, slot)
        heap.build(count)
        if count != x.shape[axis]:
            with code.loop("other", x.shape[axis] - count) as other:
                entry = _entry(function, x, row, axis, count + other)
                with _when(code, precedes(entry, heap[0])):
                    heap.sink(entry, 0, count)
        if index.largest(count) > 1:
            with code.loop("sorted", count - 1) as done:
                end = code.in_range(count - 1 - done, count)
                entry, heap[end] = heap[end], heap[0]
                heap.sink(entry, 0, end)


def _suppress(function: Function, node: Node) -> None:
    """The boxes above the floor go into a heap, so that only as many are put in order as it takes."""
    code, elements = function.code, function.elements
    boxes, scores, overlap, floor = node.inputs
    dtype, total, count = scores.dtype.arithmetic, scores.shape[2], node.output.shape[2]
    with _each_row(function, (*scores.shape[:2], 1)) as row:
        result = _line(function.tensor(node.output), row, 2)
        with code.loop("unused", count) as slot:
            result.store((slot,), tirx.IntImm("int64", -1))
        if total == 0:
            return
        keys, positions = (_line(function.tensor(value), row, 2) for value in function.step.temporaries)
        heap = _Heap(function, keys, positions, total, _order(function, dtype, descending=True))
        found, kept = _Counter(function, total + 1, 0), _Counter(function, count + 1, 0)
        with code.loop("box", total) as box:
            entry = _entry(function, scores, row, 2, box)
            with _when(code, elements.apply(ops.Less(), dtype, elements.read(floor, ()), entry.key)):
                heap[slot := found.get()] = entry
                found.set(slot + 1)

        def corners(position: Expr) -> list[Expr]:
            return [elements.read(boxes, (row[0], _subscript(code, position, total), at)) for at in range(4)]

        heap.build(size := found.get())
        with code.loop("candidate", size, below=total) as done:
            before = kept.get()
            with code.when(code.at_most((before + 1, count))):
                best, left = heap[0].position, code.in_range(size - 1 - done, total)
                heap.sink(heap[left], 0, left)
                own, is_clear = corners(best), function.registers("is_clear", DType.I32)
                is_clear[0] = tirx.IntImm("int32", 1)
                with code.loop("kept", before, below=count) as other, _when(code, is_clear[0]):
                    share = _overlap(function, dtype, own, corners(result.load(other)))
                    with _when(code, elements.apply(ops.Less(), dtype, elements.read(overlap, ()), share)):
                        is_clear[0] = tirx.IntImm("int32", 0)
                with _when(code, is_clear[0]):
                    result.store((before,), best)
                    kept.set(before + 1)


def _overlap(function: Function, dtype: DType, first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
    """The intersection of two boxes over their union."""

    def apply(operator: ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Minimum | ops.Maximum, *operands: Expr) -> Expr:
        return function.elements.apply(operator, dtype, *operands)

    def area(box: Sequence[Expr]) -> Expr:
        sides = (apply(ops.Sub(), box[axis + 2], box[axis]) for axis in range(2))
        return apply(ops.Mul(), *(apply(ops.Maximum(), side, function.elements.constant(0, dtype)) for side in sides))

    starts = [apply(ops.Maximum(), first[at], second[at]) for at in (0, 1)]
    ends = [apply(ops.Minimum(), first[at], second[at]) for at in (2, 3)]
    shared = area([*starts, *ends])
    return apply(ops.Div(), shared, apply(ops.Sub(), apply(ops.Add(), area(first), area(second)), shared))
