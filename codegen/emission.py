"""Writes one step as TIR, and shows it at each level. This is where TVM is first needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from .plan.planner import Plan
from .program import OpenClSource
from .schedule import Tensors, TileSchedule
from .step import Step
from .target import Target
from .target.cpu import CpuTarget
from .tile.operations import Grid, TileProgram
from .tile.printer import program_text
from .tile.verifier import verify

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


def _lowering_of(target: Target) -> Callable[[Grid, Any], None]:
    if isinstance(target, CpuTarget):
        from .cpu import lowering as cpu

        return cpu.lower_grid
    from .opencl import lowering as opencl

    return opencl.lower_grid


def tile_program(plan: Plan, step: Step) -> TileProgram | None:
    """None for a plug-in's template, which writes its loops itself. This needs no TVM."""
    if not isinstance(step.schedule, TileSchedule):
        return None
    program = step.schedule.program(step.job, Tensors(plan.views, step.packed, step.temporaries))
    verify(program, step.sketch, (*step.packed, *step.temporaries))
    return program


def tile_text(plan: Plan, step: Step) -> str:
    program = tile_program(plan, step)
    return f"# The template {step.schedule.name} writes its own loops.\n" if program is None else program_text(program)


def tile_listing(plan: Plan) -> str:
    """Every kernel's program, under its name and config."""
    return "\n".join(f"# {step.name}: {step.schedule}\n{tile_text(plan, step)}" for step in plan.steps)


def emit(plan: Plan, step: Step, name: str) -> tuple[Function, ...]:
    """One function for each launch."""
    functions: list[Function] = []

    def new_function() -> Function:
        numbered = f"{name}_{len(functions)}" if functions else name
        functions.append(backend_of(plan.target).new_function(numbered, step, plan.views, plan.graph.symbols))
        return functions[-1]

    program = tile_program(plan, step)
    if program is None:
        step.schedule.emit(step.job, new_function)
    for grid in program or ():
        _lowering_of(plan.target)(grid, new_function())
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
