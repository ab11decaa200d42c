"""Random damage to packages and blobs, and random calls, are refused or give the right outputs all the same."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import toy_programs as toy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnx_models import parse

from sketchfuse.codegen.package import write_package
from sketchfuse.compiler import compile
from sketchfuse.runtime import PackageError, cache_blob, load

# Where, how many bytes to remove, and what to put there. Headers are short, so they get a share of their own.
SPLICES = st.tuples(
    st.integers(0, 100) | st.integers(0, 1 << 20),
    st.sampled_from([0, 1, 1, 8, 1 << 30]),
    st.binary(max_size=8) | st.sampled_from([b"[" * 100_000, b"\xff" * 8, b"9" * 5000, b"\r\n", b"\xef\xbb\xbf"]),
)

# Their sums are exact in any order.
WHOLE_NUMBERS = st.integers(-9, 9)

HOSTED = """g (float[N] x, float floor) => (places, halves, chosen) {
    places = NonZero(x)
    last, halves = Loop (, , x) <body = b (int64 i, bool go, float[?] h) => (more, n, n) {
        n = Mul(h, half)  top = ReduceMax <keepdims = 0> (n)  more = Greater(top, floor) }>
    is_high = Greater(floor, half)
    chosen = If (is_high) <then_branch = t () => (twice) { twice = Add(x, x) },
                           else_branch = e () => (longer) { longer = Concat <axis = 0> (x, tail) }> }"""
LONGEST, MOST_TURNS = 8, 8
TAIL = np.float32([3, 1, 4, 1, 5])

APPENDING = """g (float[batch, new] x, int64[1] at, float[batch, past] log) => (y, longer) {
    longer = Concat <axis = 1> (log, x)  picked = Gather <axis = 1> (longer, at)  y = Mul(picked, tail) }"""
REPLACING = """g (float[batch, new] x, int64[1] at, float[batch, past] log, float[batch, 1] total) => (y, longer, sum) {
    longer = Concat <axis = 1> (log, x)  picked = Gather <axis = 1> (longer, at)  y = Mul(picked, tail)
    sum = Add(total, picked) }"""
MOST_BATCH, MOST_NEW, MOST_PAST = 3, 4, 6


def hosted_outputs(x, floor):
    """What HOSTED gives; None if its package must refuse."""
    if x.ndim != 1 or not 1 <= len(x) <= LONGEST:
        return None
    halves = [x / 2]
    while halves[-1].max() > floor:
        if len(halves) == MOST_TURNS:
            return None
        halves.append(halves[-1] / 2)
    chosen = x + x if floor > 0.5 else np.concatenate([x, TAIL])
    return {"places": np.array(x.nonzero()), "halves": np.array(halves), "chosen": chosen}


class StateOracle:
    """What APPENDING or REPLACING does. Each method gives None, or False, for a call that its package must refuse."""

    def __init__(self, names):
        self.names = list(names)
        self.reset(0)

    def _start(self, batch):
        self.state = {name: np.zeros((batch, int(name == "total")), np.float32) for name in self.names}

    def run(self, x, at):
        batch, past = self.state["log"].shape
        if x.ndim != 2 or not (1 <= len(x) <= MOST_BATCH and 1 <= x.shape[1] <= MOST_NEW and past <= MOST_PAST):
            return None
        if not (self.takes_any_batch or len(x) == batch) or not -(past + x.shape[1]) <= at < past + x.shape[1]:
            return None
        if self.takes_any_batch:
            self._start(len(x))
        self.takes_any_batch = False
        self.state["log"] = np.concatenate([self.state["log"], x], axis=1)
        picked = self.state["log"][:, [at]]
        if "total" in self.state:
            self.state["total"] = self.state["total"] + picked
        return {"y": picked * TAIL}

    def reset(self, keep):
        if not isinstance(keep, int | np.integer):
            return False
        if keep == 0:
            self._start(1)
            self.takes_any_batch = True
        elif self.names == ["log"] and 0 < keep <= self.state["log"].shape[1]:
            self.state["log"] = self.state["log"][:, :keep]
        else:
            return False
        return True

    def set_state(self, given):
        if not isinstance(given, dict) or not all(name in self.names for name in given):
            return False
        whole = self.state | given
        if not all(isinstance(array, np.ndarray) and array.ndim == 2 for array in whole.values()):
            return False
        batch, past = whole["log"].shape
        if any((array.dtype.kind, array.itemsize, len(array)) != ("f", 4, batch) for array in whole.values()):
            return False
        if not 1 <= batch <= MOST_BATCH or past > MOST_PAST + MOST_NEW:
            return False
        if "total" in whole and whole["total"].shape[1] != 1:
            return False
        self.state = {name: array.astype(np.float32) for name, array in whole.items()}
        self.takes_any_batch &= not given
        return True


class Subject(NamedTuple):
    folder: Path
    check: Callable
    """Runs a model that was loaded from the folder, or from a damaged copy."""


def assert_equal(outputs, expected):
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array, name, strict=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "whole"
    write_package(toy.cpu_program(3), folder)
    return Subject(folder, lambda model: assert_equal(model.run(toy.inputs(3)), {"y": toy.expected(toy.inputs(3))}))


@pytest.fixture(scope="module")
def hosted(tmp_path_factory, target):
    network = parse(HOSTED, half=np.float32(0.5), tail=TAIL)
    options = {"target": target, "dims": {"N": f"1..{LONGEST}"}, "data_bound": MOST_TURNS}

    def check(model):
        for floor in np.float32([0.25, 2]):
            x = np.float32([7, 0, -2])
            assert_equal(model.run({"x": x, "floor": floor}), hosted_outputs(x, floor))

    return Subject(compile(network, tmp_path_factory.mktemp("hosted") / "whole", **options), check)


def with_state(folder, target, text, state):
    dims = {"batch": f"1..{MOST_BATCH}", "new": f"1..{MOST_NEW}", "past": f"0..{MOST_PAST}"}

    def check(model):
        oracle = StateOracle(model.state)
        for x in (np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[7], [8]])):
            assert_equal(model.run({"x": x, "at": np.int64([1])}), oracle.run(x, 1))
        assert_equal(model.get_state(), oracle.state)

    return Subject(compile(parse(text, tail=TAIL), folder / "whole", target=target, dims=dims, state=state), check)


@pytest.fixture(scope="module")
def appending(tmp_path_factory, target):
    return with_state(tmp_path_factory.mktemp("appending"), target, APPENDING, {"longer": "log"})


@pytest.fixture(scope="module")
def replacing(tmp_path_factory, target):
    return with_state(tmp_path_factory.mktemp("replacing"), target, REPLACING, {"longer": "log", "sum": "total"})


def spliced(content, splice):
    at, removed, inserted = splice
    at %= len(content)
    return content[:at] + inserted + content[at + removed :]


def assert_right_or_refused(package, check):
    """Damage must be found at load, so a package that loads must also run."""
    try:
        model = load(package)
    except PackageError:
        return
    with model:
        check(model)


def damage_a_file(subject, name, splice):
    copy = subject.folder.with_name("damaged")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(subject.folder, copy, ignore=shutil.ignore_patterns("*.a"))
    (copy / name).write_bytes(spliced((subject.folder / name).read_bytes(), splice))
    assert_right_or_refused(copy, subject.check)


FILES = ["manifest.json", "libmodel.so", "model.weights"]


@pytest.mark.parametrize("name", FILES)
@given(splice=SPLICES)
def test_a_damaged_file(plain, name, splice):
    damage_a_file(plain, name, splice)


@given(splice=SPLICES)
def test_a_damaged_blob(plain, splice):
    assert_right_or_refused(spliced(cache_blob(plain.folder), splice), plain.check)


@pytest.fixture(scope="module")
def blobs(hosted, replacing):
    """For OpenCL, they hold the built programs too."""
    found = {}
    for subject in (hosted, replacing):
        with load(subject.folder) as model:
            subject.check(model)
            found[subject] = model.cache_blob()
    return found


@pytest.mark.parametrize("name", FILES)
@given(splice=SPLICES)
def test_a_damaged_file_with_a_host_program_or_a_state(hosted, replacing, name, splice):
    for subject in (hosted, replacing):
        damage_a_file(subject, name, splice)


@given(splice=SPLICES)
def test_a_damaged_blob_with_a_host_program_or_a_state(blobs, splice):
    for subject, blob in blobs.items():
        assert_right_or_refused(spliced(blob, splice), subject.check)


def test_a_manifest_that_nests_without_end(tmp_path):
    (tmp_path / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(PackageError, match=r"manifest\.json is damaged"):
        load(tmp_path)


def refused_unless(is_valid):
    return contextlib.nullcontext() if is_valid else pytest.raises(PackageError)


def floats(shapes):
    return arrays(np.float32, shapes, elements=WHOLE_NUMBERS)


ANY_SHAPE = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5)
VECTORS = floats(st.integers(0, LONGEST + 1)) | floats(st.integers(1, LONGEST)) | floats(ANY_SHAPE)
FLOORS = st.sampled_from([-np.inf, -1, 0, 2**-6, 2**-5, 0.5, 1, 4, np.inf, np.nan]).map(np.float32)


@pytest.fixture(scope="module")
def hosted_model(hosted):
    with load(hosted.folder) as model:
        yield model


@given(runs=st.lists(st.tuples(VECTORS, FLOORS), min_size=1, max_size=4))
def test_a_host_program_on_any_data(hosted_model, runs):
    for x, floor in runs:
        expected = hosted_outputs(x, floor)
        with refused_unless(expected):
            assert_equal(hosted_model.run({"x": x, "floor": floor}), expected)


def calls(batch):
    """Most of them agree on this batch, so that a state has time to grow."""

    def matrices(lengths):
        return floats(st.tuples(st.sampled_from([batch] * 6 + [0, 1, MOST_BATCH + 1]), lengths))

    logs, totals = matrices(st.integers(0, MOST_PAST + MOST_NEW + 1)), matrices(st.sampled_from([1, 1, 1, 0, 2]))
    relaid = [np.asfortranarray, lambda x: x[:, ::-1], lambda x: x.astype(">f4"), lambda x: x.astype("f8")]
    no_arrays = st.sampled_from([None, "text", 3, [[1, 2], [3]], {}, object()])
    anything = floats(ANY_SHAPE) | no_arrays | st.builds(lambda change, x: change(x), st.sampled_from(relaid), logs)
    states = st.one_of(
        st.fixed_dictionaries({"log": logs}, optional={"total": totals}),
        st.dictionaries(st.sampled_from(["log", "total", "x", "", 0, None]), anything, max_size=2),
        anything,
    )
    odd_keeps = [-1, 2**31, 2**32 + 1, 2**63 - 1, 2**63, 2**64, 1.0, np.nan, "1", None, [1], np.int8(2), np.uint64(1)]
    places = st.integers(-2, 1) | st.integers(-12, 12) | st.sampled_from([2**32, 2**63 - 1, -(2**63)])
    return st.one_of(
        st.tuples(st.just("run"), matrices(st.integers(1, MOST_NEW)), st.integers(-1, 0)),
        st.tuples(st.just("run"), matrices(st.integers(0, MOST_NEW + 1)) | floats(ANY_SHAPE), places),
        st.tuples(st.just("reset"), st.integers(0, MOST_PAST + MOST_NEW + 1) | st.sampled_from(odd_keeps)),
        st.tuples(st.just("set_state"), states),
    )


SESSIONS = st.one_of([st.lists(calls(batch), min_size=3, max_size=12) for batch in range(1, MOST_BATCH + 1)])


@pytest.fixture(scope="module")
def stateful_models(appending, replacing):
    with load(appending.folder) as first, load(replacing.folder) as second:
        yield first, second


@given(session=SESSIONS)
def test_any_calls_on_a_state(stateful_models, session):
    """A call that is refused leaves the state as it was."""
    for model in stateful_models:
        model.reset()
        oracle = StateOracle(model.state)
        for method, *arguments in session:
            expected = getattr(oracle, method)(*arguments)
            with refused_unless(expected):
                if method == "run":
                    x, at = arguments
                    assert_equal(model.run({"x": x, "at": np.int64([at])}), expected)
                else:
                    getattr(model, method)(*arguments)
            assert_equal(model.get_state(), oracle.state)
