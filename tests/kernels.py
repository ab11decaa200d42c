"""Compiles a graph through chosen schedules, and holds the result to the interpreter."""

import tempfile
from contextlib import contextmanager

import numpy as np

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Program
from sketchfuse.codegen.target.cpu import CpuTarget
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.fusion.policies import Policy
from sketchfuse.compiler.planning import Settings, plan_graph
from sketchfuse.ir import index
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import load


def _merge_everything(grouping):
    proposal = grouping.propose(*grouping.groups)
    assert proposal, proposal.verdict
    grouping.merge(proposal)


ONE_KERNEL = Policy("one kernel", _merge_everything)


def model(inputs, body, outputs="y", dimensions=""):
    return f"{dimensions}\nmodel m({inputs}) -> ({outputs}) {{\n{body}\n}}"


def plan_of(model, target=None, **settings):
    graph = parse_sf(model) if isinstance(model, str) else model
    return plan_graph(graph, target or cpu_target(), Settings(**settings))


def random_inputs(graph, sizes, seed=0):
    generator = np.random.default_rng(seed)
    values = {symbol: sizes[symbol.name] for symbol in graph.symbols}
    inputs = {}
    for value in graph.inputs:
        shape = tuple(index.substitute(extent, values) for extent in value.shape)
        data = generator.standard_normal(shape) if value.dtype.is_float else generator.integers(0, 4, shape)
        inputs[value.name] = np.asarray(data).astype(value.dtype.numpy)
    return inputs


def assert_close(actual, expected, tolerance=2e-5):
    """Every element, against the size of the whole tensor, so that one wrong corner cannot hide in a norm."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(actual[name], wanted, name)
            continue
        wanted = wanted.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(actual[name].astype(np.float64), wanted, 0, tolerance * scale, err_msg=name)


@contextmanager
def packaged(plan):
    with tempfile.TemporaryDirectory() as folder:
        write_package(Program("model", {}, (build_variant(plan, "model"),)), f"{folder}/package")
        yield f"{folder}/package"


def check(model, target=None, sizes=({},), inputs=None, tolerance=2e-5, reference=None, **settings):
    """Gives the plan. `sizes` lists the values of the bounded dimensions to try."""
    graph = parse_sf(model) if isinstance(model, str) else model
    plan = plan_of(graph, target, **settings)
    # One thread takes every task in order, and three take them in any order.
    with packaged(plan) as folder:
        for threads in (1, 3) if isinstance(plan.target, CpuTarget) else (None,):
            with load(folder, threads=threads) as package:
                for seed, size in enumerate(sizes):
                    given = {**random_inputs(graph, size, seed + (threads or 0)), **(inputs or {})}
                    assert_close(package.run(given), interpret(reference or graph, given), tolerance)
    return plan


def templates(plan):
    return [step.schedule.name for step in plan.steps]
