"""Gives every tensor that kernels exchange its view.

Shapes stay as the model wrote them; only strides change. The caller's tensors stay dense and row-major. Any other
follows the largest tensor that it is computed from, unless it is an image that a window slides over: then its writer
and its readers price the orders that it could have.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.sketch import Sketch, is_floating, is_literal, is_root
from sketchfuse.ir.fusion.stencil import Stencil, is_stencil
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.elementwise import Comparison, Elementwise
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.types import DType, TensorType

from ..kernels.accesses import LANE_BY_LANE, filled_lanes
from ..program import Space
from ..schedule import Job
from ..target.cpu import CpuTarget
from ..view import Storage, View, channels_last, first_step, strides_in_order

FEW_PLANES = 8
"""The most channels that a convolution reads well when each is a plane of its own."""


def dense_view(type: TensorType, space: Space, number: int = 0) -> View:
    return View(Storage(space, type.largest_bytes, number), type.dtype, index.dense_strides(type.shape))


def lay_out(graph: Graph, jobs: Sequence[Job], precision: DType) -> dict[Value, View]:
    views = {value: dense_view(value.type, Space.INPUT, number) for number, value in enumerate(graph.inputs)}
    in_place = {node.output: node for node in concatenations_in_place(graph, (job.sketch for job in jobs))}
    enclosing = {operand: whole for whole, node in in_place.items() for operand in node.inputs}
    exact = {_family(value, enclosing)[-1] for value in _compared(graph)}
    readers: defaultdict[Value, list[Sketch]] = defaultdict(list)
    for job in jobs:
        for value in job.sketch.inputs:
            readers[value].append(job.sketch)
    for number, value in enumerate(graph.outputs.values()):
        _assign(in_place, views, value, dense_view(value.type, Space.OUTPUT, number))
    for job in jobs:
        for value in job.sketch.outputs:
            if value in views:
                continue
            family = _family(value, enclosing)
            is_convolved = any(_is_convolved(graph, member) for member in family)
            order = channels_last(value.rank) if is_convolved else _natural_order(job.sketch, value, views)
            whole = family[-1]
            is_image = value is whole and value.rank > 2 and order == channels_last(value.rank)
            if job.follows_layouts and is_image and all(map(_keeps_axes, (job.sketch, *readers[value]))):
                price = partial(_layout_price, job, value, readers[value], views)
                order = min((order, list(range(value.rank))), key=price)
            is_narrowed = whole.dtype == DType.F32 and whole not in exact
            stored = TensorType(precision if is_narrowed else whole.dtype, whole.shape)
            storage = Storage(Space.ARENA, stored.largest_bytes)
            _assign(in_place, views, whole, View(storage, stored.dtype, strides_in_order(whole.shape, order)))
    return views


def concatenations_in_place(graph: Graph, sketches: Iterable[Sketch]) -> list[Node]:
    """Those that no kernel has taken in."""
    taken = {node for sketch in sketches for node in sketch.nodes}
    return [node for node in graph.nodes if isinstance(node.operator, ops.Concat) and node not in taken]


def expected_channels_last(graph: Graph) -> frozenset[Value]:
    """A forecast for prices, before there are sketches: what convolutions write, and what keeps its shape."""
    found: set[Value] = set()
    for node in graph.nodes:
        result = node.output
        if isinstance(node.operator, Elementwise | ops.Window | ops.Concat):
            is_found = any(value in found and value.rank == result.rank for value in node.inputs)
        else:
            is_found = isinstance(node.operator, ops.Convolve) and (not is_stencil(node) or node.inputs[0] in found)
        if is_found and result not in graph.returned:
            found.add(result)
    return frozenset(found)


def _family(value: Value, enclosing: Mapping[Value, Value]) -> list[Value]:
    """The value, and the concatenations that hold it, from the innermost out."""
    family = [value]
    while family[-1] in enclosing:
        family.append(enclosing[family[-1]])
    return family


def _compared(graph: Graph) -> set[Value]:
    """The tensors that are compared with other tensors. Were only one side of `x == max(x)` narrowed, no element
    would be the greatest."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        is_comparison = isinstance(node.operator, Comparison) and not any(map(is_literal, node.inputs))
        if is_comparison or (node.output in found and (is_floating(node) or isinstance(node.operator, ops.Concat))):
            found.update(node.inputs)
    return found


def _assign(in_place: Mapping[Value, Node], views: dict[Value, View], whole: Value, view: View) -> None:
    """Give a tensor its view, and the operands that it concatenates theirs within it."""
    pending = [(whole, view)]
    while pending:
        value, view = pending.pop()
        views[value] = view
        if (node := in_place.get(value)) is not None:
            assert isinstance(node.operator, ops.Concat)
            axis, offset = node.operator.axis, view.offset
            for operand in node.inputs:
                pending.append((operand, View(view.storage, view.dtype, view.strides, offset)))
                offset += operand.shape[axis] * view.strides[axis]


def _is_convolved(graph: Graph, value: Value) -> bool:
    readers = graph.readers.get(value, ())
    return any(isinstance(node.operator, ops.Convolve) and node.inputs[0] is value for node in readers)


def _keeps_axes(sketch: Sketch) -> bool:
    """Whether all its tensors are images with their axes in the same places."""
    return all(
        isinstance(node.operator, Elementwise | ops.Convolve | ops.Window | ops.Pad | ops.Slice | ops.Broadcast)
        for node in sketch.nodes
    )


def _layout_price(
    writer: Job, value: Value, readers: Sequence[Sketch], views: Mapping[Value, View], order: Sequence[int]
) -> float:
    """Instructions for each element of an image, if it lies in this order."""
    target, axis = writer.target, order[-1]
    lanes = target.lanes() if isinstance(target, CpuTarget) else target.vector_lanes
    filled, price = filled_lanes(index.likely(value.shape[axis]), lanes), 0.0
    for sketch in (writer.sketch, *readers):
        stencils = [root for root in sketch.roots if is_stencil(root)]
        # A load and a store, and one more for each tap.
        price += (2 + sum(math.prod(Stencil.of(root).sliding.size) for root in stencils)) / filled
        if any(isinstance(root.operator, ops.Convolve) and root not in stencils for root in sketch.roots):
            # A convolution's lanes lie along its output channels. It reads planes well only if they are few.
            is_easy = sketch is not writer.sketch and index.likely(value.shape[1]) <= FEW_PLANES
            if axis != 1:
                price += LANE_BY_LANE / 2 if is_easy else 2 * LANE_BY_LANE
        else:
            others = [other for other in (*sketch.inputs, *sketch.outputs) if other in views and _is_like(other, value)]
            price += LANE_BY_LANE * any(views[other].strides[axis] != 1 for other in others)
    return price


def _is_like(other: Value, image: Value) -> bool:
    """Whether a kernel would walk both with the same lanes."""
    return other.rank == image.rank and 4 * index.likely(other.type.elements) >= index.likely(image.type.elements)


def _natural_order(sketch: Sketch, value: Value, views: Mapping[Value, View]) -> list[int]:
    """The value's axes, outermost first, as the data that it is computed from has them."""
    at = placement.variables(value.shape)
    _, address = _leading_address(sketch, value, at, views)
    steps = {axis: step for axis, variable in enumerate(at) if (step := first_step(address, variable))}
    # Axes along which the address stays keep their places. The others share the rest, the longest step first.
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
    return max(sources, key=lambda source: source[0])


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
