"""Variants, and the two uses of a tied embedding, keep one copy of each weight."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from command_line import sketchfuse
from decoders import DIMS, STATE, Oracle, decoder
from onnx import numpy_helper
from onnx_models import assert_same, compiled, expected, inputs_for, parse, random

from sketchfuse.compiler.driver.api import read_graphs
from sketchfuse.compiler.driver.options import Options
from sketchfuse.ir.interpreter import interpret

TIED = "g (int64[N] ids) => (x, y) { x = Gather(table, ids)  head = Transpose(table)  y = MatMul(x, head) }"
PRODUCTS = {
    "matmul": parse("g (float[N, 384] x) => (y) { y = MatMul(x, w) }", w=random(384, 768)),
    "siblings": parse(
        "g (float[N, 192] x) => (a, b, y) { a = MatMul(x, u)  b = MatMul(x, v)  c = Relu(a)  y = MatMul(c, w) }",
        u=random(192, 384),
        v=random(192, 192),
        w=random(384, 192) / 20,
    ),
    "convolutions": parse(
        """g (float[N, 96, 7, 7] x) => (y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, u)  b = Relu(a)  y = Conv <pads = [1, 1, 1, 1]> (b, v) }""",
        u=random(192, 96, 3, 3) / 30,
        v=random(192, 192, 3, 3) / 40,
    ),
}


def stored_bytes(package):
    return package.manifest["weights"]["bytes"]


def model_bytes(model):
    return sum(numpy_helper.to_array(tensor).nbytes for tensor in model.graph.initializer)


@pytest.mark.long
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_list_of_sizes_takes_no_more_room_than_one_of_them(name, target):
    model, sizes = PRODUCTS[name], (1, 4, 32)
    alone = []
    for size in (sizes[0], sizes[-1]):
        with compiled(model, target=target, dims={"N": size}) as package:
            alone.append(stored_bytes(package))
    with compiled(model, target=target, dims={"N": sizes}) as package:
        assert stored_bytes(package) <= 1.05 * max(alone)
        for size in sizes:
            inputs = inputs_for(model, N=size)
            assert_same(package.run(inputs), expected(model, inputs))


def test_a_tied_embedding_is_stored_once(target):
    model = parse(TIED, table=random(3001, 130))
    with compiled(model, target=target, dims={"N": [1, 32]}) as package:
        assert stored_bytes(package) <= 1.05 * model_bytes(model)
        for ids in ([3000], [0, -1, 2999, *range(7, 2900, 100)]):
            inputs = {"ids": np.array(ids)}
            outputs = package.run(inputs)
            assert_same(outputs, expected(model, inputs))
            np.testing.assert_array_equal(outputs["x"], random(3001, 130)[ids])
    with compiled(model, target=target, dims={"N": 1}, disable="tie-tables") as package:
        assert stored_bytes(package) >= 2 * model_bytes(model)


def test_the_plan_of_a_tied_model_replays(tmp_path):
    model, plan = parse(TIED, table=random(301, 64)), tmp_path / "plan.toml"
    onnx.save(model, tmp_path / "m.onnx")
    sketchfuse("explain", tmp_path / "m.onnx", "--dim", "N=3", "--plan", plan, "--html", tmp_path / "page.html")
    inputs = {"ids": np.array([300, 0, 7])}
    with compiled(model, dims={"N": 3}, fusion=plan) as package:
        assert stored_bytes(package) < 1.2 * model_bytes(model)
        assert_same(package.run(inputs), expected(model, inputs))


def test_a_table_that_differs_in_one_element_keeps_its_own():
    table = random(300, 64)
    other = table.T.copy()
    other[5, 298] += 1
    model = parse("g (int64[2] ids) => (x, y) { x = Gather(table, ids)  y = MatMul(x, head) }", table=table, head=other)
    inputs = {"ids": np.array([298, 3])}
    with compiled(model) as package:
        assert_same(package.run(inputs), expected(model, inputs))


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"disable": "integers"}, {"target": "opencl"}])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_tied_table_in_blocks_shares_its_codes(bits, options, request):
    if options.get("target"):
        request.getfixturevalue("opencl")
    generator, dtype = np.random.default_rng(0), {4: ml_dtypes.uint4, 8: np.uint8}[bits]
    codes, zeros = (generator.integers(0, 1 << bits, (1001, count)).astype(dtype) for count in (160, 5))
    text = TIED.replace("{", "{ table = DequantizeLinear <axis = 1, block_size = 32> (codes, scales, zeros)")
    model = parse(text, opset=21, codes=codes, scales=np.abs(random(1001, 5)) / (1 << bits), zeros=zeros)
    inputs = {"ids": np.array([1000, 0, 517])}
    with compiled(model, dims={"N": [1, 3]}, **options) as package:
        assert stored_bytes(package) <= 1.1 * 1001 * (160 * bits / 8 + 2 * 5 * 5)
        outputs, wanted = package.run(inputs), expected(model, inputs)
    np.testing.assert_array_equal(outputs["x"], wanted["x"])
    assert_same(outputs, wanted, tolerance=1e-2 if "precision" in options else 1e-4)


@pytest.mark.long
@pytest.mark.parametrize(("scheme", "share"), [(None, 1), ("int8", 8.5 / 32), ("int4", 5 / 32)])
def test_a_decoders_prompts_and_steps_share_its_weights(scheme, share):
    """Its matrices are small, so filling their last panels takes a visible share."""
    model, options = decoder(), {"state": STATE, "dims": DIMS, "quantize_weights": scheme}
    oracle, graph = Oracle(model), read_graphs(model, Options(**options))[-1]
    with compiled(model, **options) as package:
        assert stored_bytes(package) <= 1.35 * share * model_bytes(model)
        for count in (5, 1):
            inputs = oracle.inputs(count)
            wanted = interpret(graph, inputs | package.get_state())["logits"]
            assert_same(package.run(inputs), {"logits": wanted}, tolerance=1e-3)
            oracle.run(inputs)
