"""Concatenations as conditional reads, slices and gathers that narrow their sources, and maps that share a launch."""

import numpy as np
import pytest
from kernels import ONE_KERNEL, assert_close, check, model, packaged, plan_of, random_inputs, templates

from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.fusion.kinds import kinds_in
from sketchfuse.compiler.fusion.policies import POLICIES
from sketchfuse.compiler.planning import Settings, run_passes
from sketchfuse.ir import ops
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import PackageError, load

ROTARY = (
    "r = concat(-slice(x, axis=2, start={half}, count={half}), slice(x, axis=2, start=0, count={half}), axis=2); "
    "y = x * c + r * s"
)


def rotary(half):
    return model(f"x: f32[3, 50, {2 * half}], c: f32[50, {2 * half}], s: f32[50, {2 * half}]", ROTARY.format(half=half))


@pytest.mark.parametrize("half", [32, 21])
def test_a_rotary_embedding_is_one_kernel(target, half):
    (device,) = Options(target=target).targets
    plan = check(rotary(half), device)
    assert (templates(plan), plan.workspace_bytes) == (["pointwise"], 0)


def test_concat_reads_can_be_disabled():
    plan = plan_of(rotary(32), disable=frozenset({"concat-reads"}))
    assert not any(isinstance(node.operator, ops.Concat) for step in plan.steps for node in step.sketch.nodes)


@pytest.mark.long
@pytest.mark.parametrize(
    "body",
    [
        "y = reshape(j, shape=[-1]) * 2",
        "y = slice(j, axis=1, start=37, count=19, step=-2) + 1",
        "y = gather(j, i, axis=1)",
        "y = softmax(j)",
        "y = j @ transpose(j, order=[1, 0])",
        "y = softmax(concat(a @ transpose(a, order=[1, 0]), b, axis=1))",
    ],
    ids=["flattened", "backwards", "gathered", "reduced", "multiplied", "of a product"],
)
def test_a_concatenation_is_read_through_anything(target, body):
    (device,) = Options(target=target).targets
    inputs = "a: f32[6, 37], b: f32[6, 1], c: f32[6, S], i: i64[40]"
    text = model(inputs, "j = concat(exp(a), b, tanh(c), axis=1); " + body, dimensions="dim S = 0..30")
    check(text, device, [{"S": 0}, {"S": 27}], fusion=ONE_KERNEL)


def products(text):
    graph = run_passes(parse_sf(text), Settings())
    inputs = random_inputs(graph, {symbol.name: 5 for symbol in graph.symbols})
    assert_close(interpret(graph, inputs), interpret(parse_sf(text), inputs))
    return [node.output.shape for node in graph.nodes if isinstance(node.operator, ops.MatMul)]


LAYER = "w = weight f32[16, 24] seeded; b = weight f32[24] seeded; h = x @ w + b; "
BLOCK = "v = weight f32[24, 24] seeded; n = h / sqrt(reduce(h * h, kind=sum, axes=[2])); r = h + n @ v; "
HALVES = "g = slice(h, axis=2, start=0, count=12); u = slice(h, axis=2, start=12, count=12); "


@pytest.mark.parametrize(
    ("body", "outputs", "shapes"),
    [
        ("y = slice(tanh(h), axis=1, start=T - 1, count=1)", "y", [(3, 1, 24)]),
        ("y = slice(h, axis=0, start=2, count=1) + 1", "y", [(1, "T", 24)]),
        (HALVES + "y = swish(g) * u", "y", [(3, "T", 12)] * 2),
        (HALVES + "y = exp(g); z = exp(u)", "y, z", [(3, "T", 24)]),
        ("y = slice(h, axis=2, start=3, count=2)", "y, h", [(3, "T", 24)]),
        ("t = tanh(h); y = slice(t, axis=2, start=3, count=2); z = exp(h)", "y, z", [(3, "T", 24)]),
        (BLOCK + "y = slice(r, axis=1, start=T - 1, count=1)", "y", [(3, 1, 24)] * 2),
        (BLOCK + "y = slice(r, axis=2, start=3, count=2)", "y", [(3, "T", 24), (3, "T", 2)]),
    ],
    ids=[
        "last token",
        "one of a batch",
        "gate",
        "parts that never meet",
        "returned whole",
        "read whole",
        "a block",
        "columns",
    ],
)
def test_a_slice_narrows_a_product_that_nothing_else_needs(body, outputs, shapes):
    found = products(model("x: f32[3, T, 16]", LAYER + body, outputs, "dim T = 1..40"))
    assert [tuple(extent if isinstance(extent, int) else str(extent) for extent in shape) for shape in found] == shapes


def test_cross_entropy_stores_nothing_as_large_as_its_logits():
    body = "y = -mean(gather_elements(log_softmax(x), label, axis=1), axes=[0, 1])"
    plan = check(model("x: f32[70, 5003], label: i64[70, 1]", body))
    assert plan.workspace_bytes < 70 * 5003
    with packaged(plan) as folder, load(folder) as package, pytest.raises(PackageError, match="out of range"):
        package.run({"x": np.zeros((70, 5003), np.float32), "label": np.full((70, 1), 5003)})


def test_independent_maps_share_a_launch(target):
    (device,) = Options(target=target).targets
    inputs = "a: f32[70, 33], b: f32[5], c: f32[S, 7], d: i32[], e: f32[70, 33]"
    body = "u = exp(a); v = u * a; w = tanh(b); x = transpose(c, order=[1, 0]) + 1; y = d * d; z = -e"
    text = model(inputs, body, "u, v, w, x, y, z", "dim S = 0..50")
    (step,) = check(text, device, [{"S": 0}, {"S": 49}]).steps
    assert "horizontal" in kinds_in(step.sketch)
    assert len(plan_of(text, device, disable=frozenset({"horizontal"})).steps) == 5
    assert len(plan_of(text, device, fusion=POLICIES["none"]).steps) > 5


def test_a_map_that_divides_by_a_size_shares_a_launch_with_one_of_odd_length(target):
    """PoCL stored to a wild address when the second began in the middle of a vector of work-items."""
    body = "u = a * b; y = resize(x, scale=[0.5, 0.5], axes=[1, 2])"
    text = model("a: f32[35292, 5], b: f32[5], x: f32[3, 9, W]", body, "u, y", "dim W = 2..256")
    (device,) = Options(target=target).targets
    (step,) = check(text, device, [{"W": width} for width in (7, 33, 64, 201)]).steps
    assert "horizontal" in kinds_in(step.sketch)
