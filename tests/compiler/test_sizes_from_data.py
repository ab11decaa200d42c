"""Operators whose results have sizes that only a run can tell, and those that write or sort by data."""

import numpy as np
import pytest
from onnx_models import assert_same, compiled, expected, inputs_for, parse, side_by_side

from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.ir import UserError, ops
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import PackageError

NUMBERS = {"zero": 0, "one": 1, "first": [0], "second": [1], "four": [4], "far": [2**63 - 1], "back": [-2]}
NUMBERS |= {"level": np.float32(0.3), "overlap": np.float32([0.2]), "pair": np.float32([2, 5])}

COMPILED = {
    "masked update": """(float[N, 3] x) => (where, y) {
        mask = Greater(x, level)  where = NonZero(mask)  at = Transpose(where)
        picked = GatherND(x, at)  s = Softmax(picked)  y = ScatterND(x, at, s) }""",
    "top k": """(float[3, N] x) => (best, at, least, there) {
        n = Shape <start = 1> (x)  k = Min(n, four)  r = Round(x)
        best, at = TopK(r, k)  least, there = TopK <largest = 0> (x, n) }""",
    "suppression": """(float[2, N, 4] boxes, float[2, 3, N] scores) => (y) {
        y = NonMaxSuppression(boxes, scores, four, overlap, level) }""",
    "a length from data": """(int64 n, float[N] x) => (y, z) {
        r = Range(zero, n, one)  f = Cast <to = 1> (r)  y = Sqrt(f)
        from = Unsqueeze(n, first)  z = Slice(x, from, far) }""",
    "sums by index": """(float[2, N] x, int64[2, N] at, float[2, 10] table) => (y) {
        y = ScatterElements <axis = 1, reduction = "add"> (table, at, x) }""",
}
INTERPRETED = {
    "compress": "(float[N, 3] x, bool[N] c) => (y, z) { y = Compress <axis = 0> (x, c)  z = Compress(x, c) }",
    "unique": "(int64[N] x) => (y, at, back_to, counts) { y, at, back_to, counts = Unique <sorted = 0> (x) }",
    "unique rows": """(bool[N, 3] x) => (y, at, back_to, counts) {
        f = Cast <to = 1> (x)  y, at, back_to, counts = Unique <axis = 0> (f) }""",
    "k from data": """(float[N] x, int64[1] n) => (y, at) {
        a = Abs(n)  s = Shape(x)  k = Min(a, s)  y, at = TopK(x, k) }""",
    "backwards": "(float[N] x, int64[1] a, int64[1] b) => (y) { y = Slice(x, a, b, first, back) }",
    "expand": """(float[N, 1, 3] x, int64[1] n) => (y) {
        a = Abs(n)  s = Concat <axis = 0> (a, second)  e = Expand(x, s)  c = ConstantOfShape(s)  y = Add(e, c) }""",
    "a count of flags": """(bool[N] c) => (y) {
        i = Cast <to = 7> (c)  n = ReduceSum <keepdims = 0> (i)  y = Range(zero, n, one) }""",
    "one hot": "(int64[N] x, int64 n) => (y) { a = Abs(n)  d = Add(a, one)  y = OneHot(x, d, pair) }",
}
MODELS = {name: parse(f"g {text}", **NUMBERS) for name, text in (COMPILED | INTERPRETED).items()}
OPTIONS = {"dims": {"N": "1..300"}, "data_bound": 10}


def runs(model):
    return (inputs_for(model, seed, N=size) for seed, size in enumerate((1, 300, 2, 1, 7, 1, 33, 4)))


@pytest.mark.parametrize("name", MODELS)
def test_the_interpreter(name):
    graph = read_onnx(MODELS[name], *Options(**OPTIONS).bindings)
    for inputs in runs(MODELS[name]):
        assert_same(interpret(graph, inputs), expected(MODELS[name], inputs))


def test_compiled(target):
    model = side_by_side({name: MODELS[name] for name in COMPILED})
    with compiled(model, target=target, **OPTIONS) as package:
        for inputs in runs(model):
            assert_same(package.run(inputs), expected(model, inputs))
        with pytest.raises(
            PackageError, match=r"computes a size of 11, but the package allows 0 to 10; .*--data-bound"
        ):
            package.run(inputs | {"a length from data:n": np.array(11)})
        with pytest.raises(PackageError, match="an index is out of range in node 'ScatterElements"):
            package.run(inputs | {"sums by index:at": np.full((2, 4), 10)})
        assert_same(package.run(inputs), expected(model, inputs))
        if target == "opencl":
            results = package.enqueue({name: package.to_device(array) for name, array in inputs.items()})
            assert_same({name: array.numpy() for name, array in results.items()}, expected(model, inputs))


def test_only_a_size_that_no_shape_bounds_needs_the_option():
    bindings = Options(dims={"N": "1..9"}).bindings[0]
    assert read_onnx(MODELS["a count of flags"], bindings).outputs["y"].type.largest_bytes == 9 * 8
    with pytest.raises(UserError) as caught:
        read_onnx(MODELS["a length from data"], bindings)
    assert "its length depends on the data in input 'n', and no shape bounds it; give --data-bound" in str(caught.value)
    assert "--constant n=VALUE" in str(caught.value)


@pytest.mark.parametrize("size", [12, "1..12"])
def test_known_operands_leave_nothing_for_the_host(size):
    text = """g (int64[1, S] ids) => (y, z) {
        s = Shape <start = 1> (ids)  ones = ConstantOfShape <value = int64[1] {1}> (s)  places = NonZero(ones)
        y = Add(ids, places)
        u = Unique(table)  best, at = TopK(u, second)  found = NonZero(table)  z = Add(found, best) }"""
    model = parse(text, table=[3, 0, 3, 7], **NUMBERS)
    graph, inputs = read_onnx(model, *Options(dims={"S": size}).bindings), inputs_for(model, S=12)
    assert not any(isinstance(node.operator, ops.Measure | ops.Scatter | ops.ArgSort) for node in graph.nodes)
    assert_same(interpret(graph, inputs), expected(model, inputs))


def test_random_numbers(target):
    text = """g (float[N] x) => (u, v, n, b, rows) {
        u = RandomUniformLike <low = -1.0, high = 3.0> (x)  v = RandomUniformLike <low = -1.0, high = 3.0> (x)
        n = RandomNormalLike <mean = 2.0, scale = 3.0> (x)  b = Bernoulli(x)
        rows = Loop (two, ) <body = turn (int64 i, bool go) => (go, r) { r = RandomUniform <shape = [4]> () }> }"""
    model, inputs = parse(text, two=2), {"x": np.full(40_000, 0.2, np.float32)}
    with compiled(model, target=target, dims={"N": "1..40000"}) as package:
        first, second = package.run(inputs), package.run(inputs)
        assert_same(first, interpret(read_onnx(model, *Options(dims={"N": 40_000}).bindings), inputs))
        for name, mean, deviation in (("u", 1, 4 / 12**0.5), ("n", 2, 3), ("b", 0.2, 0.4)):
            assert (first[name].mean(), first[name].std()) == pytest.approx((mean, deviation), abs=0.02 * deviation)
        series = [first["u"], first["v"], first["n"], second["u"], np.roll(first["u"], 1)]
        assert np.abs(np.corrcoef(series) - np.eye(5)).max() < 0.02
        assert len(np.unique(first["rows"])) == 8
        package.seed(0)
        assert_same(package.run(inputs), first, 0)
        package.seed(1)
        assert not any(np.isin(package.run(inputs)["rows"], each["rows"]).any() for each in (first, second))
