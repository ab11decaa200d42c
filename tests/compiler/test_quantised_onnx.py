"""Quantised ONNX operators against ONNX Runtime, and the pass that puts them on integers."""

import ml_dtypes
import numpy as np
import onnx
import onnx_models
import pytest
from kernels import packaged, plan_of

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.opencl.profiles import device_profile
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.compiler.frontends.sf import parse_sf, read_sf, write_sf
from sketchfuse.compiler.planning import Settings, run_passes
from sketchfuse.ir import DType, UserError
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import load

U8, I8, U4, I4, U16 = np.uint8, np.int8, ml_dtypes.uint4, ml_dtypes.int4, np.uint16


class Net:
    """Builds an ONNX model. Arrays among a node's operands become weights."""

    def __init__(self):
        self.nodes, self.inputs, self.weights, self.generator = [], {}, {}, np.random.default_rng(0)

    def codes(self, dtype, *shape):
        low, high = DType.of(dtype).limits
        return self.generator.integers(low, high + 1, shape).astype(dtype)

    def reals(self, *shape):
        return self.generator.standard_normal(shape, np.float32)

    def scales(self, *shape, around=0.02):
        return np.asarray(self.generator.uniform(0.7, 1.4, shape) * around, np.float32)

    def given(self, array):
        self.inputs[name := f"x{len(self.inputs)}"] = array
        return name

    def quantised(self, dtype, *shape):
        """An input's name, its scale and its zero point."""
        return self.given(self.codes(dtype, *shape)), *self.parameters(dtype)

    def parameters(self, dtype, around=0.02):
        low, high = DType.of(dtype).limits
        return self.scales(around=around), np.array((low + high) // 2 + self.generator.integers(-5, 6), dtype)

    def node(self, operator, *operands, **attributes):
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                self.weights[f"w{len(self.weights)}"] = operand
            names.append(operand if isinstance(operand, str) else f"w{len(self.weights) - 1}")
        domain, _, kind = operator.rpartition(".")
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(
            onnx.helper.make_node(kind, names, [name], name, domain=domain and "com.microsoft", **attributes)
        )
        return name

    def through(self, x, dtype, around=0.03, parameters=None):
        parameters = parameters or self.parameters(dtype, around)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *parameters), *parameters)

    def dequantised(self, dtype, *shape, axis=None, around=0.002):
        count = () if axis is None else (shape[axis],)
        zeros = np.full(count, 0 if DType.of(dtype).is_signed else DType.of(dtype).limits[1] // 2, dtype)
        return self.node(
            "DequantizeLinear", self.codes(dtype, *shape), self.scales(*count, around=around), zeros, axis=axis or 0
        )

    def model(self, *outputs):
        model = onnx_models.assemble(self.nodes, self.inputs, outputs or [self.nodes[-1].name], self.weights, 21)
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        return model


def n_bits(net, bits, zeros, depth=80, columns=6, size=32, **attributes):
    blocks = -(-depth // size)
    points = {"packed": net.codes(U8, columns, -(-blocks * bits // 8)), "real": net.reals(columns, blocks) + 8, "": ""}
    operands = net.codes(U8, columns, blocks, size * bits // 8), net.reals(columns * blocks), points[zeros]
    settings = {"K": depth, "N": columns, "bits": bits, "block_size": size, **attributes}
    return net.node("ms.MatMulNBits", net.given(net.reals(2, 3, depth)), *operands, "", net.reals(columns), **settings)


def gathered(net, table, zeros, **attributes):
    ids = net.given(np.array([[4, -1, 0]]))
    return net.node("ms.GatherBlockQuantized", table, ids, net.reals(5, 3), zeros, block_size=16, **attributes)


def unary(operator, dtype, *shape, around=0.02, **attributes):
    return lambda net: net.node(operator, *net.quantised(dtype, *shape), *net.parameters(dtype, around), **attributes)


def binary(operator, dtype):
    def make(net):
        return net.node(
            operator, *net.quantised(dtype, 3, 1, 7), *net.quantised(dtype, 5, 7), *net.parameters(dtype, 0.05)
        )

    return make


def linear(operator, dtype, shape, counts, **attributes):
    def make(net):
        x = net.given(net.reals(*shape)) if operator == "QuantizeLinear" else net.codes(dtype, *shape)
        parameters = net.scales(*counts, around=4 / DType.of(dtype).limits[1]), net.codes(dtype, *counts)
        result = net.node(operator, x, *parameters, **attributes)
        return (
            net.node("DequantizeLinear", result, *parameters, **attributes) if operator == "QuantizeLinear" else result
        )

    return make


EXACT = {
    "per axis": linear("QuantizeLinear", np.int16, (3, 4, 5), (4,), axis=-2),
    "ragged blocks": linear("QuantizeLinear", U4, (3, 10, 5), (3, 3, 5), axis=1, block_size=4),
    "constant blocks": linear("DequantizeLinear", I4, (7, 40), (7, 3), axis=1, block_size=16),
    "matmul per column": lambda net: net.node(
        "MatMulInteger", net.given(net.codes(U8, 2, 5, 9)), net.codes(U8, 9, 4), net.codes(U8), net.codes(U8, 4)
    ),
    "matmul of a vector": lambda net: net.node("MatMulInteger", net.given(net.codes(I8, 9)), net.codes(I8, 9, 4)),
    "conv with a computed zero point": lambda net: net.node(
        "ConvInteger",
        *map(net.given, (net.codes(U8, 2, 4, 7, 6), net.codes(U8, 6, 2, 3, 2), net.codes(U8), net.codes(U8))),
        group=2,
        strides=[2, 1],
        auto_pad="SAME_LOWER",
    ),
    "conv after zeros that are not its zero point": lambda net: net.node(
        "ConvInteger",
        net.node("Pad", net.given(net.codes(U8, 1, 2, 5)), np.array([0, 0, 1, 0, 0, 2])),
        net.codes(U8, 3, 2, 3),
        U8(9),
    ),
    "qlinear conv": lambda net: net.node(
        "QLinearConv",
        *net.quantised(I8, 1, 5, 8, 8),
        *(net.codes(I8, 7, 5, 3, 3), net.scales(7), np.zeros(7, I8)),
        *net.parameters(I8, 0.4),
        net.codes(np.int16, 7).astype(np.int32),
        pads=[1, 0, 2, 1],
    ),
    "qlinear matmul": lambda net: net.node(
        "QLinearMatMul", *net.quantised(U8, 3, 4, 20), *net.quantised(U8, 3, 20, 6), *net.parameters(U8, 0.2)
    ),
    "qgemm": lambda net: net.node(
        "ms.QGemm",
        *net.quantised(U8, 20, 4),
        *(net.codes(U8, 6, 20), net.scales(6), net.codes(U8, 6), net.codes(np.int16, 6).astype(np.int32)),
        *net.parameters(U8, 0.2),
        transA=1,
        transB=1,
        alpha=0.5,
    ),
}
CLOSE = {
    "qgemm to float": lambda net: net.node(
        "ms.QGemm", *net.quantised(U8, 4, 20), net.codes(U8, 20, 6), *net.parameters(U8)
    ),
    "dynamic matmul": lambda net: net.node(
        "ms.DynamicQuantizeMatMul",
        net.given(net.reals(2, 3, 40)),
        net.codes(U8, 40, 5),
        net.scales(5),
        net.codes(U8, 5),
        net.reals(5),
    ),
    "integers to float": lambda net: net.node(
        "ms.MatMulIntegerToFloat",
        net.given(net.codes(U8, 3, 40)),
        net.codes(U8, 40, 5),
        net.scales(1),
        net.scales(5),
        net.codes(U8, 1),
    ),
    "4 bits": lambda net: n_bits(net, 4, ""),
    "4 bits with zero points": lambda net: n_bits(net, 4, "packed"),
    "4 bits with real zero points": lambda net: n_bits(net, 4, "real"),
    "8 bits": lambda net: n_bits(net, 8, "packed"),
    "2 bits": lambda net: n_bits(net, 2, "packed"),
    "table of nibbles": lambda net: gathered(net, net.codes(I4, 5, 40), net.codes(I4, 5, 3)),
    "table of packed bytes": lambda net: gathered(net, net.codes(U8, 5, 24), net.codes(U8, 5, 2)),
    "table of bytes": lambda net: gathered(net, net.codes(U8, 5, 48), "", bits=8),
    "add": binary("ms.QLinearAdd", U8),
    "mul": binary("ms.QLinearMul", I8),
    "sigmoid": unary("ms.QLinearSigmoid", U8, 50, around=0.01),
    "leaky relu": unary("ms.QLinearLeakyRelu", I8, 50, alpha=0.2),
    "softmax": lambda net: net.node(
        "ms.QLinearSoftmax", *net.quantised(U8, 2, 3, 4), np.float32(1 / 256), U8(0), axis=1, opset=11
    ),
    "global pool": unary("ms.QLinearGlobalAveragePool", U8, 2, 3, 4, 5, channels_last=1),
    "pool": unary("ms.QLinearAveragePool", I8, 1, 3, 6, 7, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 2]),
    "concat": lambda net: net.node(
        "ms.QLinearConcat", *net.parameters(I8), *net.quantised(I8, 2, 3), *net.quantised(I8, 2, 5), axis=-1
    ),
    "where": lambda net: net.node(
        "ms.QLinearWhere", net.reals(3, 7) > 0, *net.quantised(U8, 3, 7), *net.quantised(U8, 7), *net.parameters(U8)
    ),
}


def assert_near(outputs, expected, steps=1):
    """A code may be one step away, but few are."""
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            onnx_models.assert_same({name: outputs[name]}, {name: wanted}, 2e-5 * steps)
            continue
        assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape)
        gaps = np.abs(outputs[name].astype(np.int64) - wanted)
        assert gaps.max() <= steps and gaps.mean() <= 0.05, name


@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_operators_before_and_after_the_passes(name):
    net = Net()
    (EXACT | CLOSE)[name](net)
    graph, expected = read_onnx(net.model()), onnx_models.expected(net.model(), net.inputs)
    for stage in (graph, run_passes(graph, Settings())):
        assert_near(interpret(stage, net.inputs), expected, steps=name in CLOSE)


def network(dtype):
    """The usual shapes of a QDQ graph: pads, pools, a residual sum, a concatenation and a transposed matmul."""
    net = Net()
    shared = net.parameters(dtype, 0.03)
    x = net.through(net.given(net.reals(1, 3, 12, 10)), dtype, parameters=shared)
    x = net.through(net.node("Pad", x, np.array([0, 0, 0, 0, 0, 0, 1, 1])), dtype, parameters=shared)
    bias = net.node("DequantizeLinear", net.codes(np.int16, 20).astype(np.int32), net.scales(20, around=1e-5), axis=0)
    x = net.node("Relu", net.node("Conv", x, net.dequantised(I8, 20, 3, 3, 3, axis=0), bias, strides=[2, 2]))
    positive = net.scales(), np.array(DType.of(dtype).limits[0], dtype)
    x = net.node("MaxPool", net.through(x, dtype, parameters=positive), kernel_shape=[2, 2], pads=[1, 1, 0, 0])
    x = net.through(x, dtype, parameters=positive)
    y = net.node("Conv", x, net.dequantised(I8, 20, 1, 3, 3, axis=0), group=20, pads=[1] * 4)
    y = net.through(net.node("Conv", net.through(y, dtype), net.dequantised(U8, 20, 20, 1, 1)), dtype)
    y = net.through(net.node("Concat", net.through(net.node("Add", x, y), dtype), x, axis=1), dtype)
    y = net.through(net.node("Flatten", net.through(net.node("GlobalAveragePool", y), dtype)), dtype)
    net.node(
        "QuantizeLinear",
        net.node("Gemm", y, net.dequantised(I8, 70, 40, axis=0), transB=1),
        *net.parameters(dtype, 0.05),
    )
    return net


@pytest.mark.parametrize("dtype", [I8, U8])
def test_a_qdq_network_runs_on_unsigned_bytes(dtype):
    net = network(dtype)
    graph = read_onnx(net.model())
    plan = plan_of(graph)
    names = [node.operator.name for node in plan.graph.nodes]
    assert (names.count("byte_convolve"), names.count("byte_matmul")) == (3, 1)
    assert {"convolve", "matmul", "pad", "xor", "maximum"}.isdisjoint(names)
    between = {value for step in plan.steps for value in step.sketch.outputs} - plan.graph.returned
    assert {value.dtype for value in between} == {DType.U8}
    assert_near(interpret(plan.graph, net.inputs), onnx_models.expected(net.model(), net.inputs))


@pytest.mark.parametrize("size", [2, 3])
def test_a_transposed_convolution_runs_on_integers(size):
    net = Net()
    x, weights = net.through(net.given(net.reals(1, 6, 4, 5)), U8), net.dequantised(I8, 6, 5, size, size, axis=1)
    net.node("ConvTranspose", x, weights, strides=[2, 2])
    graph = run_passes(read_onnx(net.model()), Settings())
    assert "byte_convolve" in [node.operator.name for node in graph.nodes]
    assert_near(interpret(graph, net.inputs), onnx_models.expected(net.model(), net.inputs))


def test_compiled_networks(target):
    """In bytes; and in 16 bits, where the products stay in float and their weights stay small all the same."""
    for dtype in (I8, U16):
        net = network(dtype)
        plan = plan_of(read_onnx(net.model()), cpu_target() if target == "cpu" else device_profile("cpu"))
        with packaged(plan) as folder, load(folder) as package:
            assert_near(package.run(net.inputs), onnx_models.expected(net.model(), net.inputs))
        floats = (weight.type for weight in plan.weights.values() if weight.type.dtype.is_float)
        assert max(type.elements for type in floats) <= 70


def test_nibbles_cross_the_interface_and_sf_files(target, tmp_path):
    net = Net()
    weights = net.node("DequantizeLinear", net.codes(I4, 6, 37), net.scales(6, around=1), axis=0)
    total = net.node("Add", weights, net.node("DequantizeLinear", net.given(net.codes(I4, 37)), np.float32(0.5)))
    net.node("QuantizeLinear", total, np.float32(1), np.array(9, U4))
    write_sf(read_onnx(net.model()), tmp_path / "m.sf")
    codes = [array.astype(np.float32) for array in (net.weights["w0"], net.inputs["x0"])]
    expected = np.clip(np.rint(codes[0] * net.weights["w1"][:, None] + codes[1] / 2) + 9, 0, 15)
    plan = plan_of(read_sf(tmp_path / "m.sf"), cpu_target() if target == "cpu" else device_profile("cpu"))
    with packaged(plan) as folder, load(folder) as package:
        (result,) = package.run(net.inputs).values()
    assert result.dtype == U4 and np.array_equal(result.astype(np.float32), expected)


@pytest.mark.parametrize("dtype", [U4, I4])
def test_a_float_cast_to_a_nibble_keeps_the_low_bits(dtype, target):
    net = Net()
    reals = np.arange(-19.5, 19, dtype=np.float32)
    net.node("Cast", net.given(reals), to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    plan = plan_of(read_onnx(net.model()), cpu_target() if target == "cpu" else device_profile("cpu"))
    with packaged(plan) as folder, load(folder) as package:
        (result,) = package.run(net.inputs).values()
    assert result.dtype == dtype and np.array_equal(result.astype(np.int64) % 16, reals.astype(np.int64) % 16)


@pytest.mark.parametrize(
    ("scale", "attributes", "message"),
    [
        (np.float32(0), {}, "the scale must be positive and finite, but holds 0"),
        (np.float32([1, -2, 1]), {}, "the scale must be positive and finite, but holds -2"),
        (np.float32(np.nan), {}, "but holds nan"),
        (np.ones(4, np.float32), {}, r"must be one number, or 3 for axis 1, but is \[4\]"),
        (np.ones((2, 3), np.float32), {"block_size": 2}, r"the scale must be \[2, 2\], but is \[2, 3\]"),
    ],
)
def test_a_bad_scale_names_its_node(scale, attributes, message):
    for operator, dtype in (("QuantizeLinear", np.float32), ("DequantizeLinear", U8)):
        net = Net()
        name = net.node(operator, net.given(np.zeros((2, 3), dtype)), scale, **attributes)
        with pytest.raises(UserError, match=f"node '{name}'.*{message}"):
            read_onnx(net.model())


def test_bad_scales_elsewhere():
    net = Net()
    net.node("ms.QLinearAdd", *net.quantised(U8, 3), *net.quantised(U8, 3), np.float32(-1))
    with pytest.raises(UserError, match=r"node 'QLinearAdd0'.*C_scale must be positive"):
        read_onnx(net.model())
    graph = parse_sf("model m(x: f32[3]) -> (y) { y = quantize_linear(x, 0.0) }")
    with pytest.raises(UserError, match=r"node 'y'.*the scale must be positive"):
        plan_of(graph)
