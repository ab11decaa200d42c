"""Where a run's results go: into memory that an earlier result has left, or into the caller's arrays."""

import numpy as np
import pytest
import toy_programs as toy
from onnx_models import parse

from sketchfuse.codegen.package import write_package
from sketchfuse.compiler import compile
from sketchfuse.ir import index
from sketchfuse.runtime import PackageError, load

MANY_ROWS = 20_000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranged")
    write_package(toy.cpu_program(index.symbol("rows", 0, MANY_ROWS)), folder)
    with load(folder) as loaded:
        yield loaded


def test_a_dropped_result_lends_its_memory_to_the_next(model):
    address = model.run(toy.inputs(MANY_ROWS - 1))["y"].ctypes.data
    given = toy.inputs(MANY_ROWS, seed=3)
    result = model.run(given)["y"]
    assert result.ctypes.data == address
    np.testing.assert_array_equal(result, toy.expected(given))


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y[5:].T, memoryview, np.from_dlpack])
def test_whatever_still_sees_a_result_keeps_it(model, keep):
    given = toy.inputs(MANY_ROWS, seed=1)
    kept = keep(model.run(given)["y"])
    for seed in range(2, 5):
        model.run(toy.inputs(MANY_ROWS, seed=seed))
    np.testing.assert_array_equal(kept, keep(toy.expected(given)))


def test_the_callers_array_is_written_and_returned(model):
    given = toy.inputs(9)
    wanted = toy.expected(given)
    own = np.zeros(wanted.shape, np.float32)
    assert model.run(given, out={"y": own})["y"] is own
    np.testing.assert_array_equal(own, wanted)


def _read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out_for", "message"),
    [
        (lambda y, _: y, "pass `out` as a dict"),
        (lambda y, _: {"z": y}, "unknown output 'z'; the package gives 'y'"),
        (lambda y, _: {"y": y[1:]}, r"must be an array of float32\[9, "),
        (lambda y, _: {"y": y.astype(np.float64)}, "must be an array of float32"),
        (lambda y, _: {"y": y.astype(y.dtype.newbyteorder())}, "must be an array of float32"),
        (lambda y, _: {"y": [list(row) for row in y]}, "must be an array of float32"),
        (lambda y, _: {"y": np.asfortranarray(y)}, "contiguous"),
        (lambda y, _: {"y": _read_only(y)}, "writable"),
        (lambda _, given: {"y": given["x"]}, "must not share memory"),
    ],
)
def test_an_array_that_a_run_could_not_write_is_refused(model, out_for, message):
    given = toy.inputs(9)
    with pytest.raises(PackageError, match=message):
        model.run(given, out=out_for(np.ascontiguousarray(toy.expected(given)), given))


def test_a_result_whose_size_depends_on_data_is_the_start_of_the_callers_array(tmp_path):
    own = np.full((1, 5), -1)
    with load(compile(parse("g (float[5] x) => (y) { y = NonZero(x) }"), tmp_path / "package")) as model:
        result = model.run({"x": np.float32([0, 2, 0, 3, 0])}, out={"y": own})["y"]
    assert result.tolist() == [[1, 3]]
    assert np.shares_memory(result, own)


def test_a_result_whose_size_depends_on_data_is_recycled_or_frees_its_room(tmp_path):
    text = f"g (float[{MANY_ROWS}] x) => (int64[1, N] y) {{ y = NonZero(x) }}"
    with load(compile(parse(text), tmp_path / "package")) as found:
        address = found.run({"x": np.ones(MANY_ROWS, np.float32)})["y"].ctypes.data
        few, many = (found.run({"x": np.float32(np.arange(MANY_ROWS) % step == 0)})["y"] for step in (1000, 3))
    assert few.flags.owndata and many.ctypes.data == address
    assert (few.tolist(), many.tolist()) == ([list(range(0, MANY_ROWS, 1000))], [list(range(0, MANY_ROWS, 3))])
