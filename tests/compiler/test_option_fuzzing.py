"""Options, well typed and badly: each is either followed or refused with a message.

For a long run: pytest tests/compiler/test_option_fuzzing.py --hypothesis-profile explore
"""

import contextlib
import operator
import tempfile
import warnings

import numpy as np
import onnx
import pytest
from command_line import attempt, sketchfuse
from fuzzing import scaled
from hypothesis import assume, example, given
from hypothesis import strategies as st
from onnx_models import parse, random

from sketchfuse.compiler.driver.api import make_plan, read_graphs
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.planning import KINDS
from sketchfuse.ir import UserError

MODEL = """g (float[batch, new, 64] x, float[batch, past, 64] cache, float[batch, 64] sum, bool flag, int64 turns)
    => (longer, total, y, places, rows) <int64[1] along = {1}> {
  projected = MatMul(x, w)
  longer = Concat <axis = 1> (cache, projected)
  pooled = ReduceMean <keepdims = 0> (longer, along)
  total = Add(sum, pooled)
  y = If(flag) <then_branch = a () => (p) { p = Softmax(total) }, else_branch = b () => (q) { q = MatMul(total, w) }>
  is_positive = Less(zero, x)
  places = NonZero(is_positive)
  last, rows = Loop(turns, , pooled) <body = c (int64 i, bool go, float[?, ?] h) => (go, n, n) { n = Tanh(h) }>
}"""
NAMES = ("batch", "new", "past", "x", "cache", "sum", "flag", "turns", "longer", "total", "y", "rows", "pooled")
PIECES = (*NAMES, "0", "1", "2", "8", "64", "-1", "1e3", "0.5", "9" * 20, "true", "nan", "int4", "most", "a.npy")
PIECES += ("=", "=", "..", "..", ":", ",", "x", "+", "-", "*", "//", "/", "(", ")", " ", "'", "\n", "é", "٣", "²")
WORKING = {"--dim": ["batch=1", "new=1..4", "past=0..9"], "--data-bound": ["5"], "--state": ["longer=cache"]}
FLAGS = (*WORKING, "--shape", "--constant", "--outputs", "--cores", "--quantize-weights", "--fusion", "--precision")

scraps = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
texts = scraps | st.builds("{}={}".format, st.sampled_from(NAMES), scraps)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("options") / "model.onnx"
    onnx.save(parse(MODEL, w=random(64, 64) / 8, zero=np.float32(0)), path)
    return path


def arguments_of(options):
    return [f"{flag}={value}" for flag, values in options.items() for value in values]


@scaled(150)
@given(st.sampled_from(FLAGS), texts)
def test_text_for_a_flag(model, flag, text):
    others = [value for value in WORKING.get(flag, ()) if value.partition("=")[0] != text.partition("=")[0]]
    result = attempt("explain", model, *arguments_of(WORKING | {flag: [*others, text]}))
    assert result.status in (0, 2), result.err
    assert "Traceback" not in result.err


plain = st.sampled_from([None, True, 0, 1, 3, -1, 2.5, 10**20, np.int64(2), b"x", range(0), range(9, 0, -2), range(9)])
values = st.recursive(
    plain | texts,
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(st.sampled_from([*NAMES, 1, None]), parts, max_size=2),
    max_leaves=4,
)
KEYWORDS = ("dims", "shapes", "constants", "outputs", "data_bound", "state", "cores", "quantize_weights")


@scaled(150)
@given(st.sampled_from(KEYWORDS), values)
def test_a_value_for_a_keyword(model, keyword, value):
    dims = {"batch": 2, "new": range(1, 5), "past": range(10)}
    value = dims | value if keyword == "dims" and isinstance(value, dict) else value
    with contextlib.suppress(UserError), warnings.catch_warnings(action="ignore"):
        options = Options(**{"dims": dims, "data_bound": 5, keyword: value})
        assert all(make_plan(graph, options.targets[0], options).steps for graph in read_graphs(model, options))


def some(*choices):
    return st.lists(st.sampled_from(choices), max_size=2, unique=True)


def one(*choices):
    return st.sampled_from([[choice] if choice else [] for choice in choices])


sizes = st.tuples(
    st.sampled_from(["batch=1", "batch=1,3", "batch=1..3"]),
    st.sampled_from(["new=1", "new=1..4", "new=2..8:3", "new=2*batch"]),
    st.sampled_from(["past=0..9", "past=0..40:4", "past=3..12"]),
)
combinations = st.fixed_dictionaries(
    {
        "--dim": sizes,
        "--data-bound": one("1", "5"),
        "--state": some("longer=cache", "total=sum"),
        "--constant": st.builds(operator.add, one("", "flag=true", "flag=false"), one("", "turns=0", "turns=1")),
        "--outputs": one("", "", "longer,total,y", "total,longer,rows,pooled"),
        "--quantize-weights": one("", "int8", "int4"),
        "--fusion": one("cost", "most", "acl", "none"),
        "--disable": some(*KINDS),
    }
)
PLAIN = {"is_narrow": False, "cores": []}
COMMANDS = (
    "verify",
    "verify --pack-at-load",
    "verify --fast-math --embed-weights",
    "explain --plan plan.toml; verify --fusion plan.toml",
    "explain --profile --html page.html --json --dump-ir dumps",
    "bench --profile --rounds 1",
    "run -o outputs.npz; verify --expect outputs.npz",
    "ablate --variant=--fast-math --rounds 1",
    "tune -o log --trials 1; verify --tuning log",
    "compile -o package --runner",
)


@pytest.mark.long
@scaled(2)
@example(commands=COMMANDS[3], options=WORKING | {"--quantize-weights": ["int8"]}, **PLAIN)
@example(commands=COMMANDS[3], options=WORKING | {"--constant": ["flag=false"], "--fusion": ["none"]}, **PLAIN)
@given(commands=st.sampled_from(COMMANDS), options=combinations, is_narrow=st.booleans(), cores=one("", "1", "64"))
def test_options_together(model, target, commands, options, is_narrow, cores):
    assume("--plan" not in commands or "batch=1,3" not in options["--dim"])  # One size's configs may not suit another.
    narrow = {"cpu": "bf16", "opencl": "f16"}[target]
    machine = {"--target": [target], "--precision": [narrow] * is_narrow, "--cores": cores * (target == "cpu")}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for command, *flags in map(str.split, commands.split(";")):
            sketchfuse(command, model, *arguments_of(options | machine), *flags)
