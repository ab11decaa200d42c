"""Arrays go in and out of files under their own names, and a weights file may hold more than the model uses."""

import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from command_line import refusal, sketchfuse, written

from sketchfuse.compiler.driver.tensors import read_arrays, write_arrays
from sketchfuse.compiler.frontends.sf import read_sf
from sketchfuse.ir import UserError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def numbered(*names):
    return {name: np.float32([number + 1]) for number, name in enumerate(names)}


def listed(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def weights_of(tmp_path, declarations, file):
    model = written(tmp_path / "m.sf", f"model m() -> ({', '.join(declarations)}) {{\n")
    lines = "".join(f"{name} = weight {type}\n" for name, type in declarations.items())
    graph = read_sf(written(model, model.read_text() + lines + "}"), None, file)
    return {name: value.data.astype(np.float64).tolist() for name, value in graph.outputs.items()}


def test_names_that_differ_by_the_suffix_stay_apart_through_a_run(tmp_path):
    written(tmp_path / "m.sf", "model m(x: f32[1], x.npy: f32[1]) -> (y, y.npy) { y = x.npy - x; y.npy = x.npy * x }")
    np.savez("in.npz", **{"x": np.float32([2]), "x.npy": np.float32([7])})
    sketchfuse("run", "m.sf", "--input", "in.npz", "-o", "out.npz")
    assert listed(np.load("out.npz")) == {"y": [5], "y.npy": [14]}
    sketchfuse("verify", "m.sf", "--input", "x=in.npz", "--input", "x.npy=in.npz", "--expect", "out.npz")


@pytest.mark.parametrize("names", [("a.npy", "a"), ("arr_0", "file"), ("a/", "../a", "a\\b", "é", "a.npy")])
def test_numpy_reads_back_what_is_written(tmp_path, names):
    write_arrays(tmp_path / "a.npz", numbered(*names))
    assert listed(np.load("a.npz")) == listed(read_arrays(["a.npz"], names, "input")) == listed(numbered(*names))


def test_names_that_numpy_would_confuse_are_written_with_a_warning(tmp_path):
    arrays = numbered("a", "a.npy", "a.npy.npy")
    with pytest.warns(UserWarning, match="numpy.load will give"):
        write_arrays(tmp_path / "a.npz", arrays)
    assert listed(read_arrays(["a.npz"], arrays, "input")) == listed(arrays)


def test_an_input_may_have_numpys_default_name():
    np.savez("first.npz", np.float32([1]))
    np.save("second.npy", np.float32([2]))
    found = read_arrays(["first.npz", "b=second.npy"], ["arr_0", "b"], "input")
    assert listed(found) == {"arr_0": [1], "b": [2]}


def test_what_an_archive_cannot_tell_apart_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot hold an array called"):
        write_arrays(tmp_path / "a.npz", numbered("a\0b", "a\0c"))
    assert not list(tmp_path.iterdir())
    np.save("x.npy", np.float32([1]))
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("x.npy", "x")
        archive.write("x.npy", "x.npy")
    written(tmp_path / "m.sf", "model m(x: f32[1]) -> (y) { y = -x }")
    assert "two arrays called 'x'" in refusal("run", "m.sf", "--input", "a.npz")


def test_weights_in_an_archive(tmp_path):
    unused = {"notes": np.array([{}], object), "small": np.ones(2, ml_dtypes.float8_e5m2)}
    np.savez("w.npz", w=np.array([1.5], ml_dtypes.bfloat16), **{"w.npy": np.array([3], ">f8")}, **unused)
    assert weights_of(tmp_path, {"w": "bf16[1]", "w.npy": "f32[1]"}, "w.npz") == {"w": [1.5], "w.npy": [3]}
    assert weights_of(tmp_path, {"w": "f32[1]"}, "w.npz") == {"w": [1.5]}


@pytest.mark.parametrize("other", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_only_a_weight_that_is_used_needs_a_supported_type(tmp_path, other):
    safetensors.numpy.save_file({"w": np.array([1.5], ml_dtypes.bfloat16), "v": np.ones(1, other)}, "w.safetensors")
    assert weights_of(tmp_path, {"w": "bf16[1]"}, "w.safetensors") == {"w": [1.5]}
    with pytest.raises(UserError, match=r"'v' in w\.safetensors holds elements of type f8_e"):
        weights_of(tmp_path, {"v": "f32[1]"}, "w.safetensors")
