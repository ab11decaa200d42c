"""Streams that skip what a mask hides, that are split among tasks, and whose products have few rows."""

from dataclasses import replace

import numpy as np
import pytest
from kernels import ONE_KERNEL, assert_close, check, model, packaged, plan_of, random_inputs, templates

from sketchfuse.codegen import cpu, opencl
from sketchfuse.codegen.emission import tile_program
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.ir import ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.types import DType, TensorType
from sketchfuse.runtime import load

QUERIES, KEYS = 150, 301
LOWEST = np.finfo(np.float32).min
DISTANCE = np.arange(QUERIES)[:, None] - np.arange(KEYS)
HEADS = f"q: f32[2, {QUERIES}, 20], k: f32[2, {KEYS}, 20], v: f32[2, {KEYS}, 18]"
SCORES = "s = q @ transpose(k, order=[0, 2, 1]) * 0.3; "


def device_of(target):
    (device,) = Options(target=target).targets
    return device


def streamed(**fields):
    """Chooses the first streamed pipeline that can have these fields."""

    def choose(job):
        configs = [replace(config, **fields) for config in (cpu if job.is_cpu else opencl).Pipeline.candidates(job)]
        if not job.is_cpu:
            configs = [replace(config, chunk=32, slices=(1,) * len(config.slices)) for config in configs]
        return next(config for config in configs if config.chunk and config.supports(job))

    return choose


def masks(hidden):
    visible = {
        "causal": DISTANCE >= 0,
        "window": abs(DISTANCE + 200) < 9,
        "one late key": np.broadcast_to(np.arange(KEYS) == KEYS - 1, DISTANCE.shape),
        "blind rows": (DISTANCE >= 0) & (np.arange(QUERIES)[:, None] % 70 != 3),
        "nothing": np.zeros(DISTANCE.shape, bool),
    }
    return [np.where(seen, 0, hidden).astype(np.float32) for seen in visible.values()]


@pytest.mark.long
def test_one_kernel_skips_whatever_mask_it_is_given(target):
    graph = parse_sf(model(f"{HEADS}, mask: f32[{QUERIES}, {KEYS}]", SCORES + "y = softmax(s + mask) @ v"))
    plan = plan_of(graph, device_of(target), fusion=ONE_KERNEL, schedules=streamed(skips=True, splits=2))
    inputs, spoilt = random_inputs(graph, {}), masks(-np.inf)[0]
    spoilt[5, 250], spoilt[80, 290] = np.nan, np.inf
    with packaged(plan) as folder, load(folder) as package:
        for mask in (*masks(-np.inf), *masks(LOWEST), *masks(-1e4)[:3], spoilt):
            assert_close(package.run(inputs | {"mask": mask}), interpret(graph, inputs | {"mask": mask}))
        # Only a kernel that never reads the last value can give numbers.
        for hidden in (-np.inf, LOWEST, -1e9):
            given = inputs | {"mask": masks(hidden)[0]}
            poisoned = np.where(np.arange(KEYS)[:, None] == KEYS - 1, np.float32(np.nan), inputs["v"])
            assert_close(package.run(given | {"v": poisoned}), interpret(graph, given))


def test_a_comparison_of_subscripts_is_a_mask_at_any_size(target):
    text = model(
        "q: f32[2, T, 8], k: f32[2, T, 8], v: f32[2, T, 8]",
        SCORES + "d = reshape(iota(count=T), shape=[T, 1]) - iota(count=T); "
        "y = softmax(where(and(less_equal(0, d), less(d, 40)), s, -1e30)) @ v",
        dimensions="dim T = 1..300",
    )
    check(text, device_of(target), [{"T": 1}, {"T": 77}, {"T": 300}], fusion=ONE_KERNEL, schedules=streamed(skips=True))


def attention_under(mask):
    builder = Builder()
    q, k, v = (
        builder.input(name, TensorType(DType.F32, shape))
        for name, shape in (("q", (8, QUERIES, 16)), ("k", (8, 16, KEYS)), ("v", (8, KEYS, 16)))
    )
    scores = builder.add(ops.Add(), builder.add(ops.MatMul(), q, k), builder.constant(mask))
    return builder.finish({"y": builder.add(ops.MatMul(), builder.add(ops.Softmax(), scores), v)})


def test_a_constant_mask_is_kept_as_its_diagonals_and_skipped():
    graph = attention_under(masks(-np.inf)[1] + np.float32(0.01) * DISTANCE.astype(np.float32))
    plan = check(graph)
    assert [step.schedule.skips for step in plan.steps] == [True]
    assert [value.shape for value in plan.graph.constants if value.rank] == [(QUERIES + KEYS - 1,)]
    assert not plan_of(graph, disable=frozenset({"masks"})).steps[0].schedule.skips


