"""Which order tensors get, and how vectors go through tensors that lie across them."""

import pytest
from kernels import ONE_KERNEL, check, model, plan_of
from tensor_core_cases import TWINS

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.emission import tile_listing, tile_text
from sketchfuse.compiler.fusion.policies import POLICIES


def test_maps_that_transpose_turn_their_vectors():
    shapes = {"a": "f32[37, 300]", "b": "f64[530, 17]", "c": "bool[3, 40, 33]", "d": "f16[70, 50]", "e": "i64[S, 45]"}
    inputs = ", ".join(f"{name}: {type}" for name, type in shapes.items())
    body = (
        "t = transpose(a, order=[1, 0]); u = exp(t); v = t + u; w = transpose(b, order=[1, 0]); "
        "x = not(transpose(c, order=[0, 2, 1])); y = transpose(d, order=[1, 0]); z = transpose(e, order=[1, 0])"
    )
    plan = check(model(inputs, body, "u, v, w, x, y, z", "dim S = 0..90"), sizes=[{"S": 0}, {"S": 3}, {"S": 90}])
    assert tile_listing(plan).count("turned to") == len(shapes)


def group_norm(channels, groups, side):
    return (
        f"g = reshape(c, shape=[2, {groups}, -1]); scale = weight f32[{channels}, 1, 1] seeded; "
        f"m = mean(g, axes=[2]); n = (g - m) / sqrt(mean((g - m) * (g - m), axes=[2]) + 0.01); "
        f"h = swish(reshape(n, shape=[2, {channels}, {side}, {side}]) * scale); "
        f"last = weight f32[16, {channels}, 3, 3] seeded; y = conv2d(h, last)"
    )


@pytest.mark.parametrize(("channels", "groups", "side"), [(88, 22, 45), (70, 7, 9)])
def test_a_group_norm_after_a_convolution_fills_its_vectors(channels, groups, side):
    body = f"w = weight f32[{channels}, 3, 1, 1] seeded; c = conv2d(x, w); " + group_norm(channels, groups, side)
    plan = check(model(f"x: f32[2, 3, {side}, {side}]", body, "y, m"), disable=frozenset({"prologue", "depth-first"}))
    assert f"{channels // groups} to a row" in tile_listing(plan)


def test_a_group_norm_before_a_convolution_turns_its_result():
    text = model("c: f32[2, 40, 45, 45]", group_norm(40, 10, 45), "y, m")
    check(text)
    # With a smaller cache these rows are split among tasks, and then not turned.
    plan = plan_of(text, cpu_target("x86-64-v4"))
    assert "turned to" in tile_text(plan, plan.steps[0])


def stencils(channels):
    body = f"w = weight f32[{channels}, 1, 3, 3] seeded; a = depthwise_conv2d(x, w, pad=1); "
    return model(f"x: f32[1, {channels}, 70, 130]", body + "y = depthwise_conv2d(relu(a), w, pad=1) - x")


def test_an_image_of_few_channels_keeps_its_planes():
    def strides(text, *disabled):
        plan = plan_of(text, cpu_target("x86-64-v3"), disable=frozenset({"depth-first", *disabled}))
        return plan.views[plan.steps[0].sketch.outputs[0]].strides[1:]

    assert strides(stencils(3)) == (70 * 130, 130, 1)
    assert strides(stencils(3), "layouts") == (1, 3 * 130, 3)
    dense = (
        "u = weight f32[24, 3, 1, 1] seeded; w = weight f32[24, 1, 3, 3] seeded; y = depthwise_conv2d(conv2d(x, u), w)"
    )
    assert strides(model("x: f32[1, 3, 64, 64]", dense)) == (1, 24 * 64, 24)


def test_stencils_on_planes_take_their_lanes_along_a_line():
    listing = tile_listing(check(stencils(3), fusion=ONE_KERNEL))
    lanes = [line.split("lanes along ")[1].split(",")[0] for line in listing.splitlines() if "= window" in line]
    assert len(lanes) == 2
    assert all(name.endswith("3") for name in lanes)


def test_kernels_share_code_only_if_their_bytes_are_aligned_alike(opencl):
    """The three parts are written in place, at offsets of 0, 8 and 16 bytes."""
    text = model("a: i8[8], b: i8[8], c: i8[8]", "y = concat(a + a, b + b, c + c, axis=0)")
    check(text, TWINS, fusion=POLICIES["none"])
