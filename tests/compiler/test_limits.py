"""Models that ask for too much are refused, or left for run time, under a cap on memory and time."""

import re
import resource
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import attempt, written
from onnx_models import parse

from sketchfuse.compiler import Context
from sketchfuse.compiler.frontends.onnx import limits as onnx_limits
from sketchfuse.compiler.frontends.sf import expansion, parse_sf
from sketchfuse.compiler.frontends.sf import limits as sf_limits
from sketchfuse.compiler.passes import constants
from sketchfuse.compiler.system import limits
from sketchfuse.compiler.system.forking import in_child
from sketchfuse.ir import UserError
from sketchfuse.ir.interpreter import interpret

COMPILE = ("compile", "-o", "package")
OUTER = "model m(x: f32[400000, 1], z: f32[1, 400000]) -> (y) { %s }"


def capped(command, path, *flags):
    """The command's result, with 2 GiB more than this process has, and a minute."""

    def work():
        cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (2 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        return attempt(command, path, *flags)

    return in_child(work, patience=60)


def doubling(statement):
    blocks = (f"block b{n + 1}(x) -> y {{ y = x; {statement.replace('inner', f'b{n}')} }}" for n in range(40))
    return "\n".join(("block b0(x) -> y { y = relu(x) }", *blocks, "model m(x: f32[4]) -> (y) { y = b40(x) }"))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    import sketchfuse.codegen.tir.cpu.backend  # noqa: F401  Once, rather than in each child.

    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "command", "words"),
    [
        (doubling("y = inner(inner(y))"), COMPILE, "m.sf:42:29: blocks and loops take the model past 50,000"),
        ("model m(x: f32[1]) -> (x) { for i in range(9999) { for j in range(9999) {} } }", COMPILE, "500,000 steps"),
        (f"model m(x: f32[1]) -> (y) {{ y = {'(' * 10**5}x{')' * 10**5} }}", COMPILE, "100 deep"),
        (f"model m(x: f32[{'1,' * 17}]) -> (x) {{}}", COMPILE, "limit of 16 axes"),
        ("model m(x: f32[1000000, 1000000]) -> (x) {}", COMPILE, "limit of 1 TiB"),
        (OUTER % "w = weight f32[40000, 40000] seeded; y = w", COMPILE, "4 GiB"),
        (OUTER % "c = constant f32[] 1; y = z @ broadcast(c, shape=[400000, 400000])", COMPILE, "storing a constant"),
        ("model m(x: f32[400000, 400000]) -> (y) { y = -x }", ("run",), "seeding the inputs needs 596.0 GiB"),
        (OUTER % "y = x * z", ("run",), "a run, with its inputs, outputs and workspace, needs 596.0 GiB"),
        (OUTER % "y = z @ (x * z)", ("run", "--fusion", "none"), "the workspace alone takes"),
        (OUTER % "y = z @ (x * z)", ("verify",), "interpreting 'y.mul' needs 596.0 GiB"),
    ],
    ids=lambda each: each[-30:] if isinstance(each, str) else each[0],
)
def test_too_much_is_refused(tmp_path, text, command, words):
    result = capped(command[0], written(tmp_path / "m.sf", text).name, *command[1:])
    assert (result.status, words in result.err) == (2, True), result.err
    assert [path.name for path in tmp_path.iterdir()] == ["m.sf"]


def test_a_state_that_does_not_fit_is_named(tmp_path):
    text = "model m(x: f32[1, 64], log: f32[past, 64]) -> (longer) { longer = concat(log, x, axis=0) }"
    flags = "--state", "longer=log", "--dim", "past=0..1000000000"
    assert attempt("compile", written(tmp_path / "m.sf", text), "-o", "package", *flags).status == 0
    result = capped("run", "package")
    assert (result.status, "the state 256000000256 at its largest" in result.err) == (2, True), result.err


def test_a_huge_constant_in_onnx_is_refused():
    onnx.save(parse("g () => (y) { s = Constant<value_ints=[400000, 400000]>()  y = ConstantOfShape(s) }"), "m.onnx")
    result = capped("run", "m.onnx")
    assert (result.status, "596.0 GiB of memory" in result.err) == (2, True), result.err


@pytest.mark.parametrize("statement", ["y = inner(inner(y))", "for i in range(2) { y = inner(y) }"])
def test_doubling_blocks_are_refused_before_any_is_unrolled(statement, monkeypatch):
    monkeypatch.setattr(expansion.Expansion, "run", None)
    with pytest.raises(UserError, match="past 50,000 operators"):
        parse_sf(doubling(statement))


def test_what_never_runs_does_not_count():
    text = doubling("y = inner(inner(y))").replace("y = b40(x)", "for i in range(0) { x = b40(x) }; y = b3(x)")
    assert len(parse_sf(text).nodes) == 8


@pytest.mark.parametrize(
    ("body", "words"),
    [("x = -relu(x)", "past 1,000 operators"), ("for j in range(n) {}", "20,000 steps")],
)
def test_growth_that_depends_on_a_value_is_stopped_as_it_unrolls(monkeypatch, body, words):
    monkeypatch.setattr(sf_limits, "STEPS", 20_000)
    monkeypatch.setattr(sf_limits, "OPERATORS", 1000)
    with pytest.raises(UserError, match=words):
        parse_sf(f"model m(x: f32[1]) -> (x) {{ n = 999; for i in range(n) {{ {body} }} }}")


@pytest.mark.parametrize(
    "loop", ["for i in range(12) { c = concat(c, -c, axis=0) }", "for i in range(400) { c = tanh(c) }"]
)
def test_folding_leaves_for_run_time_what_is_past_its_budget(monkeypatch, loop):
    monkeypatch.setattr(constants, "MOST_FOLDED_BYTES", 4000)
    graph = parse_sf(f"model m() -> (c) {{ c = weight f32[10] seeded; {loop} }}")
    folded = constants.fold_constants(graph)
    assert 0 < len(folded.nodes) < len(graph.nodes)
    assert sum(value.data.nbytes for value in folded.constants) < 4000
    np.testing.assert_array_equal(interpret(folded, {})["c"], interpret(graph, {})["c"])


def test_a_sketch_has_the_same_limits():
    for shape, words in [((1,) * 17, "16 axes"), ((1 << 20, 1 << 20), "1 TiB")]:
        with pytest.raises(UserError, match=words):
            Context().tensor("x", "f32", shape)


def test_the_page_states_the_limits():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text("utf-8")
    counts = (limits.RANK, sf_limits.NESTING, sf_limits.OPERATORS, sf_limits.STEPS)
    stated = [f"{each:,}" for each in (*counts, onnx_limits.MOST_NODES, onnx_limits.DEEPEST_NESTING)]
    stated += [f"{limits.TENSOR_BYTES >> 40} TiB", f"{sf_limits.GENERATED_BYTES >> 30} GiB"]
    stated += [f"{constants.MOST_FOLDED_BYTES >> 30} GiB, and 8 times the model's constants"]
    assert set(stated) <= set(re.findall(r"^\|.*?\|.*?\| (.*?) \|", page, re.M))
