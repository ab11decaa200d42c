"""Every kind of sum stays accurate at any length. Equal terms are the worst case: their roundings all lean one way."""

import numpy as np
import pytest
from kernels import ONE_KERNEL, model, packaged, plan_of, templates

from sketchfuse.compiler.driver.options import Options
from sketchfuse.runtime import load

TENTH = float(np.float32(0.1))


def run(text, target, inputs, profile=None, **settings):
    (device,) = Options(target=target, device_profile=profile).targets
    plan = plan_of(text, device, **settings)
    with packaged(plan) as folder, load(folder) as package:
        return package.run(inputs), plan


def declared(inputs):
    return ", ".join(f"{name}: f32{list(array.shape)}" for name, array in inputs.items())


SUMS_OF_TENTHS = {
    "whole tensor": ((5, 68, 64, 64), "reduce(x, kind=sum, axes=[0, 1, 2, 3])", 5 * 68 * 64 * 64),
    "along the lanes": ((2, 1_000_003), "reduce(x, kind=sum, axes=[1])", 1_000_003),
    "across the lanes": ((200_001, 16), "reduce(x, kind=sum, axes=[0])", 200_001),
    "short runs": ((30_001, 2, 37), "reduce(x, kind=sum, axes=[0, 2])", 30_001 * 37),
    "window": (
        (1, 4, 401, 403),
        "window(x, kind=sum, size=[1, 1, 400, 400], stride=[1, 1, 1, 1], dilation=[1, 1, 1, 1], "
        "before=[0, 0, 0, 0], after=[0, 0, 0, 0])",
        160_000,
    ),
    "matmul": ((7, 200_003), "x @ broadcast(one, shape=[200003, 9])", 200_003),
    "convolution": ((1, 9001, 4, 4), "conv2d(x, broadcast(one, shape=[3, 9001, 3, 3]))", 9 * 9001),
    "depthwise": ((1, 2, 1, 100_002), "depthwise_conv2d(x, broadcast(one, shape=[2, 1, 1, 100000]))", 100_000),
}


@pytest.mark.parametrize("profile", [None, "desktop", "cpu"])
def test_sums_of_tenths(request, profile):
    target = "opencl" if profile else "cpu"
    if profile:
        request.getfixturevalue("opencl")
    inputs = {f"x{n}": np.full(shape, 0.1, np.float32) for n, (shape, _, _) in enumerate(SUMS_OF_TENTHS.values())}
    lines = [f"x = x{n}; y{n} = {body}" for n, (_, body, _) in enumerate(SUMS_OF_TENTHS.values())]
    names = ", ".join(f"y{n}" for n in range(len(lines)))
    text = model(declared(inputs), "\n".join(["one = constant f32[] 1", *lines]), names)
    outputs, _ = run(text, target, inputs, profile)
    for (case, (_, _, terms)), total in zip(SUMS_OF_TENTHS.items(), outputs.values(), strict=True):
        np.testing.assert_allclose(total, terms * TENTH, 1e-5, err_msg=case)


def test_a_range_of_lengths_is_summed_right_at_each(target):
    text = "dim N = 1..300000\n" + model("x: f32[3, N]", "y = reduce(x, kind=sum, axes=[1])")
    (device,) = Options(target=target).targets
    with packaged(plan_of(text, device)) as folder, load(folder) as package:
        for length in (1, 31, 4096, 4097, 128 * 32 * 7, 262_144, 300_000):
            x = np.random.default_rng(length).uniform(100, 101, (3, length)).astype(np.float32)
            np.testing.assert_allclose(package.run({"x": x})["y"][:, 0], x.sum(1, np.float64), 2e-6)


def test_a_cumulative_sum(target):
    x = np.full((300_001, 3), 0.1, np.float32)
    x[200_000, 1], x[100_000, 2] = np.inf, np.nan
    outputs, _ = run(model("x: f32[300001, 3]", "y = cumulative_sum(x, axis=0)"), target, {"x": x})
    np.testing.assert_allclose(outputs["y"], np.cumsum(x, 0, np.float64), 1e-5)


def test_attention_over_many_keys(target):
    generator, keys = np.random.default_rng(0), 200_003
    # Scores that keep rising make every block rescale the earlier ones.
    k = np.stack([np.linspace(0, 3, keys), np.zeros(keys), np.ones(keys), np.ones(keys)]).astype(np.float32)
    q = np.float32([[0, 0, 0, 0], [1, 0, 0, 0], [-1, 2, 3, 0]])
    v = np.stack([np.full(keys, 0.1), generator.uniform(9, 10, keys), np.linspace(1, 2, keys)], 1).astype(np.float32)
    inputs = {"q": q, "k": k, "v": v}
    outputs, plan = run(model(declared(inputs), "y = softmax(q @ k) @ v"), target, inputs, fusion=ONE_KERNEL)
    weights = np.exp(q.astype(np.float64) @ k)
    assert len(templates(plan)) == 1
    np.testing.assert_allclose(outputs["y"], weights @ v / weights.sum(1, keepdims=True), 1e-5)


def test_instance_norm_of_a_large_image_of_low_contrast(target):
    generator = np.random.default_rng(0)
    inputs = {
        "x": (generator.integers(120, 136, (1, 3, 720, 1280)) / 255).astype(np.float32),
        "w": generator.normal(0, 0.3, (16, 3, 1, 1)).astype(np.float32),
    }
    body = "one = constant f32[] 1; g = broadcast(one, shape=[16]); y = instance_norm(conv2d(x, w), g, g)"
    outputs, _ = run(model(declared(inputs), body), target, inputs)
    convolved = inputs["w"].reshape(16, 3).astype(np.float64) @ inputs["x"].reshape(3, -1)
    expected = (convolved - convolved.mean(1, keepdims=True)) / np.sqrt(convolved.var(1, keepdims=True) + 1e-5) + 1
    np.testing.assert_allclose(outputs["y"].reshape(16, -1), expected, 0, 2e-4)
