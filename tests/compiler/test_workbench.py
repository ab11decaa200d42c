"""Seeing, overruling and measuring the compiler's decisions."""

import csv
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from command_line import refusal, sketchfuse, written

from sketchfuse.codegen.plan.arena import plan_arena
from sketchfuse.compiler import passes
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.workbench.timing import Clocks, ratio_interval
from sketchfuse.runtime.observing import difference

EXAMPLES = Path(__file__).parents[2] / "examples"
NET = """model net(x: f32[1, 5, 9, 7]) -> (y) {
  v = weight f32[6, 5, 3, 3] seeded
  w = weight f32[7, 6] seeded
  c = conv2d(x, v, pad=1)
  s = sigmoid(c)
  m = c * s
  p = m @ w
  y = tanh(p)
}"""
CHAIN = """model chain(x: f32[2, 3, 19]) -> (y) {
  scaled = x * 3
  shifted = scaled + 1
  y = tanh(shifted)
}"""
# The first format of plans must stay readable.
PLAN = """# Plán
format = 1
disable = []

[[sketch]]
components = ["scaled", "shifted"]
schedule = "pointwise"
config = { lanes = 3 }
"""
WRONG_TEMPLATE = """
from dataclasses import dataclass
from sketchfuse.compiler.plugin import Schedule

@dataclass(frozen=True)
class Wrong(Schedule):
    name = "wrong"

    @classmethod
    def candidates(cls, job):
        return [cls()]

    def estimate(self, job):
        return 0.0

    @classmethod
    def suits(cls, job):
        return [node.operator.name for node in job.sketch.nodes] == ["sigmoid"]

    def emit(self, job, new_function):
        function = new_function()
        (operand,), (result,) = job.sketch.inputs, job.sketch.outputs
        with function.code.loop("a", operand.shape[0]) as a, function.code.loop("b", operand.shape[1]) as b:
            function.tensor(result).store((a, b), function.elements.read(operand, (a, b)))

TEMPLATES = [Wrong]
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "net.sf", NET)
    written(tmp_path / "chain.sf", CHAIN)
    return tmp_path


def explained(*arguments):
    return sketchfuse("explain", *arguments, "--json").json


def groups(report):
    return [[component["result"] for component in sketch["components"]] for sketch in report["sketches"]]


def test_explain_gives_each_sketch_and_each_unfused_edge(target):
    report = explained("net.sf", "--target", target, "--disable", "depth-first")
    first, second = report["sketches"]
    assert (first["nodes"], second["nodes"]) == (["c", "s", "m"], ["p", "y"])
    assert [component["memory"] for component in first["components"]] == ["virtual", "virtual", "auxiliary"]
    assert second["bytes"] == 4 * (6 * 9 * 7 + 7 * 6 + 6 * 9 * 6)
    (edge,) = report["unfused"]
    assert (edge["tensor"], edge["producer"], edge["consumer"]) == ("m", first["name"], second["name"])
    table = " ".join(sketchfuse("explain", "net.sf", "--target", target, "--disable", "depth-first").out.split())
    assert edge["reason"] in table


def test_disable_is_named_as_the_reason():
    report = explained("chain.sf", "--disable", "elementwise")
    assert groups(report) == [["scaled"], ["shifted"], ["y"]]
    assert {edge["reason"] for edge in report["unfused"]} == {"--disable elementwise forbids it"}


ATTENTION = """model m(q: f32[4, 400, 16], k: f32[4, 16, 400]) -> (y) {
  s = q @ k
  p = softmax(s)
  y = p @ q
}"""


def test_the_reason_is_that_of_the_merge_which_came_nearest(here):
    written(here / "m.sf", ATTENTION)
    prices = "{1: 1, 2: 1, 3: 9, 4: 4}[len(job.sketch.roots) or 1] + 1e-9 / len(job.sketch.nodes)"
    written(here / "mine.py", f"def COST_MODEL(job, schedule): return {prices}")
    report = explained("m.sf", "--plugin", "mine.py")
    assert [sketch["title"] for sketch in report["sketches"]] == ["matmul", "softmax", "matmul"]
    first, second = report["unfused"]
    assert (first["rule"], second["rule"]) == ("cost", "cost")
    assert first["reason"].startswith("fusing together with 'y' would lose an estimated 1000000.0 us")
    edges = explained("m.sf", "--plugin", "mine.py", "--disable", "attention")["unfused"]
    assert all(edge["reason"].startswith("--disable attention forbids it together with") for edge in edges)
    assert [sketch["title"] for sketch in explained("m.sf")["sketches"]] == ["attention"]


def test_a_plan_keeps_a_concatenation_that_a_kernel_has_taken_in(here):
    written(here / "m.sf", "model m(x: f32[9, 8]) -> (y) { j = concat(exp(x), -x, axis=1); y = tanh(j) }")
    report = explained("m.sf", "--plan", "plan.toml")
    assert ("j" in groups(report)[0], report["concatenations"]) == (True, [])
    assert groups(explained("m.sf", "--fusion", "plan.toml")) == groups(report)


def test_the_ir_is_dumped_after_every_pass(here):
    sketchfuse("explain", "chain.sf", "--dump-ir", "ir", "--disable", "simplify")
    files = sorted((here / "ir").glob("*.sf"))
    names = [file.stem.partition("-")[2] for file in files]
    assert {"input", *passes.REQUIRED, *passes.OPTIONAL} - set(names) == {"simplify"}
    assert all(list(parse_sf(file.read_text()).outputs) == ["y"] for file in files)


@pytest.mark.parametrize("options", [[], ["--fusion", "none"], ["--fusion", "acl"], ["--disable", "fold-scales"]])
def test_a_written_plan_gives_the_same_sketches(target, options):
    model = [EXAMPLES / "demo.sf", "--target", target]
    original = explained(*model, *options, "--plan", "plan.toml")
    again = explained(*model, "--fusion", "plan.toml")
    assert sorted(map(str, groups(again))) == sorted(map(str, groups(original)))
    assert sorted(str(sketch["config"]) for sketch in again["sketches"]) == sorted(
        str(sketch["config"]) for sketch in original["sketches"]
    )


def test_any_name_survives_a_plan(here):
    name = '"a\\"\\\\\\n\\u007f\U0001f600]]"'
    written(here / "m.sf", f"model m(x: f32[3]) -> (y) {{ {name} = x * 3; y = tanh({name}) }}")
    assert groups(explained("m.sf", "--plan", "plan.toml")) == groups(explained("m.sf", "--fusion", "plan.toml"))


@pytest.mark.parametrize("text", [PLAN, "\ufeff" + PLAN.replace("\n", "\r\n"), PLAN.replace(" = ", "\t=\t").strip()])
def test_an_edited_plan_is_obeyed(here, text):
    (here / "My Plan.TOML").write_bytes(text.encode())
    report = explained("chain.sf", "--fusion", "My Plan.TOML")
    assert groups(report) == [["scaled", "shifted"], ["y"]]
    assert report["sketches"][0]["config"]["lanes"] == 3
    assert report["unfused"][0]["rule"] == "policy"


def test_editing_a_plan_changes_the_package(here):
    for lanes in (3, 5):
        written(here / "plan.toml", PLAN.replace("lanes = 3", f"lanes = {lanes}"))
        sketchfuse("compile", "chain.sf", "--fusion", "plan.toml", "-o", "package")
        assert f"lanes={lanes}" in (here / "package/manifest.json").read_text()
    sketchfuse("verify", "chain.sf", "--fusion", "plan.toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"shifted"]', '"y"]', "sketch 1 (from 'scaled') breaks the rule"),
        ('"shifted"]', '"shiftd"]', "did you mean 'shifted'"),
        ("lanes = 3", "lanes = 0", "lanes must be from 1 to"),
        ("lanes = 3", "lanes = true", "lanes must be a whole number"),
        ("lanes = 3", "width = 3", "unknown key 'width'"),
        ('"pointwise"', '"rows"', "no template 'rows' builds this sketch"),
        ('schedule = "pointwise"', "", "a config belongs to a schedule"),
        ("format = 2", "format = 3", "has format 3"),
        ("format = 2", "", "no line `format = 2`"),
        ("disable = []", 'disable = ["elementwise"]', "breaks the rule 'disabled'"),
        ("disable = []", 'disable = ["all"]', "disable has 'all'"),
        ("disable = []", '[[sketch]]\ncomponents = ["scaled"]', "'scaled' is in sketch 1 too"),
        ("[[sketch]]", "[[sketch]", "line 5"),
    ],
)
def test_a_wrong_plan_is_refused_with_the_place_and_the_rule(here, old, new, message):
    written(here / "plan.toml", PLAN.replace("format = 1", "format = 2").replace(old, new))
    error = refusal("explain", "chain.sf", "--fusion", "plan.toml")
    assert "plan.toml" in error
    assert message in error


def test_the_example_policy_chooses_under_its_own_rule():
    options = "--plugin", EXAMPLES / "plugins/largest_first.py", "--fusion", "largest-first"
    written(Path("long.sf"), "model m(x: f32[9]) -> (y) { y = x; for i in range(12) { y = tanh(y) } }")
    report = explained("long.sf", *options)
    assert list(map(len, groups(report))) == [10, 2]
    assert [edge["rule"] for edge in report["unfused"]] == ["ten"]


def test_the_example_template_builds_right_kernels():
    options = "chain.sf", "--plugin", EXAMPLES / "plugins/slices.py"
    assert [sketch["schedule"] for sketch in explained(*options)["sketches"]] == ["slices"]
    sketchfuse("verify", *options)


def test_plugins_supply_rules_and_cost_models(here):
    rule = "RULES = [lambda sketch: Verdict('pairs', 'two at most') if len(sketch.nodes) > 2 else Verdict()]"
    written(here / "mine.py", f"from sketchfuse.compiler.plugin import Verdict\n{rule}")
    assert [edge["rule"] for edge in explained("chain.sf", "--plugin", "mine")["unfused"]] == ["pairs"]
    written(here / "mine.py", "def COST_MODEL(job, schedule): return len(job.sketch.nodes) ** 2")
    report = explained("chain.sf", "--plugin", "mine.py")
    assert ([edge["rule"] for edge in report["unfused"]], report["estimated_seconds"]) == (["cost", "cost"], 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "neither a .py file nor a module"),
        ("x = 1", "defines none of"),
        ("RULES = print", "RULES must be a list of functions"),
        ("def (", "SyntaxError"),
        ("\nimport no_such_module", "mine.py:2: ModuleNotFoundError"),
        ("\n\nRULES = [lambda sketch: 1 / 0]", "mine.py:3: ZeroDivisionError"),
        ("RULES = [lambda sketch: False]", "must return a Verdict"),
        ("COST_MODEL = lambda job, schedule: None", "must return seconds"),
    ],
)
def test_a_faulty_plugin_is_the_users_to_mend(here, text, message):
    if text is not None:
        written(here / "mine.py", text)
    assert message in refusal("explain", "chain.sf", "--plugin", "mine.py")


def test_a_plugin_that_is_missing_is_told_from_one_whose_import_is(here):
    assert "neither a .py file nor a module" in refusal("explain", "chain.sf", "--plugin", "./gone.py")
    written(here / "absent_rules.py", "import absent")
    assert "absent_rules.py:1: ModuleNotFoundError" in refusal("explain", "chain.sf", "--plugin", "absent_rules.py")


@pytest.fixture
def wide_range(here):
    """A model whose package gets a second, narrower variant for small images."""
    body = "w = weight f32[2, 2, 1, 1] seeded; y = conv2d(conv2d(x, w), w)"
    path = written(here / "m.sf", f"dim S = 8..256\nmodel m(x: f32[1, 2, S, S]) -> (y) {{ {body} }}")
    return path, "--fusion", "none"


def test_verify_seeds_the_inputs_that_run_did(wide_range):
    sketchfuse("run", *wide_range, "-o", "out.npz")
    sketchfuse("verify", *wide_range, "--expect", "out.npz")


def test_a_profile_is_shown_beside_the_variant_that_ran(wide_range):
    np.save("x.npy", np.ones((1, 2, 8, 8), np.float32))
    whole = sketchfuse("explain", *wide_range, "--profile", "--json").json
    small = sketchfuse("explain", *wide_range, "--profile", "--input", "x.npy", "--json")
    assert small.json["workspace_bytes"] < whole["workspace_bytes"]
    assert "the variant that takes these inputs" in small.err


def test_ablate_describes_the_variant_that_it_timed(here, wide_range):
    sketchfuse("ablate", *wide_range, "--variant=--no-cache", "--rounds", "1", "-o", "table.csv")
    row = next(csv.DictReader((here / "table.csv").read_text().splitlines()))
    assert int(row["workspace_bytes"]) == sketchfuse("explain", *wide_range, "--json").json["workspace_bytes"]


def test_verify_tries_every_variant(here, target):
    written(here / "m.sf", CHAIN.replace("[2,", "[N,"))
    out = sketchfuse("verify", "m.sf", "--dim", "N=1,3", "--target", target).out
    assert "y f32[1, 3, 19]: ok" in out
    assert "y f32[3, 3, 19]: ok" in out


def test_verify_names_the_first_wrong_kernel_and_reproduces_it(here):
    body = "w = weight f32[7, 6] seeded; p = x @ w; a = tanh(p); bad = sigmoid(a); y = exp(bad)"
    written(here / "m.sf", f"dim N = 1..8\nmodel m(x: f32[N, 7]) -> (y) {{ {body} }}")
    plugin = "--plugin", written(here / "wrong.py", WRONG_TEMPLATE)
    out = sketchfuse("verify", "m.sf", "--fusion", "none", *plugin, "--reproducer", "my bug.sf", status=1).out
    assert re.search(r"first kernel that differs is wrong_\d+.*\nIt covers bad\.", out)
    assert [node.operator.name for node in parse_sf((here / "my bug.sf").read_text()).nodes] == ["sigmoid"]
    command = shlex.split(out.splitlines()[-1])[1:]
    sketchfuse(*command, *plugin, "--reproducer", "again.sf", status=1)
    sketchfuse(*command)


def test_verify_names_a_wrong_pass(monkeypatch, target):
    monkeypatch.setitem(passes.OPTIONAL, "simplify", lambda graph: parse_sf(CHAIN.replace("* 3", "* 4")))
    out = sketchfuse("verify", "chain.sf", "--no-cache", "--fusion", "none", "--target", target, status=1).out
    assert "the pass 'simplify' changes the result" in out


def test_verify_tells_a_wrong_memory_plan(here, monkeypatch):
    def overlapping(uses):
        offsets, size = plan_arena(uses)
        return dict.fromkeys(offsets, 0), size

    monkeypatch.setattr("sketchfuse.codegen.plan.planner.plan_arena", overlapping)
    written(here / "m.sf", "model m(x: f32[64]) -> (y) { y = exp(x) - tanh(x) }")
    assert "memory plan" in sketchfuse("verify", "m.sf", "--no-cache", "--fusion", "none", status=1).out


def test_verify_against_given_outputs(here):
    sketchfuse("compile", "chain.sf", "-o", "package")
    sketchfuse("run", "package", "-o", "y.npy")
    np.save("off.npy", np.load("y.npy") * 1.01)
    sketchfuse("verify", "package", "--expect", "y.npy")
    assert "MISMATCH" in sketchfuse("verify", "package", "--expect", "off.npy", status=1).out
    sketchfuse("verify", "package", "--expect", "off.npy", "--tolerance", "0.02")
    assert "The interpreter agrees" in sketchfuse("verify", "chain.sf", "--expect", "off.npy", status=1).out
    assert "holds no graph" in refusal("verify", "package")


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3e300, 4.5e300], [3e300, 4e300], 0.1),
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, 0.0], 0),
        ([np.nan, 1.0], [1.0, 1.0], np.inf),
        ([-np.inf], [np.inf], np.inf),
        ([1 << 60], [(1 << 60) + 1], np.inf),
        ([1.0], [[1.0]], np.inf),
        ([], [], 0),
    ],
)
def test_difference(actual, expected, error):
    assert difference(np.array(actual), np.array(expected)) == pytest.approx(error)


def test_ablate_writes_a_row_for_each_variant(here):
    variants = "--variant", "--fusion none", "--variant", "--disable attention"
    sketchfuse("ablate", "chain.sf", *variants, "--rounds", "1", "--threads", "1", "-o", "table.csv")
    rows = list(csv.DictReader((here / "table.csv").read_text().splitlines()))
    assert [(row["variant"], row["kernels"], row["same_package_as"]) for row in rows] == [
        ("baseline", "1", ""),
        ("--fusion none", "3", ""),
        ("--disable attention", "1", "baseline"),
    ]
    assert all(float(row["lower_quartile_ms"]) <= float(row["median_ms"]) for row in rows)
    assert all("apache-tvm" in row["versions"] and float(row["difference"]) < 1e-5 for row in rows)
    assert "must be options of `compile`" in refusal("ablate", "chain.sf", "--variant", "--fusoin none")


def test_ablate_gives_intervals_and_samples_and_warns_of_other_work(here, monkeypatch):
    clocks = iter([Clocks(0, 0), Clocks(10, 5 * len(os.sched_getaffinity(0)))])
    monkeypatch.setattr(Clocks, "now", lambda: next(clocks))
    options = "--variant", "--fusion none", "--rounds", "2", "--threads", "1"
    result = sketchfuse("ablate", "chain.sf", *options, "-o", "table.csv", "--samples", "calls.csv")
    assert "other work took 50% of the CPUs" in result.err
    rows, calls = (list(csv.DictReader((here / name).read_text().splitlines())) for name in ("table.csv", "calls.csv"))
    for row in rows:
        own = [call for call in calls if call["variant"] == row["variant"]]
        assert (len(own), {call["round"] for call in own}) == (int(row["calls"]), {"1", "2"})
        assert np.median([float(call["seconds"]) for call in own]) * 1e3 == pytest.approx(
            float(row["median_ms"]), abs=1e-4
        )
        assert float(row["relative_time_low"]) <= float(row["relative_time"]) <= float(row["relative_time_high"])


@pytest.mark.parametrize("rounds", [3, 12])
def test_the_interval_holds_the_true_ratio_nineteen_times_in_twenty(rounds):
    generator = np.random.default_rng(rounds)

    def holds():
        drift = generator.normal(0, 0.02, (rounds, 1))
        noise = drift + generator.normal(0, 0.05, (2, rounds, 1)) + generator.normal(0, 0.05, (2, rounds, 7))
        low, high = ratio_interval((1.5 * np.exp(noise[0])).tolist(), np.exp(noise[1]).tolist())
        return low <= 1.5 <= high

    assert 0.92 <= np.mean([holds() for _ in range(600)]) <= 0.98
