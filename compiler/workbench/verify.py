"""Compares a model's outputs with those expected, and finds where a difference starts."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.step import Step
from sketchfuse.codegen.target import Target
from sketchfuse.codegen.target.cpu import CpuTarget
from sketchfuse.ir import index
from sketchfuse.ir.graph import Graph, Value
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.ops.components.index_maps import IndexMap
from sketchfuse.ir.types import Array, DType
from sketchfuse.runtime.observing import difference

from ..driver.api import make_plan
from ..driver.loading import LoadOptions
from ..driver.options import Options
from ..driver.reproducer import kernel_graph
from ..passes.decompose import decompose
from ..passes.quantised.products import may_round_activations
from ..planning import run_passes
from ..system.limits import require_memory
from .probe import stored_tensors
from .reference import Reference

WINOGRAD = "winograd"
NO_SINGLE_FAULT = (
    "Each kernel and pass agrees with the interpreter on its own. The model may be amplifying rounding errors."
)
NOT_LOCATED = (
    "The model has a host program, through which kernels are not checked one by one. Narrow it with --outputs."
)
TOLERANCES = {DType.F32: 1e-4, DType.F64: 1e-4, DType.F16: 1e-2, DType.BF16: 5e-2}
"""The relative L2 error that passes by default, by the narrowest float in use."""
ROUNDED_TOLERANCE = 1e-3
"""Where products of quantised weights may round their activations to 16 bits."""


def default_tolerance(dtypes: Iterable[DType]) -> float:
    return max(TOLERANCES.get(dtype, 0.0) for dtype in (DType.F32, *dtypes))


def tolerance_for(graph: Graph, options: Options) -> float:
    components = decompose(graph)
    # Activations that are rounded to 8 bits keep about as many digits as bfloat16 has.
    coarse = [DType.BF16 for node in components.nodes if getattr(node.operator, "activation_bits", None) == 8]
    narrowest = DType.F16 if options.precision == "tf32" else DType(options.precision)  # Both keep 11 bits.
    tolerance = default_tolerance((narrowest, *coarse, *(value.dtype for value in graph.producers)))
    is_rounded = any(may_round_activations(node, components.producers.get) for node in components.nodes)
    return max(tolerance, ROUNDED_TOLERANCE) if is_rounded else tolerance


def largest_difference(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    return max((difference(actual[name], array) for name, array in expected.items()), default=0.0)


@dataclass(frozen=True)
class Culprit:
    """A kernel whose results are not those that the interpreter makes of the same operands."""

    step: Step
    error: float
    inputs: Mapping[str, Array]


def check_interpretable(graph: Graph) -> None:
    """The interpreter stores each tensor that a kernel would fuse away. Most index maps are only views."""
    stored = {value for node in graph.nodes if not isinstance(node.operator, IndexMap) for value in node.outputs}
    for node in graph.nodes:
        held = stored.intersection((*node.inputs, *node.outputs))
        needed = sum(index.bounds(value.type.elements)[0] * value.dtype.size for value in held)
        require_memory(needed, f"interpreting {node.outputs[0].name!r}", "use smaller shapes, or give --expect")


def find_cause(
    reference: Reference, options: Options, outputs: Mapping[str, Array], tolerance: float, loading: LoadOptions
) -> Culprit | str | None:
    """Why the compiled graph's `outputs` are not the interpreter's: a kernel, a sentence, or None if only rounding."""
    # A probe returns every tensor, and so keeps none.
    graph, inputs = replace(reference.graph, state=()), reference.inputs
    for plan in _plans_here(graph, options):
        if plan.blocks:
            return None if reference.accepts(outputs, tolerance) else NOT_LOCATED
        stored = stored_tensors(plan, options, inputs, loading)
        if culprit := _first_wrong_kernel(plan, reference, stored, tolerance):
            return culprit
        again = {name: stored[value] for name, value in plan.graph.outputs.items()}
        # The outputs came from one of the targets, and another may round in its own way.
        if not largest_difference(again, outputs) <= tolerance and not reference.accepts(outputs, tolerance):
            return "The same kernels give other results when no memory is reused. Suspect the memory plan, or a race."
    if reference.accepts(outputs, tolerance):
        return None
    stages: dict[str, Graph] = {}
    run_passes(graph, options.settings, stages.__setitem__)
    for name, stage in stages.items():
        if not reference.accepts(interpret(stage, inputs), tolerance):
            return f"Each kernel agrees with the interpreter, but the pass {name!r} changes the result."
    return NO_SINGLE_FAULT


def without_winograd(graph: Graph, options: Options, cause: Culprit | str) -> Options | None:
    """The options that show whether Winograd's algorithm is behind this cause, if it may be."""
    steps = [cause.step] if isinstance(cause, Culprit) else []
    if cause is NO_SINGLE_FAULT:
        steps = [step for plan in _plans_here(graph, options) for step in plan.steps]
    if not any(step.schedule.name == WINOGRAD for step in steps):
        return None
    # A plan or a tuning log may insist on it.
    fusion = "cost" if options.settings.schedules else options.fusion
    return replace(options, disable=(*options.settings.disable, WINOGRAD), fusion=fusion, tuning=None, dump_ir=None)


def _plans_here(graph: Graph, options: Options) -> Iterator[Plan]:
    return (make_plan(graph, target, replace(options, dump_ir=None)) for target in filter(_runs_here, options.targets))


def _runs_here(target: Target) -> bool:
    return not isinstance(target, CpuTarget) or set(target.features) <= set(cpu_target().features)


def _first_wrong_kernel(
    plan: Plan, reference: Reference, stored: Mapping[Value, Array], tolerance: float
) -> Culprit | None:
    for step in plan.steps:
        if step.is_packing:
            continue  # It packs weights for the next kernel, whose results would show a fault.
        kernel = kernel_graph(step)
        operands = {value.name: stored[value] for value in kernel.inputs}
        # The model's inputs give the sizes of its bounded dimensions.
        whole = replace(kernel, inputs=tuple(dict.fromkeys((*plan.graph.inputs, *kernel.inputs))))
        alone = replace(reference, graph=whole, inputs={**reference.inputs, **operands})
        results = {name: stored[value] for name, value in kernel.outputs.items()}
        if not alone.accepts(results, tolerance):
            return Culprit(step, alone.error(results), operands)
    return None
