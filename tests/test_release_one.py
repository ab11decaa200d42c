"""Release 1, taken from the repository's history: today's code opens what it stores, and serves its C callers.

The examples in its manual run in test_docs.py and test_tutorial.py.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toy_programs as toy
from c_tools import LIBRARIES, need, run
from command_line import refusal, sketchfuse, written
from onnx_models import random
from plan_files import sketches, without_schedules

from benchmarks.checkouts import Checkout
from sketchfuse.codegen.package import write_package
from sketchfuse.compiler import compile
from sketchfuse.compiler.frontends.sf import read_sf
from sketchfuse.ir import index
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import load

pytestmark = pytest.mark.long

PINNED = Path(__file__).parent / "format1"
RETIRED = {"cpu": {"depth_first", "attention"}, "opencl": {"chain", "attention"}}


@pytest.fixture(scope="module")
def stored(tmp_path_factory, release_one, target):
    folder = tmp_path_factory.mktemp("stored")
    checkout = Checkout.of(release_one, folder / "code")
    command = [sys.executable, PINNED / "store.py", PINNED / "network.sf", folder, target]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout.folder)}, check=True)
    return folder


def assert_computes_the_network(package):
    graph = read_sf(PINNED / "network.sf")
    inputs = {value.name: random(*value.shape) + number for number, value in enumerate(graph.inputs)}
    with load(package) as model:
        actual = model.run(inputs)
        assert all(kernel.seconds >= 0 for kernel in model.profile(inputs))
    for name, expected in interpret(graph, inputs).items():
        assert np.linalg.norm(actual[name] - expected) <= 2e-5 * np.linalg.norm(expected), name


def test_its_package_and_blob_run(stored):
    assert_computes_the_network(stored / "package")
    assert_computes_the_network((stored / "blob").read_bytes())


def test_its_model_and_plan_give_the_same_kernels(stored, target, tmp_path):
    old = sketches(stored / "plan.toml")
    assert RETIRED[target] <= {sketch["schedule"] for sketch in old}
    flags = "--target", target, "--fusion", stored / "plan.toml"
    assert "warning" not in sketchfuse("explain", stored / "model.sf", *flags, "--plan", tmp_path / "new.toml").err
    for before, after in zip(old, sketches(tmp_path / "new.toml"), strict=True):
        assert after["components"] == before["components"]
        if after["schedule"] != "pipeline":
            assert (after["schedule"], after["config"] | before["config"]) == (before["schedule"], after["config"])
    assert_computes_the_network(
        compile(stored / "model.sf", tmp_path / "p", target=target, fusion=stored / "plan.toml")
    )


def test_its_tuning_log_gives_the_configs_of_its_plan(stored, target, tmp_path):
    grouping = without_schedules(stored / "plan.toml", tmp_path / "grouping.toml")
    explain = "explain", stored / "model.sf", "--target", target
    logged = sketchfuse(*explain, "--fusion", grouping, "--tuning", stored / "tuning.toml", "--plan", tmp_path / "a")
    sketchfuse(*explain, "--fusion", stored / "plan.toml", "--plan", tmp_path / "b")
    assert "warning" not in logged.err
    assert sketches(tmp_path / "a") == sketches(tmp_path / "b")


def test_a_program_built_with_its_header_runs_on_todays_library(stored, target, tmp_path):
    need("cc")
    old, new = stored / "package", compile(stored / "model.sf", tmp_path / "package", target=target)
    run("cc", old / "example.c", f"-L{old}", "-lmodel", "-o", tmp_path / "caller")
    before, after = (run(tmp_path / "caller", cwd=folder, LD_LIBRARY_PATH=str(folder)) for folder in (old, new))
    assert "heads: 12288 elements" in after
    assert after == before


def test_its_c_callers_pass_their_own_checks(release_one, target, tmp_path):
    need("gcc")
    rows, callers = index.symbol("rows", 1, 40), release_one / "tests/runtime/callers"
    write_package(toy.cpu_program(rows) if target == "cpu" else toy.opencl_program(rows, images=True), tmp_path)
    # Statuses are promised, and the wording of messages is not.
    text = (callers / f"{target}.c").read_text("utf-8").replace("rows in 1..40", "from 1 to 40")
    flags = "-Wall", "-Wextra", "-Werror", "-DWEIGHTS=" + ",".join(f"{w!r}f" for w in toy.weights().tolist())
    libraries = ("libmodel.a", *LIBRARIES, *["-l:libOpenCL.so.1"] * (target == "opencl"))
    run("gcc", *flags, "-I.", f"-I{callers}", written(tmp_path / "caller.c", text), *libraries, cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path) == ""


GATE = "model m(x: f32[24, 16]) -> (y) { w = weight f32[16, 16] seeded; a = x @ w; b = relu(a); y = b @ w }"


def explained(folder, entry):
    plan = written(folder / "plan.toml", f"format = 1\n[[sketch]]\n{entry}")
    return sketchfuse("explain", written(folder / "m.sf", GATE), "--fusion", plan, "--json")


def test_a_config_with_no_counterpart_keeps_its_grouping_with_a_notice(tmp_path):
    entry = 'components = ["a", "b", "y"]\nschedule = "depth_first"\nconfig = { rows = [6], columns = [16] }'
    result = explained(tmp_path, entry)
    assert [sketch["schedule"] for sketch in result.json["sketches"]] == ["pipeline"]
    assert "keeps its grouping, but not its schedule: depth_first is now pipeline" in result.err


def test_a_component_that_is_gone_gets_a_notice(tmp_path):
    result = explained(tmp_path, 'components = ["a", "b", "y", "div_7"]')
    assert len(result.json["sketches"]) == 1
    assert result.err.startswith("warning")
    assert "no component for 'div_7'" in result.err


def test_a_misspelt_template_is_still_refused(tmp_path):
    plan = written(tmp_path / "plan.toml", 'format = 1\n[[sketch]]\ncomponents = ["a"]\nschedule = "driect"')
    assert "no template 'driect'" in refusal("explain", written(tmp_path / "m.sf", GATE), "--fusion", plan)
