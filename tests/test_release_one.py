"""Release 1's own code, taken from the repository's history, stores its files; today's opens them."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from command_line import refusal, sketchfuse, written
from onnx_models import random

from benchmarks.checkouts import RELEASE_ONE, Checkout, has_revision
from sketchfuse.compiler import compile
from sketchfuse.compiler.frontends.sf import read_sf
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import load

PINNED = Path(__file__).parent / "format1"
RETIRED = {"cpu": {"depth_first", "attention"}, "opencl": {"chain", "attention"}}


@pytest.fixture(scope="module")
def stored(tmp_path_factory, target):
    if not has_revision(RELEASE_ONE):
        pytest.xfail("this copy has no git history; test_formats.py pins the formats without it")
    folder = tmp_path_factory.mktemp("stored")
    checkout = Checkout.of(RELEASE_ONE, folder / "code")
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


def sketches(plan):
    return sorted(tomllib.loads(plan.read_text())["sketch"], key=lambda sketch: sketch["components"])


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
    plan = tomllib.loads((stored / "plan.toml").read_text())
    groups = "".join(f"[[sketch]]\ncomponents = {sketch['components']}\n" for sketch in plan["sketch"])
    grouping = written(tmp_path / "grouping.toml", f"format = 1\n{groups}")
    explain = "explain", stored / "model.sf", "--target", target
    logged = sketchfuse(*explain, "--fusion", grouping, "--tuning", stored / "tuning.toml", "--plan", tmp_path / "a")
    sketchfuse(*explain, "--fusion", stored / "plan.toml", "--plan", tmp_path / "b")
    assert "warning" not in logged.err
    assert sketches(tmp_path / "a") == sketches(tmp_path / "b")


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
