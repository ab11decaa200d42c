"""However many inputs a model has, a refusal is one short line about the one at fault."""

import numpy as np
import onnx
import onnx_models
import pytest
from c_tools import run
from command_line import written
from kernels import model

from sketchfuse.compiler import compile
from sketchfuse.runtime import PackageError, load

NAMES = [f"past_key_values.{number}.key" for number in range(60)]
REMEDY = "; compile with --shape or --dim for other sizes"
EXAMPLE = f", as in [1, 3, 1, 4]{REMEDY}"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """Two listed dimensions and a ranged one, after an input that has no axes."""
    folder = tmp_path_factory.mktemp("many")
    shapes = {"scale": [], "ids": ["B", "T"], "heads": ["H"]} | dict.fromkeys(NAMES, ("B", "H", "T", 4))
    inputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    network = onnx_models.parse("g (float[B, T] ids) => (float[B, T] y) { y = Relu(ids) }")
    del network.graph.input[:]
    network.graph.input.extend(inputs)
    onnx.save(network, folder / "m.onnx")
    return compile(folder / "m.onnx", folder / "package", dims={"B": "1,2,8", "H": "3,6", "T": "1..9"}, runner=True)


def good_inputs():
    shapes = {"scale": (), "ids": (2, 5), "heads": (6,)} | dict.fromkeys(NAMES, (2, 6, 5, 4))
    return {name: np.zeros(shape, "f4") for name, shape in shapes.items()}


def refusal(package, inputs):
    with pytest.raises(PackageError) as caught:
        load(package, threads=1).run(inputs)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "shape", "problem"),
    [
        (NAMES[41], [2, 6, 5, 7], f"axis 3 must be 4{EXAMPLE}"),
        (NAMES[41], [2, 6, 5, 7000], f"axis 3 must be 4{EXAMPLE}"),
        (NAMES[59], [5, 6, 5, 4], f"axis 0 must be 1, 2 or 8{EXAMPLE}"),
        (NAMES[0], [2, 6, 10, 4], f"axis 2 must be from 1 to 9{EXAMPLE}"),
        ("ids", [2, 0], f"axis 1 must be from 1 to 9, as in [1, 1]{REMEDY}"),
        (NAMES[7], [8, 6, 5, 4], "axis 0 must be 2 to agree with axis 0 of 'ids'"),
        (NAMES[0], [2, 3, 5, 4], "axis 1 must be 6 to agree with axis 0 of 'heads'"),
        (NAMES[7], [2, 6, 4, 4], "axis 2 must be 5 to agree with axis 1 of 'ids'"),
    ],
)
def test_a_wrong_shape_from_python_and_the_runner(package, tmp_path, name, shape, problem):
    inputs = good_inputs() | {name: np.zeros(shape, "f4")}
    message = f"input '{name}' has shape {shape}, but {problem}"
    assert refusal(package, inputs) == message
    for port, array in inputs.items():
        np.save(tmp_path / f"{port}.npy", array)
    arguments = [word for port in inputs for word in ("--input", f"{port}={port}.npy")]
    assert run(package / "model-runner", *arguments, cwd=tmp_path, status=2) == f"error: {message}\n"


def test_an_axis_that_follows_from_later_ones(tmp_path):
    text = model("both: f32[A + B], a: f32[A], b: f32[B]", "y = both * 2", dimensions="dim A = 1..4\ndim B = 1..4")
    package = compile(written(tmp_path / "m.sf", text), tmp_path / "package")
    inputs = {"both": np.zeros(6, "f4"), "a": np.zeros(2, "f4"), "b": np.zeros(3, "f4")}
    assert refusal(package, inputs).endswith("axis 0 must be 5 to agree with axis 0 of 'a' and axis 0 of 'b'")


def test_wrong_names_and_ranks(package, tmp_path):
    takes = "the package takes 'scale', 'ids', 'heads', 'past_key_values.0.key' and 59 more"
    inputs = good_inputs()
    inputs["head"] = inputs.pop("heads")
    assert refusal(package, inputs) == f"unknown input 'head'; missing input 'heads'; {takes}"
    assert len(refusal(package, dict.fromkeys(range(100)))) < 250
    assert run(package / "model-runner", "--input", "head=x.npy", status=2).endswith(".0.key' and 59 more\n")
    np.save(tmp_path / "ids", np.zeros(5, "f4"))
    output = run(package / "model-runner", "--input", "scale=ids.npy", cwd=tmp_path, status=2)
    assert output == "error: ids.npy has rank 1, but 'scale' has rank 0\n"
