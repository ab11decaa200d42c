"""Compiled operators at the edges of their numbers: infinities, NaN, 16-bit overflow and large integers."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import assemble, assert_same, expected, interpreted, one_node, random

from sketchfuse.compiler import compile
from sketchfuse.compiler.frontends.onnx.tensors import TYPE_CODES
from sketchfuse.ir import DType
from sketchfuse.runtime import load


class Cases:
    """Unrelated nodes in one model, so that one compilation serves them all."""

    def __init__(self, opset=18):
        self.opset, self.nodes, self.inputs, self.weights, self.wanted = opset, [], {}, {}, {}

    def add(self, wanted, operator, given, stored=(), **attributes):
        """The operands in `given` are inputs of the model, and those in `stored`, which follow them, are weights."""
        output = f"{operator}{len(self.nodes)}"
        inputs = {f"{output}_x{position}": array for position, array in enumerate(given)}
        weights = {f"{output}_w{position}": array for position, array in enumerate(stored)}
        self.nodes.append(onnx.helper.make_node(operator, [*inputs, *weights], [output], **attributes))
        self.inputs |= inputs
        self.weights |= weights
        self.wanted[output] = wanted

    @property
    def model(self):
        return assemble(self.nodes, self.inputs, self.wanted, self.weights, self.opset)

    def compiled(self, folder, **options):
        onnx.save(self.model, folder / "model.onnx")
        with load(compile(folder / "model.onnx", folder / "package", **options)) as package:
            return package.run(self.inputs)

    def check(self, folder, tolerance=2e-5, **options):
        assert_same(interpreted(self.model, self.inputs), self.wanted, tolerance)
        assert_same(self.compiled(folder, **options), self.wanted, tolerance)


def scattered(x, weights, strides, dilations, pads, output_padding, group):
    """ConvTranspose by its definition: each product is added where it lands."""
    rank, space, window = x.ndim - 2, np.array(x.shape[2:]), np.array(weights.shape[2:])
    full = (space - 1) * strides + (window - 1) * dilations + 1 + output_padding
    depth, outputs = x.shape[1] // group, weights.shape[1]
    result = np.zeros((x.shape[0], group, outputs, *full), x.dtype)
    with np.errstate(invalid="ignore"):
        for channel, source, tap in itertools.product(range(x.shape[1]), np.ndindex(*space), np.ndindex(*window)):
            place = np.multiply(source, strides) + np.multiply(tap, dilations)
            result[:, channel // depth, :, *place] += np.outer(x[:, channel, *source], weights[channel, :, *tap])
    kept = (slice(before, size - after) for before, size, after in zip(pads, full, pads[rank:], strict=False))
    return result.reshape(x.shape[0], -1, *full)[:, :, *kept]


@pytest.mark.long
@pytest.mark.parametrize("place", ["source", "stored weights", "given weights"])
def test_transposed_convolution_keeps_an_infinity_where_it_lands(place, target, tmp_path):
    cases = Cases()
    for window, strides, dilations, pads, output_padding, group in [
        ([3], [2], [1], [0, 0], [0], 1),
        ([1], [3], [1], [0, 0], [2], 2),
        ([11], [2], [3], [4, 1], [1], 1),
        ([3, 2], [4, 1], [2, 2], [1, 0, 0, 1], [1, 0], 2),
        ([4, 4], [2, 2], [1, 1], [1, 1, 1, 1], [0, 0], 1),
        ([2, 2], [2, 2], [1, 1], [0, 0, 0, 0], [1, 0], 1),
        ([2, 3, 2], [1, 2, 2], [1, 1, 1], [0, 1, 0, 0, 1, 0], [0, 1, 0], 4),
    ]:
        x, weights = random(2, 4, *(5, 4, 3)[: len(window)]), random(4, 3, *window)
        spoilt = x if place == "source" else weights
        spoilt.flat[1], spoilt.flat[-2] = np.inf, np.nan
        settings = {"strides": strides, "dilations": dilations, "pads": pads, "output_padding": output_padding}
        operands = ([x, weights], []) if place == "given weights" else ([x], [weights])
        cases.add(scattered(x, weights, group=group, **settings), "ConvTranspose", *operands, group=group, **settings)
    cases.check(tmp_path, target=target)


@pytest.mark.parametrize(
    ("scale", "settings"),
    [
        (3, {"mode": "linear"}),
        (2, {"mode": "cubic", "coordinate_transformation_mode": "asymmetric"}),
        (1.5, {"mode": "cubic", "exclude_outside": 1}),
        (0.4, {"mode": "linear", "antialias": 1}),
    ],
)
def test_resize_gives_an_infinity_no_weight_that_a_number_would_not_have(scale, settings, tmp_path):
    # Row n is the response to element n alone.
    pulses, scales = np.eye(10, dtype=np.float32), np.float32([1, scale])
    shares = ReferenceEvaluator(one_node("Resize", pulses, None, scales, **settings)[0]).run(None, {"x": pulses})[0]
    cases = Cases()
    wanted = np.where(np.abs(shares) < 1e-9, 0, np.copysign(np.inf, shares))
    cases.add(wanted, "Resize", [np.where(pulses, np.inf, pulses)], [np.float32([]), scales], **settings)
    output = cases.compiled(tmp_path)["Resize0"]
    np.testing.assert_array_equal(np.isfinite(output), np.isfinite(wanted))
    # At a cubic's ends, one element takes weights of both signs.
    np.testing.assert_array_equal(output[1:-1], wanted[1:-1])


def halves(value, *shape):
    return np.full(shape, value, np.float16)


@pytest.mark.parametrize("fusion", ["cost", "none"])
def test_16_bit_operators_round_only_their_result(fusion, tmp_path):
    left, right = halves(200, 1, 4), halves(100, 4, 2)
    cases = Cases(opset=23)
    cases.add(halves(800, 1, 2), "Gemm", [left, right], alpha=0.01)
    cases.add(halves(-40000, 1, 2), "Gemm", [left], [right, halves(60000, 2)], beta=-2.0)
    cases.add(halves(20000, 1, 2), "Gemm", [left], [right, halves(-60000, 1, 1)])
    cases.add(halves(60000, 3), "Sum", [halves(60000, 3), halves(60000, 3), halves(-60000, 3)])
    cases.add(halves(625, 2), "Einsum", [halves(20000, 4, 2), halves(2**-7, 2)], equation="ij,j->j")
    cases.add(np.float16([-1, 1]), "MeanVarianceNormalization", [np.float16([60000, 60032])], axes=[0])
    cases.add(halves(0, 1, 1, 1), "ConvTranspose", [np.float16([[[400, -400]]])], [halves(400, 1, 1, 2)], pads=[1, 1])
    # 48000 * 1.5 is past the largest f16.
    angles = halves(1.5, 1, 1, 1), halves(0.5, 1, 1, 1)
    cases.add(np.float16([[[[-48000, 64000]]]]), "RotaryEmbedding", [np.float16([[[[-16000, 48000]]]]), *angles])
    cases.check(tmp_path, 1e-3, fusion=fusion)


@pytest.mark.parametrize("fusion", ["cost", "none"])
def test_a_16_bit_linear_layer_adds_its_bias_before_rounding(fusion, tmp_path):
    cases = Cases()
    cases.add(halves(20000, 1, 2), "Gemm", [halves(200, 1, 4)], [halves(100, 2, 4), halves(-60000, 2)], transB=1)
    assert_same(cases.compiled(tmp_path, fusion=fusion), cases.wanted, 0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize(
    ("operator", "shape", "constants"),
    [
        ("MeanVarianceNormalization", (2, 3, 4, 4), ()),
        ("Shrink", (9,), ()),
        ("AffineGrid", (1, 2, 3), ([1, 1, 300, 4],)),
        ("CenterCropPad", (3, 4), ([5, 1],)),
        ("SoftmaxCrossEntropyLoss", (3, 5), ([0, 4, 2],)),
    ],
)
def test_every_float_type_gives_the_rounded_f32_result(operator, shape, constants, dtype):
    x = random(*shape, dtype=dtype)
    model, inputs = one_node(operator, x.astype(np.float32), *constants, opset=20)
    (wanted,) = expected(model, inputs).values()
    model.graph.input[0].type.tensor_type.elem_type = TYPE_CODES[DType.of(dtype)]
    tolerance = max(float(ml_dtypes.finfo(dtype).eps), 1e-5)
    assert_same(interpreted(model, {"x": x}), {"y0": wanted.astype(dtype)}, tolerance)


def test_shrink_on_integers_is_exact(target, tmp_path):
    cases = Cases()
    for dtype in (np.uint8, np.int8, np.int32, np.int64, np.uint64):
        limits = np.iinfo(dtype)
        numbers = [*range(max(limits.min, -8), 9), limits.min + 7, limits.max - 7]
        for margin, bias in ((5.0, -4.5), (1.5, 3.25), (-2.5, 1.0), (300.0, 0.0)):
            shift = Fraction(bias)
            exact = (x + shift if x < -margin else x - shift if x > margin else 0 for x in numbers)
            wanted = np.array([math.trunc(y) % 2**64 for y in exact], np.uint64).astype(dtype)
            cases.add(wanted, "Shrink", [np.array(numbers, dtype)], lambd=margin, bias=bias)
    cases.check(tmp_path, target=target)


def test_a_power_keeps_the_sign_that_its_exponent_gives(tmp_path):
    cases = Cases()
    for base_type, exponents in [
        (np.float32, np.int64([2**24 + 1, 2**24 + 2, -(2**53) - 1, 2**63 - 1])),
        (np.float16, np.int32([2**24 + 1, 2**24, -(2**31) + 1, 2**31 - 1])),
        (np.float64, np.uint64([2**53 + 1, 2**64 - 1, 2**63])),
        (np.float32, np.float64([2**24 + 1, 2**24 + 2])),
    ]:
        bases = np.array([[-1], [1], [-2], [-0.5], [-0.0], [0], [-np.inf]], base_type)
        with np.errstate(all="ignore"):
            sizes = np.abs(bases).astype(np.float64) ** exponents.astype(np.float64)
        wanted = np.where(np.signbit(bases) & (exponents % 2 == 1), -sizes, sizes).astype(base_type)
        cases.add(wanted, "Pow", [bases, exponents])
        cases.add(wanted, "Pow", [bases], [exponents])
    cases.add(np.float32([np.nan]), "Pow", [np.float32([-2])], [np.float64([3 + 1e-9])])
    cases.add(np.float32([-8, 0.25]), "Pow", [np.float32([-2, -2]), np.int64([3, -2])])
    cases.check(tmp_path)


def test_a_mask_of_one_column_broadcasts_in_opset_23(target, tmp_path):
    query, key, value = random(1, 2, 5, 8), random(1, 2, 7, 8), random(1, 2, 7, 8, seed=1)
    (plain,) = expected(*one_node("Attention", query, key, value, opset=23)).values()
    sees = np.array([[True], [False], [True], [True], [False]])
    cases = Cases(opset=23)
    cases.add(plain, "Attention", [query, key, value, random(5, 1)])
    cases.add(plain, "Attention", [query, key, value, random()])
    cases.add(plain * sees, "Attention", [query, key, value, sees])
    cases.check(tmp_path, target=target)


def test_windows_move_over_four_axes(target, tmp_path):
    x, weights = random(2, 4, 3, 4, 3, 5), random(6, 2, 2, 3, 1, 2)
    settings = {"strides": [1, 2, 1, 2], "pads": [0, 1, 0, 1, 1, 0, 0, 1], "group": 2}
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2, 1, 3), range(2, 6))
    cases = Cases()
    cases.add(expected(*one_node("Conv", x, weights, **settings))["y0"], "Conv", [x], [weights], **settings)
    cases.add(windows.max((6, 7, 8, 9)), "MaxPool", [x], kernel_shape=[2, 2, 1, 3])
    cases.add(windows.mean((6, 7, 8, 9)), "AveragePool", [x], kernel_shape=[2, 2, 1, 3])
    cases.add(x.mean((2, 3, 4, 5), keepdims=True), "GlobalAveragePool", [x])
    cases.check(tmp_path, target=target)
