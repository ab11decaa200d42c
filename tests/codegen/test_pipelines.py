"""Arrangements of several stages that no code names, each as one kernel, under many configs, on both targets."""

import pytest
from kernels import ONE_KERNEL, check, model, templates

from sketchfuse.codegen import cpu, opencl
from sketchfuse.compiler.driver.options import Options


def weights(**shapes):
    return "".join(f"{name} = weight f32{list(shape)} seeded; " for name, shape in shapes.items())


ROWS, IMAGE = "x: f32[2, S, 44]", "x: f32[2, 6, 13, 11]"
HEADS = "q: f32[3, S, 12], k: f32[3, 70, 12], v: f32[3, 70, 10]"
SCORES = "s = q @ transpose(k, order=[0, 2, 1]); "

CASES = {
    "rms norm, matmul": (ROWS, weights(g=[44], w=[44, 70]) + "y = rms_norm(x, g) @ w", "y"),
    "matmul, layer norm": (ROWS, weights(w=[44, 44], g=[44], b=[44]) + "y = layer_norm(x @ w + x, g, b)", "y"),
    "with the sum stored": (ROWS, weights(w=[44, 44]) + "h = x @ w + x; y = layer_norm(h)", "y, h"),
    "gate": (ROWS, weights(u=[44, 72], w=[44, 72]) + "y = swish(x @ u) * (x @ w)", "y"),
    "norm, gate, product": (
        ROWS,
        weights(u=[44, 72], w=[44, 72], d=[72, 20]) + "n = rms_norm(x); y = (swish(n @ u) * (n @ w)) @ d",
        "y",
    ),
    "packed gate": (
        ROWS,
        weights(w=[44, 40])
        + "h = x @ w; y = tanh(slice(h, axis=2, start=0, count=20)) * slice(h, axis=2, start=20, count=20)",
        "y",
    ),
    "sum of products": (f"{ROWS}, h: f32[2, S, 9]", weights(u=[44, 30], w=[9, 30]) + "y = tanh(x @ u + h @ w)", "y"),
    "adapter": (f"{ROWS}, a: f32[44, 5], b: f32[5, 30]", weights(w=[44, 30]) + "y = x @ w + (x @ a) @ b", "y"),
    "log-sum-exp of a product": (
        ROWS,
        weights(w=[44, 501])
        + "s = x @ w; m = reduce(s, kind=max, axes=[2]); y = log(reduce(exp(s - m), kind=sum, axes=[2])) + m",
        "y",
    ),
    "least score": (ROWS, weights(w=[44, 333]) + "y = reduce(x @ w, kind=min, axes=[2])", "y"),
    "attention with normed keys": (
        HEADS,
        "y = softmax(rms_norm(q) @ transpose(rms_norm(k), order=[0, 2, 1])) @ v",
        "y",
    ),
    "attention with dropout": (f"{HEADS}, keep: f32[S, 70]", SCORES + "y = (softmax(s) * keep) @ v", "y"),
    "attention and its weights": (HEADS, SCORES + "p = softmax(s); y = p @ v", "y, p"),
    "attention without a softmax": (HEADS, SCORES + "y = relu(s) @ v", "y"),
    "softmax, matmul": ("x: f32[S, 90], v: f32[90, 7]", "y = softmax(x) @ v", "y"),
    "norm over channels": (IMAGE, weights(w=[20, 6, 3, 3]) + "y = softmax(conv2d(x, w, pad=1), axis=1)", "y"),
    "global pool": (IMAGE, weights(w=[20, 6, 1, 1]) + "y = mean(relu(conv2d(x, w)), axes=[2, 3])", "y"),
    "stencils that meet": (
        IMAGE,
        weights(u=[6, 1, 3, 3], w=[6, 1, 1, 5])
        + "a = depthwise_conv2d(x, u, pad=1); b = depthwise_conv2d(a * a, w, pad=[0, 2]); y = a - b * x",
        "y",
    ),
    "slices of a convolution": (
        IMAGE,
        weights(w=[8, 6, 1, 1])
        + "c = conv2d(x, w); y = slice(c, axis=2, start=1, count=12) - slice(c, axis=2, start=0, count=12)",
        "y",
    ),
    "grouped convolutions": (
        IMAGE,
        weights(u=[12, 3, 3, 3], w=[8, 6, 1, 1]) + "y = conv2d(relu(conv2d(x, u, groups=2)), w, groups=2)",
        "y",
    ),
    "rows, then columns": ("x: f32[S, 9, 14]", "y = reduce(x - mean(x, axes=[2]), kind=max, axes=[1])", "y"),
}


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_one_kernel_under_the_best_config_and_the_last(target, name):
    inputs, body, outputs = CASES[name]
    (device,) = Options(target=target).targets
    template = cpu.Pipeline if target == "cpu" else opencl.Pipeline

    def last(job):
        return [config for config in template.candidates(job) if config.supports(job)][-1]

    for tokens, sizes, schedules in (("37", [{}], None), ("1..50", [{"S": 1}, {"S": 41}], last)):
        text = model(inputs, body, outputs, f"dim S = {tokens}" if "S" in inputs else "")
        assert templates(check(text, device, sizes, fusion=ONE_KERNEL, schedules=schedules)) == ["pipeline"]
