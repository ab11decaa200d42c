"""Finds the mask of a streamed kernel: the part of its scores that is known before any of them is computed.

Where the mask hides a whole chunk, the running maximum stays as it is and every term of the sums is 0, so the chunk
need not be computed.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .. import index, ops
from ..graph import Node, Value
from ..index import Variable
from ..ops.components.index_maps import IndexMap, Subscripts
from ..types import TensorType
from . import placement
from .regions import Phase, Regions
from .sketch import Sketch, is_literal

HIDING_GAP = float(1 << 23)
"""A position is hidden if its mask is at least this far below the greatest of its row. Scores could make up for that
only if they were so large that float32 held no fraction of them."""


@dataclass(frozen=True, eq=False)
class Mask:
    sketch: Sketch
    """Has no root. Its result is what the scores would be if their data were 0."""
    value: Value
    at: Subscripts
    rows: tuple[Variable, ...]
    """What it moves with, other than the stream."""


@lru_cache(maxsize=64)
def mask_of(regions: Regions) -> Mask | None:
    """None unless there is a mask, and a hidden chunk leaves everything as it was."""
    carried = [region for region in regions.regions if region.phase is Phase.CARRIED]
    leaders = [region for region in carried if not region.repaired_for]
    if len(leaders) != 1 or len(carried) == 1:
        return None
    if any(region.stage.stored for region in regions.regions if region.phase is Phase.INSIDE):
        return None
    (maximum,), nodes = leaders, (node for region in regions.regions for node in region.stage.sketch.nodes)
    whole, (scores,) = Sketch(tuple(dict.fromkeys(nodes)), ()), maximum.root.inputs
    data = _data_behind(whole, scores)
    # Adding -0 takes no instruction.
    zero = Value("zero", TensorType(data.dtype, ()), np.array(-0.0, data.dtype.numpy))
    sketch = Sketch((Node(ops.Broadcast(data.shape), (zero,), (data,)), *whole.part([scores], [data]).nodes), ())
    moving = {
        variable
        for value, at in placement.pulls(sketch, [(scores, maximum.operand_at)])
        if value is not data and _varies(sketch, value)
        for variable in index.variables_in(*at)
        if variable.name != placement.DATA_POSITION
    }
    if regions.stream not in moving:
        return None
    idle: dict[index.Symbol | Variable, index.Index] = dict.fromkeys(
        index.variables_in(*maximum.operand_at) - moving, 0
    )
    at = tuple(index.substitute(subscript, idle) for subscript in maximum.operand_at)
    return Mask(sketch, scores, at, tuple(sorted(moving - {regions.stream}, key=str)))


def _data_behind(sketch: Sketch, scores: Value) -> Value:
    """The value from which only shifts, scales and selections lead to the scores."""
    computed = sketch.downstream(root.output for root in sketch.roots)
    while (node := sketch.producers.get(scores)) is not None:
        operands = [value for value in node.inputs if value in computed]
        if len(operands) != 1 or not _passes_through(node, operands[0]):
            break
        (scores,) = operands
    return scores


def _passes_through(node: Node, data: Value) -> bool:
    """Whether the result is the data, scaled by about 1 or less, plus or replaced by something else."""
    match node.operator:
        case ops.Add() | ops.Sub() | IndexMap() | ops.Copy():
            return True
        case ops.Cast() | ops.Where():
            return data.dtype.is_float
        case ops.Mul() | ops.Div():
            other = node.inputs[1] if node.inputs[0] is data else node.inputs[0]
            if other.data is None or not is_literal(other):
                return False
            size = abs(float(other.data.item()))
            return size <= 2 if isinstance(node.operator, ops.Mul) else node.inputs[0] is data and size >= 0.5
    return False


def _varies(sketch: Sketch, value: Value) -> bool:
    """Whether the value's own subscripts decide what it is."""
    node = sketch.producers.get(value)
    return not is_literal(value) if node is None else isinstance(node.operator, ops.Iota | ops.Pad | ops.Concat)
