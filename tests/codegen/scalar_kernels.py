"""Compiles many elementwise operators into a few kernels, and runs them."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.plan.planner import make_plan
from sketchfuse.codegen.program import Program
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.planning import make_scheduler
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.types import TensorType
from sketchfuse.runtime import load

OUTPUTS_PER_KERNEL = 40


class Case(NamedTuple):
    """Each operand is an input's name or a NumPy scalar, which becomes a constant."""

    operator: Elementwise
    operands: tuple

    def arrays(self, inputs):
        # Whole arrays, since NumPy's power takes short cuts for a scalar exponent.
        shape = next(iter(inputs.values())).shape
        return [inputs[each] if isinstance(each, str) else np.full(shape, each) for each in self.operands]


def case(operator, *operands):
    return Case(operator, operands)


def plan_cases(cases, inputs, lanes=None, **options):
    """No pass runs, so each operator reaches code generation as it is."""
    builder = Builder()
    values = {name: builder.input(name, TensorType.of(array)) for name, array in inputs.items()}
    results = [
        builder.add(operator, *(values[each] if isinstance(each, str) else builder.constant(each) for each in operands))
        for operator, operands in cases
    ]
    graph = builder.finish({f"result{number}": value for number, value in enumerate(results)})
    chosen = Options(**options)
    scheduler = make_scheduler(chosen.targets[0], chosen.settings)
    jobs = []
    for start in range(0, len(results), OUTPUTS_PER_KERNEL):
        part = slice(start, start + OUTPUTS_PER_KERNEL)
        job = scheduler.job(Sketch(graph.nodes[part], tuple(results[part])))
        choice = scheduler.choose(job)
        jobs.append((job, replace(choice, schedule=replace(choice.schedule, lanes=lanes)) if lanes else choice))
    return make_plan(graph, jobs, scheduler)


def program_of(cases, inputs, **options):
    return Program("model", {}, (build_variant(plan_cases(cases, inputs, **options), "model"),))


def run_cases(cases, inputs, **options):
    with tempfile.TemporaryDirectory() as folder:
        write_package(program_of(cases, inputs, **options), Path(folder, "package"))
        with load(Path(folder, "package")) as model:
            return list(model.run(inputs).values())
