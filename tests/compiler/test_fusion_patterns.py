"""Common blocks fuse however an exporter has spelled them, and their look-alikes do not."""

import numpy as np
import pytest
from kernels import ONE_KERNEL, assert_close, check, model, plan_of, random_inputs, templates

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Program
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.fusion.kinds import kinds_in
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import load

# Long enough that storing the scores costs more than fusing, so the default policy must find each spelling.
HEADS = "q: f32[1, 4, 402, 16], k: f32[1, 4, 16, 402], v: f32[1, 4, 402, 16], mask: f32[402, 402]"
TOKENS = "q: f32[1, 402, 4, 16], k: f32[1, 402, 4, 16], v: f32[1, 402, 4, 16]"


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (HEADS, "y = reshape(softmax(reshape(q @ k + mask, shape=[1608, 402])), shape=[1, 4, 402, 402]) @ v"),
        (
            TOKENS,
            's = einsum(q, k, equation="bqhd,bkhd->bhqk"); y = einsum(softmax(s / 3), v, equation="bhqk,bkhd->bqhd")',
        ),
        (
            TOKENS,
            's = einsum(k, q / 3, equation="aecd,abcd->acbe"); y = einsum(softmax(s), v, equation="acbe,aecd->abcd")',
        ),
    ],
    ids=["flattened", "einsum", "keras"],
)
def test_attention_in_other_shapes_is_one_kernel(inputs, body):
    assert templates(check(model(inputs, body))) == ["pipeline"]


def test_attention_that_widens_its_scores_can_stream():
    """Whether it pays depends on the CPU: both products share a register tile, of which doubles leave floats half."""
    plan = check(model(HEADS, "y = softmax(cast(q @ k, to=f64)) @ cast(v, to=f64)"), fusion=ONE_KERNEL)
    assert plan.steps[0].schedule.chunk


def test_attention_over_bounded_tokens_may_flatten_its_heads():
    body = (
        "s = q @ transpose(q, order=[0, 1, 3, 2]); y = reshape(softmax(reshape(s, shape=[-1, T])), shape=s.shape) @ q"
    )
    text = "dim T = 1..600\n" + model("q: f32[2, 3, T, 8]", body)
    assert templates(check(text, sizes=[{"T": 1}, {"T": 600}])) == ["pipeline"]


def test_attention_gives_zeros_where_pytorch_guards_against_nan(target, tmp_path):
    mask = np.triu(np.full((402, 402), -np.inf, np.float32))
    mask[5, 2], mask[7, 1] = np.nan, np.inf
    text = model(HEADS, "p = softmax(q @ k + mask); y = where(not(equal(p, p)), 0, p) @ v")
    graph = parse_sf(text)
    (device,) = Options(target=target).targets
    plan = plan_of(graph, device)
    assert templates(plan) == ["pipeline"]
    write_package(Program("model", {}, (build_variant(plan, "model"),)), tmp_path / "package")
    inputs = random_inputs(graph, {}) | {"mask": mask}
    with load(tmp_path / "package") as loaded:
        assert_close(loaded.run(inputs), interpret(graph, inputs))


def test_attention_in_half_precision_is_one_kernel():
    text = model(HEADS.replace("f32", "f16"), "y = softmax(q @ k / 3 + mask) @ v")
    assert templates(check(text, tolerance=4e-3)) == ["pipeline"]


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (HEADS, "y = transpose(softmax(q @ k), order=[0, 1, 3, 2]) @ v"),
        (HEADS, "y = transpose(softmax(transpose(q @ k, order=[0, 1, 3, 2])), order=[0, 1, 3, 2]) @ v"),
        (HEADS, "y = reshape(softmax(reshape(q @ k, shape=[804, 804])), shape=[1, 4, 402, 402]) @ v"),
        (HEADS, "p = softmax(q @ k); y = where(not(equal(p, p)), 1, p) @ v"),
    ],
    ids=["transposed", "along-queries", "two-rows", "ones-for-nan"],
)
def test_what_only_looks_like_attention_is_not_streamed(inputs, body):
    (step,) = check(model(inputs, body), fusion=ONE_KERNEL).steps
    assert "attention" not in kinds_in(step.sketch)


@pytest.mark.parametrize(("after", "is_absorbed"), [([0, 1, 2, 0], True), ([0, 1, 0, 1], False)])
def test_a_convolution_takes_channels_last_padding(after, is_absorbed):
    body = (
        f"p = transpose(pad(x, before=[0, 0, 1, 0], after={after}), order=[0, 3, 1, 2]); "
        "w = weight f32[6, p.shape[1], 3, 3] seeded; y = conv2d(p, w, stride=2)"
    )
    plan = check(model("x: f32[1, 8, 9, 4]", body))
    assert any(node.operator.name == "pad" for node in plan.graph.nodes) != is_absorbed
