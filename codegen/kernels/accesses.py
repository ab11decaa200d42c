"""The addresses that a formula touches, from which loops and vector lanes are chosen."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index
from sketchfuse.ir.ops.components.generators import Generator
from sketchfuse.ir.ops.components.index_maps import IndexMap, Subscripts

from ..tile.operations import Axis, Element, Formula, Lanes, Map, Place, Read, Reduce, Tile
from ..view import View, first_step

Views = Mapping[Value, View]

LANE_BY_LANE = 1.5
"""Instructions for each element of an access that is not contiguous."""


@dataclass(frozen=True)
class Access:
    address: Index
    size: int
    """The elements of the tensor or tile."""
    padded: int = 0
    """For a tile in scratch, the room along its innermost axis."""


def reads(formula: Formula, wanted: Sequence[tuple[Value, Subscripts]], views: Views) -> list[Access]:
    """What computing these elements touches.

    Subscripts that are tested against a border or used as numbers count too, as they also tie loops down.
    """
    loaded = {load.value for load in formula.loads}
    found = writes([load for load in formula.loads if load.at], views)
    for value, at in placement.pulls(formula.sketch, wanted):
        node = formula.sketch.producers.get(value)
        if value in formula.held:
            found.append(_in_tile(formula.held[value], at))
        elif node is None and value in views and value not in loaded:
            found.append(Access(views[value].address(at), index.largest(value.type.elements)))
        elif node is not None and isinstance(node.operator, Generator):
            found.append(Access(node.operator.element(at), 0))
        elif node is not None and isinstance(node.operator, ops.Pad | ops.Concat):
            sides = zip(at, node.inputs[0].shape, value.shape, strict=True)
            found += [Access(subscript, 0) for subscript, old, new in sides if old != new]
    return found


def writes(stores: Iterable[Element], views: Views) -> list[Access]:
    return [
        Access(views[store.tile.tensor].address(store.at), math.prod(store.tile.extents))
        if store.tile.tensor
        else _in_tile(store.tile, store.at)
        for store in stores
    ]


def _in_tile(tile: Tile, at: Subscripts) -> Access:
    return Access(tile.address(at), tile.elements, tile.padded)


def accesses_of(operation: Map | Reduce, views: Views) -> list[Access]:
    """Not counting a reduction's epilogue."""
    formula = operation.formula
    if isinstance(operation, Map):
        return writes(operation.stores, views) + reads(formula, operation.results, views)
    operand = operation.operand
    return writes(operation.keeps, views) + reads(formula, [(operand, formula.placement.at[operand])], views)


def addresses(accesses: Iterable[Access]) -> list[Index]:
    """The largest tensor's first."""
    return [access.address for access in sorted(accesses, key=lambda access: -access.size)]


def main_address(formula: Formula, read: Read, views: Views) -> Index | None:
    """In the largest tensor that goes into an operand; None if it reads none."""
    return next(iter(addresses(reads(formula, [(read.value, read.at)], views))), None)


def in_memory(formula: Formula, read: Read) -> Read | None:
    """The same element of a stored or held tensor, if only index maps lie between the two."""
    value, at = read.value, read.at
    while (node := formula.sketch.producers.get(value)) is not None:
        if not isinstance(node.operator, IndexMap):
            return None
        ((value, at),) = placement.operands_at(node, at)
    return None if value.data is not None and value.data.size == 1 else Read(value, at)


def filled_lanes(extent: int, lanes: int) -> float:
    """Of the vectors that cover an extent, on average."""
    return extent / math.ceil(extent / lanes)


def lane_cost(extent: int, strides: Iterable[Index | None], lanes: int, operations: float) -> float:
    """Instructions per element with the lanes along an axis. An access that is not contiguous goes lane by lane."""
    filled = filled_lanes(extent, lanes)
    return (operations + sum(1 if stride in (0, 1) else LANE_BY_LANE * filled for stride in strides)) / filled


def turn_cost(extent: int, strides: Iterable[Index | None], stores: int, lanes: int, operations: float) -> float:
    """As `lane_cost`, for a map whose results are transposed before they are stored. `strides` are of its reads."""
    return lane_cost(extent, strides, lanes, operations + stores * (3 + math.log2(lanes)))


def in_memory_order(axes: Sequence[Axis], accesses: Sequence[Access]) -> tuple[Axis, ...]:
    ordered = addresses(accesses)
    return tuple(sorted(axes, key=lambda axis: [-first_step(address, axis.position) for address in ordered]))


def best_lane_axis(axes: Sequence[Axis], accesses: Sequence[Access], lanes: int, operations: float) -> Axis | None:
    def cost(axis: Axis) -> float:
        strides = [index.stride(access.address, axis.position) for access in accesses]
        return lane_cost(axis.range.likely, strides, lanes, operations)

    return min((axis for axis in reversed(axes) if axis.range.most > 1), key=cost, default=None)


def vectorised(operation: Map | Reduce, views: Views, lanes: int) -> Map | Reduce:
    """With its axes in the order of memory, and vectors of `lanes` along the one that suits them best."""
    accesses = accesses_of(operation, views)
    operation = replace(operation, axes=in_memory_order(operation.axes, accesses))
    axes = operation.axes
    if isinstance(operation, Reduce):
        operation = replace(operation, over=in_memory_order(operation.over, accesses))
        axes = (*axes, *operation.over)
    best = best_lane_axis(axes, accesses, lanes, len(operation.formula.sketch.nodes) + 1)
    return replace(operation, lanes=Lanes(best.variable, lanes) if best else None)


def may_overrun(operation: Map | Reduce, axis: Axis, width: int, views: Views) -> bool:
    """Whether nothing lies along the axis but rows of scratch tiles, whose padding can take the extra lanes."""
    last = operation.epilogue if isinstance(operation, Reduce) else operation
    parts: set[Map | Reduce] = {operation, last}
    if isinstance(operation, Reduce) and axis in operation.over:
        return False
    if any(store.tile.place is not Place.SCRATCH for store in last.stores):
        return False
    steps = (
        (access, index.stride(access.address, axis.position)) for part in parts for access in accesses_of(part, views)
    )
    return all(step == 0 or (step == 1 and _has_room(access, axis, width)) for access, step in steps)


def _has_room(access: Access, axis: Axis, width: int) -> bool:
    """The axis must start where the tile's row does."""
    start = index.substitute(access.address, {axis.variable: axis.range.start})
    is_at_start = access.padded > 0 and all(factor % access.padded == 0 for _, factor in index.terms(start))
    return is_at_start and index.at_most(index.round_up(axis.range.most, width), access.padded)
