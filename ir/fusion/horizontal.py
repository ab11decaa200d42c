"""The independent parts of a sketch with no root. They share a launch, and nothing else."""

from functools import lru_cache
from typing import NamedTuple

from ..graph import Value
from .sketch import Sketch, is_floating


class _Part(NamedTuple):
    outputs: list[Value]
    needs: set[object]
    """Its nodes that do work, and each input together with the shape of an output that reads it."""


@lru_cache(maxsize=256)
def independent_parts(sketch: Sketch) -> tuple[Sketch, ...]:
    """Outputs go together if they share work, or if they have one shape and share an input."""
    if len(sketch.outputs) < 2 or sketch.roots:
        return (sketch,)
    parts: list[_Part] = []
    for output in sketch.outputs:
        behind = sketch.part([output])
        new = _Part([output], {node for node in behind.nodes if not is_floating(node)})
        new.needs.update((value, output.shape) for value in behind.inputs)
        for other in [part for part in parts if not new.needs.isdisjoint(part.needs)]:
            parts.remove(other)
            new.outputs.extend(other.outputs)
            new.needs.update(other.needs)
        parts.append(new)
    return tuple(sketch.part(part.outputs) for part in parts) if len(parts) > 1 else (sketch,)
