"""The independent parts of a sketch with no root. They share a launch, and nothing else."""

from functools import lru_cache

from ..graph import Value
from .sketch import Sketch, is_floating


@lru_cache(maxsize=256)
def independent_parts(sketch: Sketch) -> tuple[Sketch, ...]:
    """Outputs go together if they share work, or if they have one shape and share an input."""
    if len(sketch.outputs) < 2 or sketch.roots:
        return (sketch,)
    groups: list[tuple[list[Value], set[object]]] = []
    for output in sketch.outputs:
        part = sketch.part([output])
        outputs, needs = [output], {node for node in part.nodes if not is_floating(node)} | set[object]()
        needs.update((value, output.shape) for value in part.inputs)
        for other in [group for group in groups if not needs.isdisjoint(group[1])]:
            groups.remove(other)
            outputs += other[0]
            needs |= other[1]
        groups.append((outputs, needs))
    return tuple(sketch.part(outputs) for outputs, _ in groups) if len(groups) > 1 else (sketch,)
