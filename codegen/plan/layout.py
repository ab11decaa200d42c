"""Gives every tensor that kernels exchange its view.

Shapes stay as the model wrote them; only strides change. Convolutions keep channels last, other kernels follow
their largest input, and the caller's tensors stay dense and row-major.
"""

from collections.abc import Mapping, Sequence

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.sketch import Sketch, is_root
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import DType, TensorType

from ..program import Space
from ..view import Storage, View, channels_last, first_step, strides_in_order


def dense_view(type: TensorType, space: Space, number: int = 0) -> View:
    return View(Storage(space, type.largest_bytes, number), type.dtype, index.dense_strides(type.shape))


def lay_out(graph: Graph, sketches: Sequence[Sketch], precision: DType) -> dict[Value, View]:
    views = {value: dense_view(value.type, Space.INPUT, number) for number, value in enumerate(graph.inputs)}
    concatenations = [node for node in graph.nodes if isinstance(node.operator, ops.Concat)]
    enclosing = {operand: node.output for node in concatenations for operand in node.inputs}
    for number, value in enumerate(graph.outputs.values()):
        _assign(graph, views, value, dense_view(value.type, Space.OUTPUT, number))
    for sketch in sketches:
        for value in sketch.outputs:
            if value in views:
                continue
            family = [value]
            while family[-1] in enclosing:
                family.append(enclosing[family[-1]])
            is_convolved = any(_is_convolved(graph, each) for each in family)
            order = channels_last(value.rank) if is_convolved else _natural_order(sketch, value, views)
            whole = family[-1]
            stored = TensorType(precision if whole.dtype == DType.F32 else whole.dtype, whole.shape)
            storage = Storage(Space.ARENA, stored.largest_bytes)
            _assign(graph, views, whole, View(storage, stored.dtype, strides_in_order(whole.shape, order)))
    return views


def _assign(graph: Graph, views: dict[Value, View], whole: Value, view: View) -> None:
    """Give a tensor its view, and the operands that it concatenates theirs within it."""
    pending = [(whole, view)]
    while pending:
        value, view = pending.pop()
        views[value] = view
        node = graph.producers.get(value)
        if node is not None and isinstance(node.operator, ops.Concat):
            axis, offset = node.operator.axis, view.offset
            for operand in node.inputs:
                pending.append((operand, View(view.storage, view.dtype, view.strides, offset)))
                offset += operand.shape[axis] * view.strides[axis]


def _is_convolved(graph: Graph, value: Value) -> bool:
    readers = graph.readers.get(value, ())
    return any(isinstance(node.operator, ops.Convolve) and node.inputs[0] is value for node in readers)


def _natural_order(sketch: Sketch, value: Value, views: Mapping[Value, View]) -> list[int]:
    """The value's axes, outermost first, as the data that it is computed from has them."""
    at = placement.variables(value.shape)
    _, address = _leading_address(sketch, value, at, views)
    steps = {axis: step for axis, each in enumerate(at) if (step := first_step(address, each))}
    moving = iter(sorted(steps, key=lambda axis: -steps[axis]))
    return [next(moving) if axis in steps else axis for axis in range(value.rank)]


def _leading_address(sketch: Sketch, value: Value, at: Subscripts, views: Mapping[Value, View]) -> tuple[int, Index]:
    """The size and address of the largest thing that this element comes from. A root wins a tie."""
    sources: list[tuple[int, Index]] = [(0, 0)]
    for source, subscripts in placement.pulls(sketch, [(value, at)]):
        node, size = sketch.producers.get(source), index.largest(source.type.elements)
        if node is not None and is_root(node):
            sources.append((size + 1, _root_address(sketch, node, subscripts, views)))
        elif node is None and source in views:
            sources.append((size, views[source].address(subscripts)))
    return max(sources, key=lambda each: each[0])


def _root_address(sketch: Sketch, root: Node, at: Subscripts, views: Mapping[Value, View]) -> Index:
    shape = root.output.shape
    if isinstance(root.operator, ops.Convolve):
        return index.dot(at, strides_in_order(shape, channels_last(len(shape))))
    if isinstance(root.operator, ops.MatMul):
        return index.ravel(at, shape)
    # Of the reductions over one domain, the first speaks for the rest.
    first = next(
        other for other in sketch.roots if (other.inputs[0].shape, other.output.shape) == (root.inputs[0].shape, shape)
    )
    return _leading_address(sketch, first.inputs[0], at, views)[1]
