"""A plan as plain data, which `explain` prints as a table, as JSON or as a page."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from sketchfuse.codegen.emission import kernel_source, scheduled_loops, tile_text
from sketchfuse.codegen.plan.layout import concatenations_in_place
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.step import Step
from sketchfuse.codegen.target.cpu import CpuTarget
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.printer import node_text

from .products import describe_products
from .titles import title_of

FORMAT = 1


def describe(plan: Plan, measured: Mapping[str, float] | None = None) -> dict[str, Any]:
    """`measured` holds seconds by kernel name. docs/research.md lists the fields."""
    names = {step.sketch: step.name for step in plan.steps}
    writers = {value: step.name for step in plan.steps for value in step.sketch.outputs}
    concatenations = concatenations_in_place(plan.graph, names)
    computed = {*plan.graph.inputs, *writers, *(node.output for node in concatenations)}

    def links(read: Iterable[Value], written: Sequence[Value]) -> dict[str, Any]:
        return {
            "reads": [
                {"tensor": value.name, "type": str(value.type), "writer": writers.get(value)}
                for value in read
                if value in computed
            ],
            "returns": [name for name, value in plan.graph.outputs.items() if value in written],
        }

    sketches = [
        _step(plan, step, (measured or {}).get(step.name))
        | links((*step.sketch.inputs, *step.packed), step.sketch.outputs)
        for step in plan.steps
    ]
    return {
        "format": FORMAT,
        "model": plan.graph.name,
        "target": plan.target.name,
        "inputs": {value.name: str(value.type) for value in plan.graph.inputs},
        "outputs": {name: str(value.type) for name, value in plan.graph.outputs.items()},
        "workspace_bytes": plan.workspace_bytes,
        "estimated_seconds": sum(step.estimate.seconds for step in plan.steps),
        "sketches": sketches,
        "concatenations": [
            _component(plan, Sketch((node,), node.outputs), node) | links(node.inputs, node.outputs)
            for node in concatenations
        ],
        "stretches": [[step.name for step in stretch] for stretch in plan.stretches],
        "products": describe_products(plan),
        "unfused": [
            {
                "tensor": decision.value.name,
                "bytes": decision.value.type.largest_bytes,
                "producer": names[decision.producer],
                "consumer": names[decision.consumer],
                "rule": decision.verdict.rule,
                "reason": decision.verdict.reason,
            }
            for decision in plan.decisions
        ],
    }


def _step(plan: Plan, step: Step, measured: float | None) -> dict[str, Any]:
    return {
        "name": step.name,
        "title": "packing" if step.is_packing else title_of(step.sketch),
        "nodes": list(step.origins),
        "schedule": step.schedule.name,
        "config": asdict(step.schedule),
        "flops": step.estimate.flops,
        "bytes": step.estimate.bytes,
        "estimated_seconds": step.estimate.seconds,
        **({} if measured is None else {"measured_seconds": measured}),
        "components": [_component(plan, step.sketch, node) for node in step.sketch.nodes],
        "tile_program": tile_text(plan, step),
    }


def _component(plan: Plan, sketch: Sketch, node: Node) -> dict[str, Any]:
    return {
        "result": node.output.name,
        "operator": node.operator.name,
        "operands": [value.name for value in node.inputs],
        "type": str(node.output.type),
        "memory": sketch.memory(node.output, plan.graph).value,
        "nodes": list(node.origins),
        "text": node_text(node),
    }


def generated_sources(plan: Plan) -> dict[str, str]:
    """By kernel name: the loop nests for a CPU, or the OpenCL C. Kernels of one form share the first one's text."""
    generate = scheduled_loops if isinstance(plan.target, CpuTarget) else kernel_source
    texts: dict[Hashable, str] = {}
    result = {}
    for step in plan.steps:
        views = [plan.views[value] for value in step.tensors]
        key = step.sketch.signature, step.schedule, tuple((view.dtype, view.strides) for view in views)
        if key not in texts:
            texts[key] = generate(plan, step)
        result[step.name] = texts[key]
    return result
