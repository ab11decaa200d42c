"""Models and files that cannot be taken get one message that names the cause."""

import contextlib
import pickle
import random as randomness

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx_models import assemble, assert_same, interpreted, one_node, parse, random

from benchmarks.damage import damaged
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.ir import UserError

X = random(1, 2, 4, 4)


def message(model):
    with pytest.raises(UserError) as caught:
        read_onnx(model)
    return str(caught.value)


def test_one_message_lists_every_unsupported_operator():
    model = parse(
        """g (float[4] x, int64[1] n, string[2] words) => (a, b, c, d, e, f, h, k) {
        [finder] a = my.Odd(x)
        b = my.Odd(a)
        [forest] c = ai.onnx.ml.Binarizer(x)
        d = StringSplit(c)
        e = ConstantOfShape(n)
        f = Loop (n, ) <body = inner (int64 i, bool go) => (go, u) { [inside] u = ImageDecoder(x) }>
        h = Cast <to = 17> (x)
        [misfit] k = Add(x, three)
    }""",
        20,
        three=random(3),
    )
    lines = message(model).splitlines()
    assert [line.split(":")[0].strip() for line in lines[1:]] == [
        "Input (1, at input 'words')",
        "my.Odd (2, first at node 'finder')",
        "ai.onnx.ml.Binarizer (1, at node 'forest')",
        "StringSplit (1, at node 'StringSplit_3')",
        "ConstantOfShape (1, at node 'ConstantOfShape_4')",
        "ImageDecoder (1, at node 'Loop_5/inside')",
        "Cast (1, at node 'Cast_6')",
        "also, node 'misfit' (Add)",
        "an input that is the same in every run can be fixed",
    ]
    assert "depends on the data in input 'n'" in lines[5]


def test_unsupported_operators_are_reported_before_an_open_dimension():
    _, refusal, dimension = message(parse("g (float[N] x) => (y) { y = my.Odd(x) }")).splitlines()
    assert "my.Odd" in refusal
    assert "axis 0 is unbound" in dimension


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (one_node("Conv", X, random(3, 5, 1, 1)), "node 'Conv_0' (Conv): conv(f32[1, 2, 4, 4], f32[3, 5, 1, 1])"),
        (one_node("Conv", X), "input 'W' is missing"),
        (one_node("Relu", X, X), "takes at most 1 inputs"),
        (one_node("Squeeze", X, opset=13, axes=[0]), "has no attribute 'axes' in opset 13"),
        (one_node("Softmax", X, axis=1.5), "attribute 'axis' must be INT"),
        (one_node("MaxPool", X), "attribute 'kernel_shape' is missing"),
        (one_node("Tile", X, 2, 0, opset=1), "too old, and onnx.version_converter cannot bring this model to opset 7"),
        (one_node("Relu", X, opset=999), "opset 999 is newer"),
        (one_node("Gelu", X, opset=17), "opset 17 has no such operator"),
        (one_node("Dropout", X, np.float32(0.5), True), "training is not supported"),
        (one_node("Re\x1b[2Jlu", X), r"'Re\x1b[2Jlu'"),
        (one_node("Reshape", X, [1] * 40 + [-1]), "rank 41 is past the limit of 16"),
        (one_node("Expand", X, [2**40, 1, 1, 1]), "past the limit of 1 TiB"),
        (one_node("Resize", X, None, None, [1, 2, 2**40, 4]), "a resized axis may have 0 to"),
        (one_node("AveragePool", X, kernel_shape=[1, 1], pads=[2**19] * 4), "past the limit of 1 TiB"),
    ],
)
def test_a_bad_node_is_named(case, cause):
    assert cause in message(case[0])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu(ghost)", "reads 'ghost', which nothing defines"),
        ("t = Relu(x)", "output 'y' is computed by no node"),
        ("y = Add(x, t)  t = Relu(y)", "depends on its own result"),
        ("t = Expand(one, big)  s = ReduceProd(t)  y = Squeeze(x, s)", "computed through a tensor of over"),
    ],
)
def test_a_broken_graph_is_named(body, cause):
    assert cause in message(parse(f"g (float[1] x) => (y) {{ {body} }}", one=1, big=[2**30]))


@pytest.mark.parametrize(("levels", "last", "cause"), [(1, "local.F0", "recursive"), (30, "Relu", "limit of 250000")])
def test_functions_that_explode_are_refused_unexpanded(levels, last, cause):
    callees = [*(f"local.F{level + 1}" for level in range(levels - 1)), last]
    functions = (
        f'<domain: "local", opset_import: ["" : 18, "local" : 1]> F{n} (a) => (c) {{ b = {name}(a)  c = {name}(b) }}'
        for n, name in enumerate(callees)
    )
    assert cause in message(parse(f"g (float[1] x) => (y) {{ y = local.F0(x) }} {' '.join(functions)}"))


WHOLE = one_node("Conv", X, random(3, 2, 3, 3))[0].SerializeToString()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (WHOLE[:200], "truncated"),
        (WHOLE[:-6], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(40), "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}, 2), "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}), "pickle"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "TFLite"),
        (b"\n\n<!DOCTYPE html>", "web page"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_that_is_no_model_is_recognised(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    assert cause in message(tmp_path / "model.onnx")


def test_a_missing_file(tmp_path):
    assert "No such file" in message(tmp_path / "absent.onnx")


@pytest.fixture
def split(tmp_path):
    """The path of a model whose two weights are in `weights.bin` beside it."""
    nodes = [make_node("Sum", ["x", "a", "b"], ["y"])]
    path = tmp_path / "my modèle" / "MODEL.ONNX"
    path.parent.mkdir()
    model = assemble(nodes, {"x": X}, ["y"], {"a": X, "b": 2 * X})
    onnx.save(model, path, "protobuf", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_data_is_read(split):
    assert_same(interpreted(split, {"x": X}), {"y": 4 * X})


def test_external_data_is_found_behind_the_links_of_a_download_cache(split, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("MODEL.ONNX", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(split.with_name(name))
    assert_same(interpreted(tmp_path / "snapshot/MODEL.ONNX", {"x": X}), {"y": 4 * X})


def test_short_or_missing_external_data(split):
    split.with_name("weights.bin").write_bytes(bytes(200))
    assert "'weights.bin', which is truncated" in message(split)
    split.with_name("weights.bin").unlink()
    assert "'weights.bin', which is missing" in message(split)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(split, tmp_path, way):
    outside = split.with_name("weights.bin").rename(tmp_path / "weights.bin")
    split.with_name("link.bin").symlink_to(outside)
    model = onnx.load(split, "protobuf", load_external_data=False)
    location = {"relative": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way]
    model.graph.initializer[0].external_data[0].value = location
    split.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in message(split)


def test_a_damaged_model_is_read_or_refused_and_never_crashes():
    models = [
        one_node("ConvTranspose", X, random(2, 3, 2, 2), strides=[2, 2], pads=[0, 1, 0, 1])[0],
        one_node("Resize", X, None, np.float32([1, 1, 2, 1.5]), mode="linear")[0],
        one_node("Slice", X, [1], [3], [2], [1])[0],
        one_node("MaxPool", X, outputs=2, kernel_shape=[2, 2])[0],
        one_node("Attention", X, X, X, opset=23, is_causal=1)[0],
    ]
    generator, survivors = randomness.Random(0), 0
    for model in models * 200:
        with contextlib.suppress(UserError):
            read_onnx(damaged(model, generator))
            survivors += 1
    assert 0 < survivors < 1000
