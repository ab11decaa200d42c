"""What a tuning log knows a sketch and a target by. Changing these texts orphans the entries of every stored log."""

from collections.abc import Iterator
from dataclasses import fields, replace
from hashlib import sha256
from typing import Any, NamedTuple

from sketchfuse.codegen.schedule import Job
from sketchfuse.codegen.target.cpu import CpuTarget
from sketchfuse.ir import index
from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.graph import Value
from sketchfuse.ir.printer import call_text, type_text
from sketchfuse.ir.types import DType

SKETCH, FUSION = "sketch", "fusion"
_MOST_SHOWN = 6


class Site(NamedTuple):
    """One thing to decide: a sketch's schedule, or whether to make that sketch by fusion."""

    target: str
    kind: str
    key: str


def site_of(kind: str, job: Job) -> Site:
    return Site(target_text(job), kind, digest(sketch_text(job.sketch)))


def target_text(job: Job) -> str:
    precision = "" if job.precision == DType.F32 else f" {job.precision}"
    precision += " tf32" if not isinstance(job.target, CpuTarget) and job.target.allows_tf32 else ""
    cores = f" {job.target.cores} cores" if isinstance(job.target, CpuTarget) and job.target.cores else ""
    return f"{job.target.name}{precision}{' fast-math' if job.fast_math else ''}{cores}"


def digest(text: str) -> str:
    return sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def sketch_text(sketch: Sketch) -> str:
    """Operators, attributes and types, with tensors and dimensions numbered, and without the contents of tensors."""
    names = {value: f"t{number}" for number, value in enumerate((*sketch.inputs, *sketch.producers))}
    symbols: dict[Any, index.Index] = {}

    def renamed(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(renamed, part))
        if not isinstance(part, index.Expression):
            return part
        for leaf in sorted(index.leaves(part), key=str):
            if isinstance(leaf, index.Symbol):
                symbols.setdefault(leaf, index.symbol(f"d{len(symbols)}_{leaf.low}_{leaf.high}", leaf.low, leaf.high))
        return index.substitute(part, symbols)

    def typed(value: Value) -> str:
        return type_text(value.type.with_shape(renamed(value.shape)))

    def lines() -> Iterator[str]:
        for value in sketch.inputs:
            yield f"{names[value]} = {'weight' if value.is_constant else 'input'} {typed(value)}"
        for node in sketch.nodes:
            attributes = {field.name: renamed(getattr(node.operator, field.name)) for field in fields(node.operator)}
            operands = (names.get(value) or f"constant {typed(value)}" for value in node.inputs)
            yield f"{names[node.output]} = {call_text(replace(node.operator, **attributes), *operands)}"
        yield f"store {', '.join(names[value] for value in sketch.outputs)}"

    return "\n".join(lines())


def summary(sketch: Sketch) -> str:
    """For the log's readers."""
    operators = [node.operator.name for node in sketch.nodes if not is_floating(node)]
    operands = [value for root in sketch.roots for value in root.inputs] or sketch.outputs
    shown = operators if len(operators) <= _MOST_SHOWN else [*operators[: _MOST_SHOWN - 1], "...", operators[-1]]
    return f"{' '.join(shown)}: {' '.join(type_text(value.type).replace(', ', ',') for value in operands)}"
