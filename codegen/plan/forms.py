"""The forms in which kernels read their weights. Variants that agree on a weight's form share one copy of it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Value
from sketchfuse.ir.ops.components.contractions import Contraction

from ..schedule import Job, Schedule

FEWEST_SHARED = 4096
"""The elements of the smallest weight that is worth a slower kernel."""
SAMPLES = 509
"""The elements that a key holds."""

Key: TypeAlias = Hashable
"""Identifies a weight in another variant, whose graph has its own copy. It only steers the choice of kernels, so a
sample of the elements will do: the package stores two tensors once only if all their bytes are equal."""


@dataclass(frozen=True)
class Form:
    recipe: Hashable
    """The signature of the packing; None for a weight as the graph has it."""
    sources: tuple[Key, ...]
    """Siblings are packed together, and so are codes and their scales."""
    example: Schedule = field(compare=False)
    """A config that reads it."""


Forms: TypeAlias = Mapping[Key, Form]

_KEYS: WeakKeyDictionary[Value, Key] = WeakKeyDictionary()


def weights_of(job: Job) -> dict[Value, Key]:
    """The large constants behind the right operands of its products."""
    sketch = job.sketch
    operands = [root.inputs[1] for root in sketch.roots if isinstance(root.operator, Contraction)]
    behind = (*operands, *sketch.part(operands).inputs) if operands else ()
    return {value: _key(value) for value in behind if value.data is not None and value.data.size >= FEWEST_SHARED}


def recipes(job: Job, schedule: Schedule) -> list[Sketch]:
    """What computes each packed tensor. Each ends in a copy, since a schedule may ask for a tensor as it is."""
    builder = Builder()
    with builder.origin(*(name for root in job.sketch.roots for name in root.origins)):
        packed = [builder.add(ops.Copy(), value, name="packed") for value in schedule.pack(job, builder)]
    whole = Sketch((*job.sketch.nodes, *builder.nodes), ())
    return [whole.part([value]) for value in packed]


def forms_of(job: Job, schedule: Schedule) -> dict[Key, Form]:
    weights = weights_of(job)
    forms = {key: Form(None, (key,), schedule) for key in weights.values()}
    for recipe in recipes(job, schedule) if weights else ():
        sources = tuple(weights[value] for value in recipe.inputs if value in weights)
        forms |= dict.fromkeys(sources, Form(recipe.signature, sources, schedule))
    return forms


def bytes_apart(job: Job, schedule: Schedule, forms: Forms) -> int:
    """Of the weights that the kernel would need in another form than these."""
    sizes = {key: value.type.largest_bytes for value, key in weights_of(job).items() if key in forms}
    own = forms_of(job, schedule) if sizes else {}
    return sum(size for key, size in sizes.items() if own[key] != forms[key])


def demands_on(job: Job, forms: Forms) -> Hashable:
    """What the forms ask of a job, in terms that are equal for sketches of one signature."""
    keys = list(weights_of(job).values()) if forms else []
    return tuple(
        (position, form.recipe, tuple(keys.index(source) if source in keys else None for source in form.sources))
        for position, form in enumerate(map(forms.get, keys))
        if form
    )


def _key(value: Value) -> Key:
    if value not in _KEYS:
        data = np.asarray(value.data)
        places = np.unravel_index(np.linspace(0, data.size - 1, SAMPLES).astype(np.int64), data.shape)
        _KEYS[value] = value.type, data[places].tobytes()
    return _KEYS[value]
