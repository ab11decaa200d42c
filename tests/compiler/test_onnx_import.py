"""Models as exporters write them: open dimensions, shape arithmetic, functions, branches and stored weights."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx_models import assemble, assert_imports_right, assert_same, expected, inputs_for, interpreted, parse, random

from sketchfuse.compiler.frontends.bindings import Bindings
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.ir import UserError, index
from sketchfuse.ir.interpreter import interpret

RANGES = Bindings(dimensions={"B": index.symbol("B", 1, 4), "S": index.symbol("S", 1, 9)})
HEADS = """g (float[B, S, 6] x) => (y) {
    shape = Shape(x)
    batch = Gather(shape, zero)
    tokens = Gather(shape, one)
    rows = Mul(batch, tokens)
    row_list = Unsqueeze(rows, first)
    wanted = Concat <axis = 0> (row_list, rest)
    y = Reshape(x, wanted)
}"""
SMALL = {"zero": 0, "one": 1, "first": [0], "second": [1], "third": [2], "rest": [2, -1]}


def operators(graph):
    return [node.operator.name for node in graph.nodes]


def test_shape_arithmetic_leaves_nothing_behind():
    graph = read_onnx(parse(HEADS, **SMALL), Bindings(dimensions={"B": 2, "S": 5}))
    assert (operators(graph), graph.outputs["y"].shape, graph.constants) == (["reshape"], (10, 2, 3), ())


@pytest.mark.parametrize(
    "body",
    [
        HEADS[HEADS.index("{") + 1 : -1],
        "s = Shape <start = 1, end = 2> (x)  p = Slice(table, first, s, first)  y = Add(x, p)",
        "s = Shape(x)  n = Gather(s, one)  r = Range(zero, n, one)  y = Gather(table, r)",
        "s = Shape(x)  n = Gather(s, one)  y = Range(n, zero, minus)",
        "s = Shape(x)  m = Equal(s, minus)  t = Where(m, one, s)  y = Expand(half, t)",
        "s = Shape(x)  ones = ConstantOfShape <value = float[1] {1}> (s)  t = Trilu(ones)  y = Mul(t, x)",
        "n = Size(x)  f = Cast <to = 1> (n)  r = Sqrt(f)  y = Div(x, r)",
        "y = Shape(x)",
        "y = ReduceMean <keepdims = 0> (x, second)",
        "y = ArgMax <axis = 1> (x)",
        "y = Gather <axis = 1> (x, minus)",
        "back = Unsqueeze(minus, first)  y = Slice(x, back, far, second)",
        "y = Slice(x, first, third, second)",
        "s = Shape(x)  n = ReduceProd(s)  h = Div(n, third)  t = Concat <axis = 0> (h, third)  y = Reshape(x, t)",
        "s = Shape(x)  f = Cast <to = 1> (s)  g = Mul(f, scales)  h = Floor(g)  t = Cast <to = 7> (h)"
        "  y = Resize(x, , , t)",
        "t = Transpose <perm = [0, 2, 1]> (x)  a = MatMul(x, t)  b = Softmax(a)  y = MatMul(b, x)",
        "c = Concat <axis = 1> (x, x)  y, z = Split <axis = 1, num_outputs = 2> (c)",
        "y = Attention <is_causal = 1, q_num_heads = 2, kv_num_heads = 2> (x, x, x)",
        "y = CumSum <exclusive = 1, reverse = 1> (x, one)",
        "s = Shape <start = 1, end = 2> (x)  from = Sub(s, third)  y = Slice(x, from, s, second)",
        "s = Shape(x)  m = Equal(s, one)  t = Where(m, third, s)  y = ConstantOfShape(t)",
    ],
)
def test_one_graph_serves_a_range_of_sizes(body):
    weights = {"table": random(9, 6), "minus": -1, "far": [2**63 - 1], "half": np.float32(0.5)}
    weights["scales"] = np.float32([1, 1, 1.5])
    model = parse(f"g (float[B, S, 6] x) => (y) {{ {body} }}", 23, **SMALL, **weights)
    graph = read_onnx(model, RANGES)
    for batch, tokens in ((1, 1), (3, 5), (4, 9)):
        inputs = inputs_for(model, B=batch, S=tokens)
        assert_same(interpret(graph, inputs), expected(model, inputs))


def test_what_a_range_leaves_undecided_is_refused_with_the_remedy():
    with pytest.raises(UserError, match="give --dim a list of sizes"):
        read_onnx(parse("g (float[B, S, 6] x) => (y) { y = Squeeze(x) }"), RANGES)


BRANCHING = """g (float[N, 3] x) => (y) {
    n = Shape <end = 1> (x)
    single = Equal(n, second)
    y = If (single) <
        then_branch = a () => (t) { t = Squeeze(x, first) },
        else_branch = b () => (e) { m = my.Odd(x)  e = Cast <to = 1> (m) }
    >
}"""


def test_only_the_branch_that_is_taken_must_be_supported():
    model = parse(BRANCHING, **SMALL)
    assert_same(interpreted(model, {"x": random(1, 3)}), {"y": random(1, 3)[0]})
    with pytest.raises(UserError, match="Odd"):
        read_onnx(model, Bindings({"x": (2, 3)}))


@pytest.mark.parametrize(
    "body",
    [
        "y = Neg(x)  found = my.Odd(x)  words = Identity(text)",
        "y, found = local.Both(x)",
        """found = my.Odd(x)
        y = If (yes) <then_branch = a () => (t) { t = Neg(x) }, else_branch = b () => (e) { e = Cast <to = 1> (found) }>
        """,
    ],
    ids=["dead nodes", "a function's unused result", "a branch that is not taken"],
)
def test_what_no_output_needs_may_be_unsupported(body):
    both = '<domain: "local", opset_import: ["" : 18]> Both (a) => (b, c) { b = Neg(a)  c = my.Odd(a) }'
    model = parse(f'g (float[3] x) => (y) <string[1] text = {{"a"}}> {{ {body} }} {both}', yes=True)
    assert_same(interpreted(model, {"x": random(3)}), {"y": -random(3)})


def test_a_dead_node_hides_no_other_fault():
    with pytest.raises(UserError, match="axis 0 is unbound"):
        read_onnx(parse("g (float[N] x) => (y) { y = Neg(x)  found = my.Odd(x) }"))


def test_local_functions_take_attributes_defaults_and_omitted_inputs():
    model = parse("""g (float[2, 3] x) => (float[2, 3] y) { t = local.Outer <slope = 0.5> (x)  y = local.Inner(t, x) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <slope> (a) => (b) { b = local.Inner <alpha: float = @slope> (a) }
        <domain: "local", opset_import: ["" : 18]>
        Inner <alpha: float = 0.25> (a, limit) => (b) {
            c = LeakyRelu <alpha: float = @alpha> (a)
            b = Clip(c, , limit)
        }""")
    model.graph.node[1].input.pop()
    x = random(2, 3)
    assert_same(interpreted(model, {"x": x}), {"y": np.where(x < 0, x / 8, x)})
    assert read_onnx(model).nodes[0].origins == ("Outer_0/Inner_0/LeakyRelu_0",)


def test_names_metadata_and_origins_are_kept():
    x = random(3)
    nodes = [
        make_node("Relu", ["input:0"], ["relu"], "twin"),
        make_node("Neg", ["relu"], ["a.b"], "twin"),
        make_node("Shrink", ["a.b"], ["a:b"]),
    ]
    model = assemble(nodes, {"input:0": x, "unused": x}, ["a:b", "a.b", "input:0"])
    onnx.helper.set_model_props(model, {"labels": "chat, 犬"})
    graph = read_onnx(model)
    assert [value.name for value in graph.inputs] == ["input:0", "unused"]
    assert {name: value.name for name, value in graph.outputs.items()} == {n: n for n in ("a:b", "a.b", "input:0")}
    assert graph.metadata == {"labels": "chat, 犬"}
    assert list(dict.fromkeys(node.origins for node in graph.nodes)) == [("twin",), ("twin_1",), ("Shrink_2",)]


@pytest.mark.parametrize("spelling", [{"dim_param": "batch"}, {"dim_param": "?"}, {"dim_value": -1}, {}])
def test_an_open_dimension_must_be_bound_however_it_is_spelled(spelling):
    model = parse("g (float[1, 3] x) => (y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].CopyFrom(onnx.TensorShapeProto.Dimension(**spelling))
    assert read_onnx(model, Bindings({"x": (5, 3)})).outputs["y"].shape == (5, 3)
    with pytest.raises(UserError, match=r"axis 0 is unbound; bind it, as with --shape x=1x3"):
        read_onnx(model)


def test_a_dimension_of_zero_is_empty_unless_a_shape_is_given():
    model = parse("g (float[0, 3] x) => (y) { y = Relu(x) }")
    assert read_onnx(model).outputs["y"].shape == (0, 3)
    assert read_onnx(model, Bindings({"x": (5, 3)})).outputs["y"].shape == (5, 3)
    with pytest.raises(UserError, match="cannot be"):
        read_onnx(model, Bindings({"x": (5, 4)}))


def test_one_message_lists_every_unbound_dimension():
    cache = ", ".join(f"float[B, heads, past] key{layer}" for layer in range(60))
    model = parse(f"g (int64[B, S] ids, {cache}, float[heads, ?, S] mask, float[] scale) => (y) {{ y = Neg(ids) }}")
    with pytest.raises(UserError) as caught:
        read_onnx(model, Bindings(dimensions={"heads": 4}))
    assert str(caught.value).splitlines() == [
        "63 inputs have unbound dimensions:",
        "  dimension 'B' is axis 0 of input 'ids', and is in 60 more inputs",
        "  dimension 'S' is axis 1 of input 'ids', and is in 1 more input",
        "  dimension 'past' is axis 2 of input 'key0', and is in 59 more inputs",
        "  input 'mask' is [heads, ?, S], and axis 1 is unbound",
        "  input 'scale' has no shape in the model",
        "bind them, as with --dim B=1 --dim S=1 --dim past=1 --shape mask=4x1x1 --shape scale=AxBx...",
    ]


def test_the_remedy_binds_every_name_and_is_safe_to_paste():
    with pytest.raises(UserError) as caught:
        Bindings().bind({"a b\x1b": ["batch", "$(tokens)", 3]})
    assert str(caught.value).endswith(r"--shape 'a b\x1b=1x1x3' or --dim batch=1 --dim '$(tokens)=1'")


def test_a_name_binds_every_input_and_a_scalar_can_be_given():
    model = parse("g (float[N, 3] a, float[N, 1] b, float[] c) => (y) { y = Sum(a, b, c) }")
    for bindings in (Bindings({"c": ()}, {"N": 4}), Bindings({"a": (4, 3), "c": ()})):
        assert [value.shape for value in read_onnx(model, bindings).inputs] == [(4, 3), (4, 1), ()]


def test_weights_among_the_inputs_stale_shapes_and_unsorted_nodes():
    model = parse(
        """g (float[2, 3] x, float[3] w) => (float[7] y) <int64[9, 9] t> {
            y = Mul(t, c)
            t = Add(x, w)
            c = Constant <value_floats = [1.0, 2.0, 3.0]> ()
        }""",
        w=random(3),
    )
    x = random(2, 3)
    assert_same(interpreted(model, {"x": x}), {"y": (x + random(3)) * np.float32([1, 2, 3])})


@pytest.mark.parametrize("storage", [{"raw_data": b"\x80\x3f\x20\xc0"}, {"int32_data": [0x3F80, 0xC020]}])
def test_bfloat16_weights(storage):
    model = parse("g () => (y) { y = Cast <to = 1> (w) }")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.BFLOAT16, dims=[2], **storage)
    assert_same(interpreted(model, {}), {"y": np.float32([1, -2.5])})


def test_sparse_weights():
    model = parse("g (float[2, 3] x) => (y) { y = Add(x, w) }")
    values, places = onnx.numpy_helper.from_array(random(2), "w"), onnx.numpy_helper.from_array(np.array([1, 5]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 3]))
    assert_imports_right(model, inputs_for(model))


def test_a_large_fill_is_not_made():
    model = parse("g () => (y) { y = ConstantOfShape(shape) }", shape=[2**15, 2**15])
    assert [value.shape for value in read_onnx(model).constants] == [()]


def test_a_deep_chain_of_shape_arithmetic_needs_no_recursion():
    nodes = [make_node("Shape", ["x"], ["s0"]), *(make_node("Abs", [f"s{n}"], [f"s{n + 1}"]) for n in range(1500))]
    model = assemble([*nodes, make_node("Expand", ["one", "s1500"], ["y"])], {"x": random(2, 3)}, ["y"], {"one": 1})
    assert read_onnx(model).outputs["y"].shape == (2, 3)
