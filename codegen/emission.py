"""Writes one step as TIR, and shows it at each level. This is where TVM is first needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from .plan.planner import Plan
from .program import OpenClSource
from .step import Step
from .target import Target
from .target.cpu import CpuTarget

if TYPE_CHECKING:
    from .tir.function import Function


class Backend(Protocol):
    """What each target's `backend` module has."""

    @property
    def new_function(self) -> Callable[..., Function]: ...

    def build(self, function: Any) -> bytes | OpenClSource: ...

    def source(self, function: Any) -> str: ...


def backend_of(target: Target) -> Backend:
    # Importing TVM takes over a second, and planning or a cache hit must not pay for it.
    if isinstance(target, CpuTarget):
        from .tir.cpu import backend as cpu

        return cpu
    from .tir.opencl import backend as opencl

    return opencl


def emit(plan: Plan, step: Step, name: str) -> tuple[Function, ...]:
    """One function for each launch."""
    functions: list[Function] = []

    def new_function() -> Function:
        numbered = f"{name}_{len(functions)}" if functions else name
        functions.append(backend_of(plan.target).new_function(numbered, step, plan.views, plan.graph.symbols))
        return functions[-1]

    step.schedule.emit(step.job, new_function)
    return tuple(functions)


def tensor_expression(step: Step) -> str:
    """What the step computes, unscheduled, as TVMScript."""
    from .tir.tensor_expression import tensor_expression

    return tensor_expression(step.sketch)


def scheduled_loops(plan: Plan, step: Step) -> str:
    """The step's loop nests, as TVMScript."""
    return "\n\n".join(str(function.prim_func().script()) for function in emit(plan, step, step.name))


def kernel_source(plan: Plan, step: Step) -> str:
    """What TVM generates for the step: assembly on a CPU, OpenCL C otherwise."""
    return "\n\n".join(map(backend_of(plan.target).source, emit(plan, step, step.name)))
