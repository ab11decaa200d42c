"""Cuts a sketch into stages, each with loops of its own: a root with its epilogue, or a map.

A tensor that one stage passes to another is *held*: the kernel keeps a tile of it in scratch or local memory.
All else between stages is inlined into whichever stage reads it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..graph import Node, Value
from ..ops.components.elementwise import Elementwise
from ..ops.components.index_maps import Subscripts
from ..ops.components.reductions import Reduce
from ..types import Shape
from . import placement
from .sketch import Sketch, is_root
from .verdict import Refusal
from .work import operations_in

CHEAPEST_SHARED = 8
"""In operations. A tensor that several stages read is recomputed by each, unless an element costs this much."""


@dataclass(frozen=True, eq=False)
class Stage:
    sketch: Sketch
    """At most one root. Its inputs include the tensors that earlier stages hold."""
    held: tuple[Value, ...]
    """These have the domain's shape."""
    stored: tuple[Value, ...]

    @property
    def root(self) -> Node | None:
        return self.sketch.roots[0] if self.sketch.roots else None

    @property
    def domain(self) -> Shape:
        return (self.root.output if self.root else self.sketch.outputs[0]).shape

    @cached_property
    def epilogue(self) -> Sketch:
        """What is computed for each element of the domain, given the root's."""
        return self.sketch.part(self.sketch.outputs, [self.root.output] if self.root else [])

    @cached_property
    def epilogue_operations(self) -> int:
        """For each element of the domain."""
        return operations_in(self.epilogue)

    @cached_property
    def prologue_operations(self) -> tuple[int, ...]:
        """For each element of each of the root's operands."""
        return tuple(operations_in(self.sketch.part([value])) for value in (self.root.inputs if self.root else ()))

    def place(self, at: Subscripts) -> placement.Placement:
        if self.root is None:
            return placement.Placement(dict.fromkeys(self.sketch.outputs, at), frozenset())
        return placement.place_epilogue(self.epilogue, self.root.output, at)


class _Dependants(NamedTuple):
    """What follows from a sketch's roots, which are numbered in order."""

    latest: dict[Value, int]
    """The last root on which each value depends."""
    placed: list[dict[Value, Subscripts]]
    """For each root, the values that are computed forwards from its element."""
    in_place: set[Value]
    """The placed values that keep their root's axes."""


def split_into_stages(sketch: Sketch) -> tuple[Stage, ...]:
    """In an order in which they can run."""
    latest, placed, in_place = _follow_roots(sketch)
    is_placed = set().union(*placed)
    mapped = [value for value in sketch.producers if value not in is_placed and _needs_a_stage(sketch, value, latest)]
    holdable = {*in_place, *(value for value in mapped if value in sketch.readers)}

    def held_maps(after: int | None) -> list[list[Value]]:
        return [[value] for value in mapped if value in holdable and latest.get(value) == after]

    # What each stage computes. A map that others read comes right after the last root that it needs.
    owned = held_maps(after=None)
    for number, values_of_root in enumerate(placed):
        owned += [list(values_of_root), *held_maps(after=number)]
    # Outputs of one shape that nothing reads share their loops.
    by_shape: dict[Shape, list[Value]] = {}
    for value in mapped:
        if value not in holdable:
            by_shape.setdefault(value.shape, []).append(value)
    owned += by_shape.values()
    stages: list[Stage] = []
    wanted: set[Value] = set()
    for values in reversed(owned):
        held, stored = (tuple(value for value in values if value in chosen) for chosen in (wanted, sketch.outputs))
        part = sketch.part((*held, *stored), holdable.difference(values))
        wanted.update(holdable.intersection(part.inputs))
        stages.insert(0, Stage(part, held, stored))
    return tuple(stages)


def _follow_roots(sketch: Sketch) -> _Dependants:
    latest: dict[Value, int] = {}
    placed: list[dict[Value, Subscripts]] = []
    in_place: set[Value] = set()
    for node in sketch.nodes:
        result = node.output
        if is_root(node):
            latest[result] = len(placed)
            placed.append({result: placement.variables(result.shape)})
            in_place.add(result)
        elif not latest.keys().isdisjoint(node.inputs):
            number = latest[result] = max(latest.get(value, -1) for value in node.inputs)
            operands = [value for value in node.inputs if latest.get(value) == number]
            if all(value in placed[number] for value in operands):
                try:
                    placed[number][result] = placement.place_dependant(node, placed[number])
                except Refusal:
                    continue  # It is pulled from a held tile instead.
                keeps_axes = isinstance(node.operator, Elementwise) and operands[0].shape == result.shape
                if keeps_axes and in_place.issuperset(operands):
                    in_place.add(result)
    return _Dependants(latest, placed, in_place)


def _needs_a_stage(sketch: Sketch, value: Value, latest: Mapping[Value, int]) -> bool:
    if value in sketch.outputs:
        return True
    operator, readers = sketch.producers[value].operator, sketch.readers[value]
    is_costly = isinstance(operator, Elementwise) and operator.cost >= CHEAPEST_SHARED
    is_reduced = any(isinstance(reader.operator, Reduce) for reader in readers)
    return value in latest and is_costly and is_reduced and len(readers) > 1
