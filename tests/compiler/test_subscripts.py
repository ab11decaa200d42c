"""Chains of index maps give right subscripts, in time that grows in step with their length."""

import numpy as np
import pytest
from kernels import model, packaged, plan_of

from sketchfuse.compiler.driver.options import Options
from sketchfuse.ir import index
from sketchfuse.ir.fusion import placement
from sketchfuse.runtime import load


def compiled(text, target, inputs):
    (device,) = Options(target=target).targets
    plan = plan_of(text, device)
    with packaged(plan) as folder, load(folder) as package:
        return package.run(inputs)["y"], plan


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("between", ["y + 1", "y"])
@pytest.mark.parametrize(("channels", "groups", "side"), [(116, 2, 14), (4800, 4, 2)])
def test_repeated_channel_shuffles(target, channels, groups, side, between):
    shape, grouped = [1, channels, side, side], [1, groups, channels // groups, side, side]
    shuffle = f"y = reshape(transpose(reshape(y, shape={grouped}), order=[0, 2, 1, 3, 4]), shape={shape})"
    text = model(f"x: f32{shape}", f"y = x\nfor i in range(12) {{\n{shuffle}\ny = {between}\n}}")
    x = expected = numbered(*shape)
    for _ in range(12):
        expected = expected.reshape(grouped).swapaxes(1, 2).reshape(shape) + (between != "y")
    np.testing.assert_array_equal(compiled(text, target, {"x": x})[0], expected)


@pytest.mark.parametrize("start", ["x", "x @ identity"], ids=["pulled", "placed"])
def test_a_long_chain_of_reshapes_is_cut_before_its_subscripts_explode(target, start):
    turns = [([6, 35, 11], [2, 0, 1]), ([7, 10, 33], [1, 0, 2]), ([15, 14, 11], [0, 2, 1])] * 8
    lines = [f"y = transpose(reshape(y, shape={shape}), order={order}) + 1" for shape, order in turns]
    text = model("x: f32[210, 11], identity: f32[11, 11]", "\n".join([f"y = {start}", *lines]))
    x = expected = numbered(210, 11)
    for shape, order in turns:
        expected = expected.reshape(shape).transpose(order) + 1
    y, plan = compiled(text, target, {"x": x, "identity": np.eye(11, dtype=np.float32)})
    np.testing.assert_array_equal(y, expected)
    assert 1 < len(plan.steps) <= 12
    for step in plan.steps:
        wanted = [(value, placement.variables(value.shape)) for value in step.sketch.outputs]
        sizes = [index.size(part) for _, at in placement.pulls(step.sketch, wanted) for part in at]
        assert max(sizes) <= placement.LARGEST_SUBSCRIPT


def test_a_chain_of_gathers_along_alternating_axes(target):
    lines = [f"y = gather_elements(y, p, axis={number % 2})" for number in range(40)]
    positions = np.random.default_rng(0).integers(0, 9, (9, 9))
    x = expected = numbered(9, 9)
    for number in range(40):
        expected = np.take_along_axis(expected, positions, number % 2)
    text = model("x: f32[9, 9], p: i64[9, 9]", "\n".join(["y = x", *lines]))
    np.testing.assert_array_equal(compiled(text, target, {"x": x, "p": positions})[0], expected)


def test_remainders_of_a_large_tensor_do_not_overflow_32_bits(target):
    body = "y = x" + "\ny = transpose(reshape(y, shape=[1499, 2003]), order=[1, 0])" * 2
    x = numbered(1499 * 2003)
    y, _ = compiled(model(f"x: f32[{x.size}]", f"{body}\ny = reshape(y, shape=[-1])"), target, {"x": x})
    np.testing.assert_array_equal(y, x.reshape(1499, 2003).T.reshape(1499, 2003).T.ravel())
