"""What users store with release 2 must open for ever. The files in release2/ are never written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_models
import pytest
from command_line import sketchfuse, written
from plan_files import sketches, without_schedules

from sketchfuse.compiler import compile
from sketchfuse.runtime import load

PINNED = Path(__file__).parent / "release2"
FLAGS = {
    "cpu": ("--arch", "x86-64-v3"),
    "opencl": ("--target", "opencl"),
    "hopper": ("--target", "opencl", "--device-profile", PINNED / "profile.json", "--precision", "f16"),
}


def test_the_language_keeps_its_meaning(tmp_path):
    shifted = "g (float[N] x) => (y) { y = Add(x, ten) }"
    onnx.save(onnx_models.parse(shifted, ten=np.float32(10)), tmp_path / "shifted.onnx")
    inputs = {"x": np.float32([3, -1, 7, 2]), "rows": np.float32([[1, 2], [3, -4], [0.5, 6]])}
    with load(compile(shutil.copy(PINNED / "model.sf", tmp_path), tmp_path / "package")) as model:
        outputs = model.run({**inputs, "count": np.array(3), "flag": np.array(False)})
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "halves": [[1.5, -0.5, 3.5, 1], [0.75, -0.25, 1.75, 0.5], [0.375, -0.125, 0.875, 0.25]],
        "sums": [[0, 0], [3, -4], [4, 8]],
        "picked": [-3, 1, -7, -2],
        "first": [3, -1, 7],
        "sorted": [203, -1, 107, 2],
        "product": [[-1.5, 6], [-7, 58], [0.5, -17]],
        "exact": [[-394], [818], [-1197]],
        "pairs": [[3, -1], [-1, 7], [7, 2]],
        "plus": [13, 9, 17, 12],
    }


def assert_follows(plan, folder, *flags):
    assert "warning" not in sketchfuse("explain", PINNED / "network.sf", *flags, "--plan", folder / "new.toml").err
    for old, new in zip(sketches(plan), sketches(folder / "new.toml"), strict=True):
        assert (new["components"], new["schedule"]) == (old["components"], old["schedule"])
        assert new["config"].items() >= old["config"].items()


@pytest.mark.parametrize("name", FLAGS)
def test_a_plan_and_a_profile_give_the_same_kernels(name, tmp_path):
    plan = PINNED / f"{name}.toml"
    assert_follows(plan, tmp_path, *FLAGS[name], "--fusion", plan)


@pytest.mark.parametrize("name", FLAGS)
def test_a_tuning_log_still_names_its_sketches(name, tmp_path):
    """An entry that matched no sketch would give a warning."""
    plan = PINNED / f"{name}.toml"
    grouping = without_schedules(plan, tmp_path / "grouping.toml")
    assert_follows(plan, tmp_path, *FLAGS[name], "--fusion", grouping, "--tuning", PINNED / f"{name}.tuning")


def test_a_manifest_describes_state_steps_and_loops_in_the_same_words(tmp_path):
    text = """
        dim past = 0..9; dim side = 2..8:2; dim turns = 0..4
        block once(more, x) -> (again, x, x) { again = not(more) }
        model m(x: f32[side], log: f32[past]) -> (rows, longer) {
          yes = constant bool[] true
          more, last, rows = loop(yes, x, body=once, carried=2, conditional=true, turns=turns)
          longer = concat(log, x, axis=0)
        }"""
    package = compile(written(tmp_path / "m.sf", text), tmp_path / "package", state="longer=log")
    manifest, pinned = (json.loads((folder / "manifest.json").read_text("utf-8")) for folder in (package, PINNED))
    variants, pinned_variants = manifest["variants"], pinned.pop("variants")
    assert manifest.items() >= pinned.items()
    assert variants[-1].items() >= pinned_variants[-1].items()
