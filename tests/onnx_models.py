"""Small ONNX models for tests, and ONNX Runtime as their oracle."""

import copy
import tempfile
from contextlib import contextmanager

import numpy as np
import onnx

from benchmarks.engines import reference
from sketchfuse.compiler import compile
from sketchfuse.compiler.frontends.bindings import Bindings
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.verifier import verify
from sketchfuse.runtime import load


def random(*shape, dtype=np.float32, seed=0):
    generator = np.random.default_rng([seed, *shape])
    return np.asarray(generator.standard_normal(shape)).astype(dtype)


def parse(text, opset=18, **weights):
    """A model from a graph, and any functions after it, in ONNX's own text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return model


def assemble(nodes, inputs, outputs, weights=None, opset=18):
    """A model whose inputs have the types of the given arrays, and whose outputs' types are left open."""
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    stored = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    graph = onnx.helper.make_graph(nodes, "test", declared, [onnx.ValueInfoProto(name=n) for n in outputs], stored)
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", opset)])


def one_node(operator, x, *constants, opset=18, outputs=1, **attributes):
    """A model of one node, and its inputs. Operands after the first are constants, or None if left out."""
    names = ["" if each is None else f"c{position}" for position, each in enumerate(constants)]
    results = [f"y{position}" for position in range(outputs)]
    node = onnx.helper.make_node(operator, ["x", *names], results, **attributes)
    weights = {name: each for name, each in zip(names, constants, strict=True) if name}
    return assemble([node], {"x": x}, results, weights, opset), {"x": x}


def fused(operator, *operands, outputs=1, domain="com.microsoft", **attributes):
    """A model of one node whose operands are all inputs, and those inputs."""
    names = ["" if each is None else f"x{at}" for at, each in enumerate(operands)]
    results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    inputs = {name: each for name, each in zip(names, operands, strict=True) if name}
    model = assemble(
        [onnx.helper.make_node(operator, names, results, domain=domain, **attributes)], inputs, filter(None, results)
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model, inputs


def inputs_for(model, seed=0, **dimensions):
    """Random inputs of the declared types. Integers are from -9 to 9."""
    inputs = {}
    for position, each in enumerate(model.graph.input):
        shape = [dimensions.get(extent.dim_param, extent.dim_value) for extent in each.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
        values = random(*shape, seed=seed + position)
        inputs[each.name] = np.asarray(
            values > 0 if dtype.kind == "b" else (values * 4).clip(-9, 9) if dtype.kind == "i" else values, dtype
        )
    return inputs


def expected(model, inputs):
    return reference(model.SerializeToString(), inputs)


def interpreted(model, inputs, bindings=None):
    graph = read_onnx(model, bindings or Bindings({name: array.shape for name, array in inputs.items()}))
    verify(graph, "importing")
    return interpret(graph, inputs)


def assert_same(outputs, wanted, tolerance=2e-5):
    """Equal names, order, types and shapes. Floats agree to `tolerance`, at the scale of the largest finite one."""
    assert list(outputs) == list(wanted)
    for name, array in wanted.items():
        output = np.asarray(outputs[name])
        assert (output.dtype, output.shape) == (array.dtype, array.shape), name
        if array.dtype.kind in "iub":
            np.testing.assert_array_equal(output, array, name)
        else:
            output, array = output.astype(np.float64), array.astype(np.float64)
            scale = np.abs(array[np.isfinite(array)]).max(initial=1)
            np.testing.assert_allclose(output, array, tolerance, tolerance * scale, err_msg=name)


def assert_imports_right(model, inputs):
    assert_same(interpreted(model, inputs), expected(model, inputs))


def _prefix(graph, prefix):
    for tensor in (*graph.input, *graph.output, *graph.initializer):
        tensor.name = prefix + tensor.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _prefix(attribute.g, prefix)


def side_by_side(models):
    """One model that holds several, so that one compilation serves them all. Each name starts with its model's key."""
    whole = onnx.GraphProto(name="all")
    for key, model in models.items():
        graph = copy.deepcopy(model.graph)
        _prefix(graph, f"{key}:")
        for field in ("node", "input", "output", "initializer"):
            getattr(whole, field).extend(getattr(graph, field))
    return onnx.helper.make_model(whole, ir_version=10, opset_imports=next(iter(models.values())).opset_import)


@contextmanager
def compiled(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/model.onnx")
        with load(compile(f"{folder}/model.onnx", f"{folder}/package", **options)) as package:
            yield package
