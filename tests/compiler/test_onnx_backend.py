"""ONNX's node cases: all through the interpreter, and a fixed slice through compiled kernels."""

import numpy as np
import onnx
import pytest
from onnx_models import parse, random

from benchmarks import node_cases
from sketchfuse.compiler import onnx_backend
from sketchfuse.ir import UserError

SLICE = """argmax_negative_axis_keepdims_random_select_last_index attention_3d_gqa_causal averagepool_3d_default
    cast_FLOAT_to_BFLOAT16 convtranspose_dilations cumsum_2d_negative_axis einsum_batch_diagonal
    gathernd_example_int32_batch_dim1 group_normalization_epsilon layer_normalization_3d_axis1_epsilon
    maxpool_with_argmax_2d_precomputed_strides mod_mixed_sign_float16 reduce_max_bool_inputs
    resize_downsample_sizes_cubic_antialias rotary_embedding_interleaved triu_neg"""


@pytest.fixture(scope="module")
def cases():
    return {case.name.removeprefix("test_"): case for case in node_cases.load_cases()}


@pytest.mark.long
def test_every_case_is_imported_right_or_refused(cases):
    verdicts = {name: node_cases.judge("interpreter", case) for name, case in cases.items()}
    assert {name: reason for name, (verdict, reason) in verdicts.items() if verdict in ("wrong", "crashed")} == {}
    assert sum(verdict == "passed" for verdict, _ in verdicts.values()) > 0.97 * len(cases)


@pytest.mark.parametrize("name", SLICE.split())
def test_case_on_the_cpu(cases, name):
    node_cases.check(cases[name], node_cases.run(cases[name], "cpu"))


@pytest.mark.parametrize("name", SLICE.split()[1::4])
def test_case_on_opencl(cases, name, opencl):
    node_cases.check(cases[name], node_cases.run(cases[name], "opencl"))


def test_only_values_that_decide_a_shape_are_compiled_in(monkeypatch):
    compilations, compile = [], onnx_backend.compile
    monkeypatch.setattr(
        onnx_backend, "compile", lambda *given, **options: compilations.append(compile(*given, **options))
    )
    model = parse("g (float[6] x, int64[2] shape, float top) => (y) { t = Reshape(x, shape)  y = Clip(t, , top) }")
    prepared = onnx_backend.prepare(model)
    for seed, (shape, count) in enumerate([((2, 3), 1), ((2, 3), 1), ((3, 2), 2)]):
        x, top = random(6, seed=seed), np.float32(seed / 4)
        np.testing.assert_array_equal(prepared.run([x, np.array(shape), top])["y"], np.minimum(x, top).reshape(shape))
        assert len(compilations) == count


def test_one_node_runs_alone():
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["y"]), [np.int8([5, 6]), np.int8([2])])
    np.testing.assert_array_equal(y, np.int8([3, 4]), strict=True)


def test_a_device_may_carry_its_number():
    assert onnx_backend.supports_device("CPU:0")
    assert not onnx_backend.supports_device("CPU:1")
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.int8([5])], "CPU:0")
    assert y.tolist() == [-5]


def test_what_cannot_be_compiled_is_refused_when_prepared():
    model = parse("g (float[6] x) => (y) { y = my.Odd(x) }")
    assert not onnx_backend.is_compatible(model)
    assert not onnx_backend.supports_device("CUDA")
    with pytest.raises(UserError, match="Odd"):
        onnx_backend.prepare(model)
