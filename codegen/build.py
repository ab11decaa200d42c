"""Builds a plan's kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from .emission import backend_of, emit
from .plan.planner import Plan
from .program import Argument, Kernel, OpenClSource, Space, Variant
from .step import Step
from .tir.lookups import checked_lookups
from .view import Storage

if TYPE_CHECKING:
    from .tir.function import Function

Progress = Callable[[int, int], None]
"""Told how many kernels are built, and out of how many."""


@dataclass(frozen=True)
class _Built:
    """Code that serves every step like the one that it was built for."""

    functions: tuple[Function, ...]
    products: tuple[bytes | OpenClSource, ...]


def build_variant(plan: Plan, name: str, progress: Progress | None = None) -> Variant:
    """`name` starts the name of every function."""
    backend = backend_of(plan.target)
    steps = (*plan.prepare, *plan.steps)
    keys = [_identity(plan, step) for step in steps]
    distinct = dict(zip(keys, steps, strict=True))
    built: dict[Hashable, _Built] = {}
    for key, step in distinct.items():
        digest = sha256(repr((key, plan.target, plan.graph.symbols)).encode()).hexdigest()[:12]
        functions = emit(plan, step, f"{name}_{step.schedule.name}_{digest}")
        built[key] = _Built(functions, tuple(map(backend.build, functions)))
        if progress:
            progress(len(built), len(distinct))
    numbers: dict[Space, dict[Storage, int]] = {Space.WEIGHT: {}, Space.PREPARED: {}}
    kernels = [_kernel(plan, step, built[key], numbers) for key, step in zip(keys, steps, strict=True)]
    products = [product for each in built.values() for product in each.products]
    return Variant(
        target=plan.target,
        symbols=plan.graph.symbols,
        inputs={value.name: value.type for value in plan.graph.inputs},
        outputs={output: value.type for output, value in plan.graph.outputs.items()},
        weights=tuple(plan.weights[storage] for storage in numbers[Space.WEIGHT]),
        prepared_bytes=tuple(storage.bytes for storage in numbers[Space.PREPARED]),
        arena_bytes=plan.workspace_bytes,
        prepare=tuple(kernels[: len(plan.prepare)]),
        kernels=tuple(kernels[len(plan.prepare) :]),
        objects=tuple(product for product in products if isinstance(product, bytes)),
        sources=_programs([product for product in products if isinstance(product, OpenClSource)]),
    )


def _programs(sources: list[OpenClSource]) -> tuple[OpenClSource, ...]:
    """One source for each set of build options, since a driver takes long to start on each."""
    alike: dict[str, list[OpenClSource]] = {}
    for source in sources:
        alike.setdefault(source.options, []).append(source)
    return tuple(
        OpenClSource(
            "".join(each.text for each in parts),
            tuple(name for each in parts for name in each.functions),
            options,
            tuple(sorted({name for each in parts for name in each.extensions})),
        )
        for options, parts in alike.items()
    )


def _identity(plan: Plan, step: Step) -> Hashable:
    """Everything that the step's code depends on, in a form whose text is the same in every process."""
    views = [plan.views[value] for value in step.tensors]
    layouts = tuple(
        (view.dtype, view.strides, view.offset - view.fixed_offset, _alignment(view.fixed_offset)) for view in views
    )
    return step.sketch.signature, step.schedule, step.job.relaxed, step.job.may_pack, layouts


def _alignment(offset: int) -> bool:
    """Whether four elements at a time can be moved as aligned vectors, which OpenCL kernels ask."""
    return offset % 4 == 0


def _kernel(plan: Plan, step: Step, built: _Built, numbers: dict[Space, dict[Storage, int]]) -> Kernel:
    launches: list[Any] = []
    for function in built.functions:
        counterparts = dict(zip(function.step.tensors, step.tensors, strict=True))
        arguments = []
        for value in function.used:
            view = plan.views[counterparts[value]]
            storage = view.storage
            argument = Argument(storage.space, storage.number, view.fixed_offset * view.dtype.size, view.dtype.size)
            if storage.space in numbers:
                # Numbering on first use leaves out the weights that only their packed form replaced.
                known = numbers[storage.space]
                argument = replace(argument, number=known.setdefault(storage, len(known)))
            arguments.append(replace(argument, offset=argument.offset + plan.arena.get(storage, 0)))
        launches.append(function.launch(tuple(arguments)))
    lookups = tuple((*node.origins, node.output.name)[0] for node in checked_lookups(step.sketch))
    figures = step.estimate.flops, step.estimate.bytes, step.estimate.seconds
    return Kernel(step.name, step.origins, str(step.schedule), tuple(launches), lookups, *figures)
