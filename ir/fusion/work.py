"""Counts a sketch's elementwise work, recomputation included."""

from collections import defaultdict
from dataclasses import dataclass

from .. import index
from ..graph import Node, Value
from ..ops.components.conditional_reads import Concat, Lookup, Pad
from ..ops.components.elementwise import Elementwise, Pow
from ..ops.components.reductions import Reduce
from .sketch import Sketch, is_literal, is_root

_Way = tuple[object, ...]
"""One way in which a value is read: where the reading starts, and then the nodes that change its subscripts.

It starts at a window or a product, or else it is `_FROM_THE_DOMAIN`.
"""
_FROM_THE_DOMAIN: _Way = ("domain",)
"""For a store, an epilogue or a reduction, which read in the kernel's own loops."""


@dataclass(frozen=True)
class Work:
    prologue: int
    """Operations that feed a window or a product, if it reads each element of its operands once."""
    other: int
    copies: int
    """How many times nodes are written out in the kernel: once for each index map through which they are read."""


def count_work(sketch: Sketch, most_copies: int = 1 << 16) -> Work:
    """Counting stops past `most_copies`, since a chain of diamonds over index maps doubles at each link."""
    placed = sketch.downstream(root.output for root in sketch.roots)
    # For each value: the ways in which it is read, and how many elements each reads.
    reads: defaultdict[Value, dict[_Way, int]] = defaultdict(dict)
    for value in sketch.outputs:
        reads[value][_FROM_THE_DOMAIN] = index.likely(value.type.elements)
    prologue = other = copies = 0
    for node in reversed(sketch.nodes):
        operator, result = node.operator, node.output
        ways = {_FROM_THE_DOMAIN: index.likely(result.type.elements)} if result in placed else reads[result]
        copies += len(ways) * (len(node.inputs) if isinstance(operator, Concat) else 1)
        if copies > most_copies:
            break
        cost = _cost(node)
        pulled = [operand for operand in node.inputs if operand in sketch.producers and operand not in placed]
        for path, count in ways.items():
            if path[:1] == _FROM_THE_DOMAIN:
                other += cost * count
            else:
                prologue += cost * count
            for operand in pulled:
                if is_root(node):
                    way: _Way = _FROM_THE_DOMAIN if isinstance(operator, Reduce) else (node,)
                    reads[operand][way] = index.likely(operand.type.elements)
                else:
                    way = path if isinstance(operator, Elementwise) else (*path, node)
                    reads[operand][way] = max(reads[operand].get(way, 0), int(count * _share(node, operand)))
                    if isinstance(operator, Concat):
                        # One more copy, for vectors that straddle two operands. It adds next to no work.
                        reads[operand][(*way, "straddling")] = 0
    return Work(prologue, other, copies)


def _share(node: Node, operand: Value) -> float:
    """Of the node's elements, those for which the operand is evaluated."""
    is_part = isinstance(node.operator, Concat)
    return index.likely(operand.type.elements) / index.likely(node.output.type.elements) if is_part else 1


def operations_in(sketch: Sketch) -> int:
    """Of a sketch with no root, if each node gives one element."""
    return sum(map(_cost, sketch.nodes))


def _cost(node: Node) -> int:
    operator = node.operator
    if isinstance(operator, Pow) and is_literal(exponent := node.inputs[1]) and exponent.data in (2, 3):
        return 2  # The squares and cubes in exporters' norms and GELUs are multiplied out.
    if isinstance(operator, Elementwise):
        return operator.cost
    if isinstance(operator, Pad | Lookup):
        return 2  # A clamp of the address, and a select or a check.
    return 1 if isinstance(operator, Concat) else 0
