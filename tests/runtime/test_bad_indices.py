"""An index out of range is blamed on the model's own node, with the size of the axis that it missed."""

import numpy as np
import onnx
import onnx_models
import pytest
from command_line import written
from kernels import model

from sketchfuse.compiler import compile
from sketchfuse.runtime import PackageError, load

EMBEDDINGS = """
g (int64[1, T] words, int64[1, T] types, int64[1, T] places) => (float[1, T, 16] y) {
    [embed_word] a = Gather(word_table, words)
    [embed_type] b = Gather(type_table, types)
    [embed_place] c = Gather(place_table, places)
    ab = Add(a, b)
    abc = Add(ab, c)
    y = LayerNormalization(abc, scale)
}
"""
SIZES = {"word": 300, "type": 2, "place": 40}


def blames(node, size):
    return pytest.raises(PackageError, match=f"out of range in node '{node}': the axis has size {size}[,;]")


def opened(folder, target, *arguments, disable=(), **options):
    source = written(folder / "m.sf", model(*arguments, **options))
    return load(compile(source, folder / "package", target=target, disable=disable))


def test_each_of_several_lookups_in_one_kernel_is_named(target, tmp_path):
    tables = {f"{name}_table": onnx_models.random(size, 16) for name, size in SIZES.items()}
    network = onnx_models.parse(EMBEDDINGS, scale=onnx_models.random(16), **tables)
    onnx.save(network, tmp_path / "m.onnx")
    package = load(compile(tmp_path / "m.onnx", tmp_path / "package", target=target, dims={"T": "3,7"}))
    assert [len(variant["kernels"]) for variant in package.manifest["variants"]] == [1, 1]
    good = {f"{name}s": np.arange(7)[None] % size for name, size in SIZES.items()}
    for name, size in SIZES.items():
        for bad in (size, -size - 1):
            with blames(f"embed_{name}", size) as caught:
                package.run(good | {f"{name}s": np.int64([[0, 1, 0, 1, 0, bad, 0]])})
            assert f"from {-size} to {size - 1}" in str(caught.value)
    with blames("embed_type", 2):
        package.run(good | {"types": good["types"] + 50, "places": good["places"] + 50})
    onnx_models.assert_same(package.run(good), onnx_models.expected(network, good))


def test_kernels_that_share_code_keep_their_own_names(target, tmp_path):
    inputs = "t: f32[6, 8], u: f32[6, 8], i: i64[4], j: i64[4]"
    package = opened(
        tmp_path, target, inputs, "left = gather(t, i); right = gather(u, j)", "left, right", disable="horizontal"
    )
    assert len(package.manifest["variants"][0]["kernels"]) == 2
    good = dict.fromkeys("tu", onnx_models.random(6, 8)) | dict.fromkeys("ij", np.arange(4))
    for name, node in (("i", "left"), ("j", "right")):
        with blames(node, 6):
            package.run(good | {name: np.arange(4) + 3})


def test_a_ranged_axis_is_reported_as_it_was_in_that_run(target, tmp_path):
    body = "rest = slice(t, axis=0, start=1, count=N - 1); y = gather(rest, i)"
    package = opened(tmp_path, target, "t: f32[N, 8], i: i64[2]", body, dimensions="dim N = 1..9")

    def given(rows, index):
        return {"t": onnx_models.random(rows, 8), "i": np.int64([0, index])}

    for rows in (9, 4, 1):
        with blames("y", rows - 1):
            package.run(given(rows, rows - 1))
    if target == "opencl":
        for inputs in (given(5, 4), given(8, 4)):
            package.enqueue({name: package.to_device(array) for name, array in inputs.items()})
        with blames("y", 4):
            package.finish()
    inputs = given(4, 2)
    np.testing.assert_array_equal(package.run(inputs)["y"], inputs["t"][[1, 3]])
