"""The benchmarks' own logic. No test here judges a time."""

import numpy as np
import pytest
import toy_programs as toy

from benchmarks import cores, engines, light, merges, scaling
from benchmarks.inputs import images
from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.package import write_package
from sketchfuse.compiler.frontends.sf import parse_sf


def test_a_light_model_gets_a_batch_and_weights_that_let_the_input_through(tmp_path):
    light.write("squeezenet", tmp_path / "model.onnx", batch=2)
    ((first, second),) = engines.reference(tmp_path / "model.onnx", {"data_0": images((2, 3, 224, 224), 0)}).values()
    assert first.max() < 0.5
    assert engines.relative_error({"y": first}, {"y": second}) > 0.02


def test_a_nan_is_never_a_small_error():
    right = {"a": np.ones(2), "b": np.ones(2)}
    assert engines.relative_error({"a": np.ones(2), "b": np.array([1, np.nan])}, right) == np.inf


def test_both_sides_of_each_candidate_merge_are_measured():
    graph, target = parse_sf("model m(x: f32[64]) -> (y) { a = exp(x); b = tanh(a); y = sigmoid(b) }"), cpu_target()
    found = merges.candidates(graph, target)
    assert {item.names for item in found} == {("a", "b"), ("b", "y"), ("a", "b", "y")}
    batch = merges.disjoint_batches(found)[0]
    ((item, fused, unfused),) = merges.measure(graph, target, {"x": np.ones(64, np.float32)}, batch, 1, rounds=2)
    assert (item, len(fused), len(unfused)) == (found[0], 2, 2)


def test_cores_are_idle_in_a_launchs_last_wave():
    assert cores.busy([cores.Launch("even", 1.0, 32)], 16) == 1
    assert cores.busy([cores.Launch("one over", 1.0, 17)], 16) == pytest.approx(17 / 32)
    launches = [cores.Launch("wide", 16.0, 16), cores.Launch("serial", 1.0, 1), cores.Launch("empty", 0.0, 0)]
    assert cores.busy(launches, 16) == pytest.approx(17 / 32)


def test_cores_measures_every_launch(tmp_path):
    write_package(toy.cpu_program(5), tmp_path)
    launches = cores.measure(tmp_path, toy.inputs(5), runs=3)
    assert [(launch.kernel.split()[0], launch.tasks) for launch in launches] == [("scale", 5), ("gather", toy.WIDTH)]
    assert all(launch.seconds > 0 for launch in launches)


def test_scaling_times_each_stage():
    nodes, kernels, seconds = scaling.measure("chain", 5)
    assert (nodes, kernels, list(seconds)) == (5, 1, list(scaling.STAGES))
    assert min(seconds.values()) > 0
