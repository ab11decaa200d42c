import numpy as np
import pytest
from kernels import assert_close, random_inputs

from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.planning import Settings, run_passes
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.interpreter import interpret

WEIGHTS = "w = weight f32[4, 4, 1, 1] seeded; s = weight f32[4, 1, 1] seeded; b = weight f32[4, 1, 1] seeded"


def after_passes(body, outputs="y"):
    """The graph of components, once it is shown to mean the same."""
    graph = parse_sf(
        f"model m(x: f32[1, 4, 4, 4]) -> ({outputs}) {{\n" + f"{WEIGHTS}; {body}".replace("; ", "\n") + "\n}"
    )
    result, inputs = run_passes(graph, Settings()), random_inputs(graph, {})
    assert_close(interpret(result, inputs), interpret(graph, inputs))
    return result


@pytest.mark.parametrize(
    ("body", "outputs", "expected"),
    [
        ("unused = exp(x); y = x + exp(s) * b", "y", "add"),
        ("y = (conv2d(x, w) + b) * s + b", "y", "convolve add"),
        ("c = conv2d(x, w); y = c * s", "c, y", "convolve mul"),
        ("y = conv2d(x, w) * reshape(s, shape=[4])", "y", "convolve mul"),
        ("y = conv2d(x, w) * s; z = conv2d(exp(x), w)", "y, z", "convolve exp convolve"),
        ("y = (x + 1e8) + -1e8", "y", "add add"),
        ("y = (x + s) + b", "y", "add add"),
        ("y = (x * s) * b", "y", "mul mul"),
        ("y = (conv2d(x, w) + s) + b", "y", "convolve add"),
        ("y = (conv2d(x, w) + (s * 0 + 12582912)) + (b * 0 - 12582912)", "y", "convolve add add"),
        ("y = conv2d(x * 1e30, w * 1e-24) * (s * 1e-24)", "y", "mul convolve mul"),
        ("y = exp(x) + exp(x)", "y", "exp add"),
        ("y = exp(transpose(transpose(x, order=[0, 2, 3, 1]), order=[0, 3, 1, 2]))", "y", "exp"),
        ("y = cast(cast(x, to=i8), to=f32)", "y", "cast cast"),
        ("y = conv2d(pad(x, before=[0, 0, 1, 2], after=[0, 0, 0, 1]), w)", "y", "convolve"),
        ("y = conv2d(pad(x, before=[0, 0, 1, 1], after=[0, 0, 1, 1], mode=edge), w)", "y", "pad convolve"),
        ("i = constant i64[2] [-1, -3]; y = exp(gather(x, i, axis=1))", "y", "slice exp"),
        ("i = constant i64[2] [-1, 0]; y = exp(gather(x, i, axis=1))", "y", "gather exp"),
        ("y = x + reduce(slice(x, axis=1, start=0, count=0), kind=product, axes=[1])", "y", "add"),
        ("y = erf(x / 3); z = floor(x / 5)", "y, z", "mul erf div floor"),
    ],
)
def test_what_is_left(body, outputs, expected):
    assert " ".join(node.operator.name for node in after_passes(body, outputs).nodes) == expected


def test_a_folded_node_is_still_named_by_its_kernel():
    graph = after_passes("c = conv2d(x, w); y = c * s")
    assert [node.origins for node in graph.nodes] == [("c", "y")]


def test_a_broadcast_constant_is_not_stored_in_full():
    graph = after_passes("y = x + transpose(broadcast(s, shape=[1000, 4, 4, 4]), order=[0, 1, 3, 2])")
    assert [np.size(value.data) for value in graph.constants] == [4]


def test_a_constant_index_out_of_range_is_refused_with_its_node():
    graph = parse_sf("model m(x: f32[3]) -> (y) {\n i = constant i64[1] [3]\n y = gather(x, i)\n}")
    with pytest.raises(UserError, match=r"node 'y'.*index 3 is out of range"):
        run_passes(graph, Settings())