def test_a_constant_that_nearly_repeats_stays_whole():
    mask = masks(-np.inf)[0]
    mask[100, 7] = -0.0
    assert DISTANCE.shape in [value.shape for value in plan_of(attention_under(mask)).graph.constants]


@pytest.mark.parametrize(
    "scores",
    ["s * mask", "s + mask + s * s", "s * 1e9 + mask", "tanh(s + mask)"],
    ids=["multiplied", "data twice", "large scale", "capped afterwards"],
)
def test_what_only_looks_like_a_mask_is_not_skipped(scores):
    text = model(f"{HEADS}, mask: f32[{QUERIES}, {KEYS}]", SCORES + f"y = softmax({scores}) @ v")
    (step,) = plan_of(text, fusion=ONE_KERNEL).steps
    assert step.schedule.chunk
    assert step.schedule.skips == (scores == "s * 1e9 + mask")


SHARED = (
    "keys = reshape(broadcast(k, shape=[1, 2, 3, T, 24]), shape=[1, 6, T, 24]); "
    "values = reshape(broadcast(v, shape=[1, 2, 3, T, 20]), shape=[1, 6, T, 20]); "
    "y = softmax(rms_norm(q) @ transpose(keys, order=[0, 1, 3, 2]) + mask) @ values"
)


@pytest.mark.parametrize(("queries", "keys", "sizes"), [(1, "1003", [{}]), (2, "1..2000", [{"T": 1}, {"T": 1301}])])
def test_heads_that_share_their_keys_share_a_tile(target, queries, keys, sizes):
    inputs = f"q: f32[1, 6, {queries}, 24], k: f32[1, 2, 1, T, 24], v: f32[1, 2, 1, T, 20], mask: f32[T]"

    def most_split(job):
        template = cpu.Thin if job.is_cpu else opencl.Thin
        return max((config for config in template.candidates(job) if config.supports(job)), key=lambda own: own.splits)

    text = model(inputs, SHARED, dimensions=f"dim T = {keys}")
    (step,) = check(text, device_of(target), sizes, fusion=ONE_KERNEL, schedules=most_split).steps
    assert step.schedule.tile[1:3] == (3, queries)
    assert step.schedule.splits > 1


def test_one_query_over_a_long_cache_is_one_thin_kernel():
    text = model("q: f32[1, 1, 64], k: f32[1, 50000, 64], v: f32[1, 50000, 64]", SCORES + "y = softmax(s) @ v")
    (step,) = check(text).steps
    assert (step.schedule.name, step.schedule.splits) == ("thin", 16)
    assert "thin" not in templates(plan_of(text, disable=frozenset({"thin"})))
    assert all(
        getattr(step.schedule, "chunk", 0) == 0 or step.schedule.splits == 1
        for step in plan_of(text, disable=frozenset({"splits"})).steps
    )


def test_pytorchs_attention_for_one_query_streams_with_its_guard_and_scales(target):
    """Its export scales both operands, and turns the weights of a row that is wholly masked into zeros."""
    body = """w = softmax((q * 0.35) @ (transpose(k, order=[0, 2, 1]) * 0.35) + mask)
        y = where(not(equal(w, w)), 0, w) @ v"""
    text = model("q: f32[2, 1, 64], k: f32[2, 9000, 64], v: f32[2, 9000, 64], mask: f32[2, 1, 9000]", body)
    mask = np.float32([0, -np.inf]).reshape(2, 1, 1).repeat(9000, 2)
    thin = cpu.Thin if target == "cpu" else opencl.Thin

    def streaming(job):
        return next(config for config in thin.candidates(job) if config.chunk and config.supports(job))

    plan = check(text, device_of(target), inputs={"mask": mask}, fusion=ONE_KERNEL, schedules=streaming)
    products = [node for node in plan.graph.nodes if isinstance(node.operator, ops.Mul)]
    assert [node.output.shape for node in products if 64 in node.output.shape] == [(2, 1, 64)]


def test_both_launches_of_a_split_stream_may_need_an_earlier_stage():
    body = SCORES + "n = reduce(q * q, kind=sum, axes=[2]); y = softmax(s / n) @ v * n"
    check(model(HEADS, body), fusion=ONE_KERNEL, schedules=streamed(splits=2))


def test_a_task_after_an_empty_split_stages_its_own_queries():
    text = model(
        "q: f32[5, 7, 20], k: f32[5, T, 20], v: f32[5, T, 9]", SCORES + "y = softmax(s) @ v", "y", "dim T = 1..900"
    )
    plan = check(text, sizes=[{"T": size} for size in (1, 50, 900)], fusion=ONE_KERNEL, schedules=streamed(splits=4))
    assert all(grid.has_idle_operations for grid in tile_program(plan, plan.steps[0]))
