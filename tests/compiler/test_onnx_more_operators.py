"""Signals, sampling, old opsets and ONNX Runtime's own operators, where ONNX's node cases say too little."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx_models import assemble, assert_imports_right, assert_same, fused, interpreted, one_node, random

X, GAIN, SHIFT, WEIGHTS = random(2, 5, 12), random(12), random(12, seed=1), random(12, 36) / 3
FLAGS = np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
IDS, OTHER, BIAS = np.int32([[1, 4, 2, 0, 0], [3, 3, 6, 1, 2]]), random(2, 7, 12), random(36)
IMAGE, FILTERS, PAST = random(2, 4, 6, 7), random(6, 2, 3, 3), random(2, 3, 4, 4)
FUSED = {
    "attention": fused("Attention", X, WEIGHTS, BIAS, num_heads=3),
    "attention with lengths": fused("Attention", X, WEIGHTS, BIAS, np.int32([3, 5]), num_heads=3, scale=0.3),
    "attention with starts": fused("Attention", X, WEIGHTS, BIAS, np.int32([4, 5, 0, 2]), num_heads=3),
    "attention with flags": fused("Attention", X, WEIGHTS, BIAS, FLAGS, None, random(1, 3, 5, 5), num_heads=3),
    "attention of three widths": fused("Attention", X, WEIGHTS, BIAS, num_heads=3, qkv_hidden_sizes=[9, 9, 18]),
    "causal attention with a past": fused(
        "Attention", X, WEIGHTS, BIAS, None, random(2, 2, 3, 4, 4), outputs=2, num_heads=3, unidirectional=1
    ),
    "cross attention": fused("MultiHeadAttention", X, OTHER, -OTHER, BIAS, np.int32([7, 2]), num_heads=3),
    "attention to a cache": fused("MultiHeadAttention", X, PAST, -PAST, BIAS, num_heads=3),
    "heads with a past": fused(
        "MultiHeadAttention", X, -X, X, None, None, None, PAST, -PAST, outputs=3, num_heads=3, unidirectional=1
    ),
    "embedding": fused(
        "EmbedLayerNormalization",
        IDS,
        IDS % 2,
        random(7, 12),
        random(9, 12),
        random(2, 12),
        GAIN,
        SHIFT,
        FLAGS,
        outputs=3,
    ),
    "skip": fused("SkipLayerNormalization", X, random(1, 5, 12), GAIN, SHIFT, -GAIN, outputs=["y", "", "", "sum"]),
    "simplified skip": fused("SkipSimplifiedLayerNormalization", X, X * X, GAIN, epsilon=1e-3),
    "simplified norm": fused("SimplifiedLayerNormalization", X, GAIN, domain="", epsilon=1e-3, axis=-1),
    "gelu": fused("Gelu", X),
    "bias gelu": fused("BiasGelu", X, GAIN),
    "fast gelu": fused("FastGelu", X, GAIN),
    "quick gelu": fused("QuickGelu", X, alpha=1.3),
    "conv": fused(
        "FusedConv", IMAGE, FILTERS, random(6), group=2, pads=[1] * 4, activation="Clip", activation_params=[0.0, 2.0]
    ),
    "conv with a sum": fused("FusedConv", IMAGE, FILTERS, random(6), random(2, 6, 4, 5), group=2, activation="Relu"),
    "gemm": fused("FusedGemm", X[0], WEIGHTS, BIAS, activation="LeakyRelu", activation_alpha=0.2),
    "matmul": fused("FusedMatMul", X, OTHER, alpha=0.5, transB=1),
    "matmul across the batch": fused("FusedMatMul", random(5, 2, 12), OTHER, transBatchA=1, transB=1),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_operators(name):
    assert_imports_right(*FUSED[name])


REGIONS = np.float32([[0, 0, 6, 5], [1.5, 2, 3, 2.5], [-3, -2, 12, 9], [4, 4, 4, 4]]), np.array([0, 1, 1, 0])
OTHERS = {
    **{
        f"{mode} {padding} {aligned}": one_node(
            "GridSample", IMAGE, random(2, 3, 9, 2), opset=20, mode=mode, padding_mode=padding, align_corners=aligned
        )
        for mode in ("nearest", "linear")
        for padding in ("zeros", "border", "reflection")
        for aligned in (0, 1)
    },
    "regions": one_node("RoiAlign", IMAGE, *REGIONS, output_height=2, output_width=3),
    "regions at a ratio": one_node("RoiAlign", IMAGE, *REGIONS, output_height=2, sampling_ratio=2, spatial_scale=0.7),
    "the most of regions": one_node(
        "RoiAlign", IMAGE, *REGIONS, mode="max", coordinate_transformation_mode="output_half_pixel"
    ),
    "short-time transform": one_node("STFT", random(2, 100, 1), np.array(7), random(16)),
    "short-time transform of complex numbers": one_node(
        "STFT", random(1, 50, 2), np.array(5), None, np.array(8), onesided=0
    ),
    "determinants": one_node("Det", random(3, 6, 6)),
    "known indices": one_node("ScatterND", X, [[1, -1], [0, 2]], random(2, 12)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_operators(name):
    assert_imports_right(*OTHERS[name])


@pytest.mark.parametrize("length", [7, 2 * 3 * 211, 1 << 13])
def test_fourier_transforms(length):
    x = random(2, length, 2)
    signal = x[..., 0].astype(np.float64) + 1j * x[..., 1]
    for given, settings, wanted in (
        (x, {}, np.fft.fft(signal)),
        (x, {"inverse": 1}, np.fft.ifft(signal)),
        (x[..., :1], {"onesided": 1}, np.fft.rfft(signal.real)),
    ):
        parts = np.stack([wanted.real, wanted.imag], -1).astype(np.float32)
        assert_same(interpreted(*one_node("DFT", given, opset=20, **settings)), {"y0": parts}, 2e-6)


def test_an_old_opset_is_converted():
    x, bias, slopes = random(2, 3, 3), random(3), random(3, seed=1)
    nodes = [make_node("Add", ["x", "bias"], ["t"], broadcast=1, axis=1), make_node("PRelu", ["t", "slopes"], ["y"])]
    model, shifted = assemble(nodes, {"x": x}, ["y"], {"bias": bias, "slopes": slopes}, opset=6), x + bias[:, None]
    assert_same(interpreted(model, {"x": x}), {"y": np.where(shifted < 0, shifted * slopes[:, None], shifted)})
