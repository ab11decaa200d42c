"""ACL's operators and the five reference operators, compiled for each target, alone and fused."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from operator_cases import MAKERS, assert_agrees

from sketchfuse.compiler import Context, compile
from sketchfuse.compiler.frontends.bindings import Bindings
from sketchfuse.compiler.frontends.sf import parse_sf, read_sf, write_sf
from sketchfuse.compiler.workbench.verify import largest_difference
from sketchfuse.ir import TensorType
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import load

ROOT = Path(__file__).parents[2]


def compiled(graph, folder, target):
    write_sf(graph, folder / "model.sf")
    return load(compile(folder / "model.sf", folder / "package", target=target))


def agrees_with_interpreter(model, graph):
    rng = np.random.default_rng(0)
    inputs = {value.name: rng.standard_normal(value.shape).astype(value.dtype.numpy) for value in graph.inputs}
    outputs = model.run(inputs)
    return largest_difference(outputs, interpret(graph, inputs)) < 1e-4


@pytest.mark.parametrize("make", MAKERS)
def test_kernels_agree_with_the_reference(make, target, tmp_path):
    rng = np.random.default_rng(1)
    builder, inputs, outputs, expected = Builder(), {}, {}, {}
    # The second case has constant weights. OpenCL gets no third, since building on the device is slow.
    for number in range(3 if target == "cpu" else 2):
        case = make(rng)
        operands = []
        for position, array in enumerate(case.operands):
            if position and number % 2:
                operands.append(builder.constant(array))
            else:
                operands.append(builder.input("x", TensorType.of(array)))
                inputs[operands[-1].name] = array
        for result, array in zip(builder.add_all(case.operator, *operands), case.expected, strict=True):
            outputs[result.name], expected[result.name] = result, array
    graph = builder.finish(outputs)
    for name, actual in compiled(graph, tmp_path, target).run(inputs).items():
        assert_agrees(actual, expected[name], repr(graph.producers[outputs[name]].operator))


@pytest.mark.parametrize("make", MAKERS)
def test_a_sketch_takes_each_operator(make, target):
    context, case = Context(target, "acl"), make(np.random.default_rng(2))
    tensors = [
        context.tensor(f"x{number}", operand.dtype, operand.shape) for number, operand in enumerate(case.operands)
    ]
    assert context.is_supported(case.operator, *tensors)


@pytest.mark.parametrize(
    "body",
    [
        "y = tanh(lrn(relu(x), size=4))",
        "y, scale = lrn(x, size=3, mode=within, workspace=true); y = y + scale",
        "w = weight f32[10, 8, 6, 6] seeded; b = weight f32[10] seeded; y = relu(inner_product(x, w, b))",
        "w = weight f32[10, 32, 3, 3] seeded; y = inner_product(reorg(x, stride=2), w)",
        "w = weight f32[16, 8, 3, 3] seeded; y = reorg(relu(conv2d(x, w, pad=1)), stride=3)",
        "v = constant i32[4] [1, 2, 3, 6]; i = data_format_vec_permute(v); y = tanh(gather(x, i, axis=1))",
    ],
    ids=["lrn", "workspace", "inner_product", "reorg_before", "reorg_after", "permute_folds"],
)
def test_reference_operators_fuse_with_their_neighbours(body, target, tmp_path):
    graph = parse_sf(f"model m(x: f32[2, 8, 6, 6]) -> (y) {{ {body} }}")
    model = compiled(graph, tmp_path, target)
    assert len(model.manifest["variants"][0]["kernels"]) == 1
    assert agrees_with_interpreter(model, graph)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "dims"), [("alexnet", {"size": 67, "hidden": 64}), ("yolov2", {"size": 32}), ("resnet50", {"size": 32})]
)
def test_the_example_networks_compile(name, dims, tmp_path):
    path = ROOT / f"examples/{name}.sf"
    assert agrees_with_interpreter(
        load(compile(path, tmp_path, dims=dims, no_cache=True)), read_sf(path, Bindings({}, dims))
    )


def test_the_yolo_example_has_darknets_order():
    blocks = (ROOT / "examples/yolov2.sf").read_text("utf-8").partition("model yolov2")[0]
    graph = parse_sf(blocks + "model m(x: i64[1, 4, 2, 2]) -> (y) { y = darknet_reorg(x, 2) }")
    y = interpret(graph, {"x": np.arange(16).reshape(1, 4, 2, 2)})["y"]
    assert y.ravel().tolist() == [0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15]


def test_the_sketch_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples/sketch_api.py"))
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("(rule acl-chain)", "ours: accepted", "same result: True"))
