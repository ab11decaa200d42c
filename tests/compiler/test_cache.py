"""The disk cache: what its keys cover, and that damage, eviction and other processes only cause misses."""

import json
import multiprocessing
import os

import numpy as np
import pytest

from sketchfuse.compiler import compile
from sketchfuse.compiler.driver import cache
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.runtime import load
from sketchfuse.runtime.manifest import GENERATOR, MANIFEST

TEXT = "model m(x: f32[32]) -> (y) { w = weight f32[32]; y = x * w }"


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/sketchfuse/packages"


def provide(key, folder):
    """Whether the cache had the package. Either way the folder must hold the right one."""

    def write(package):
        (package / MANIFEST).write_text(json.dumps({"generator": GENERATOR, "files": ["runner"]}))
        (package / "runner").write_text(key * 1000)
        (package / "runner").chmod(0o755)

    hit = cache.provide(key, folder, write)
    assert sorted(path.name for path in folder.iterdir()) == [MANIFEST, "runner"]
    assert (folder / "runner").read_text() == key * 1000
    assert os.access(folder / "runner", os.X_OK)
    return hit


def test_the_key_covers_the_graph_weights_settings_plug_ins_and_compiler(tmp_path, monkeypatch):
    def key(text=TEXT, last=1, settings="cpu", plugin="pass"):
        (tmp_path / "plugin.py").write_text(plugin)
        graph = parse_sf(text, weights={"w": np.array([1] * 31 + [last], np.float32)})
        return cache.fingerprint([graph], settings, [tmp_path / "plugin.py"])

    assert key() == key()
    keys = {key(), key(text=TEXT.replace("*", "+")), key(last=2), key(settings="opencl"), key(plugin="x = 1")}
    monkeypatch.setattr(cache, "_compiler_digest", lambda: "another compiler")
    assert len({*keys, key()}) == 6


def test_the_second_request_is_a_hit(entries, tmp_path):
    assert [provide(key, tmp_path / "out") for key in "abab"] == [False, False, True, True]


def test_damage_is_a_miss_and_is_repaired(entries, tmp_path):
    provide("a", tmp_path / "out")
    intact = (entries / "a").read_bytes()
    for place in range(0, len(intact), 7):
        (entries / "a").write_bytes(intact[:place] + bytes([intact[place] ^ 0x55]) + intact[place + 1 :])
        provide("a", tmp_path / "out")
    (entries / "a").write_bytes(intact[:-30])
    assert [provide("a", tmp_path / "out") for _ in range(2)] == [False, True]


def test_the_least_recently_used_go_first(entries, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, key in enumerate("ab"):
        provide(key, tmp_path / "out")
        os.utime(entries / key, (age, age))
    assert provide("a", tmp_path / "out")
    provide("c", tmp_path / "out")
    assert sorted(path.name for path in entries.iterdir()) == ["a", "c"]


def test_a_failed_build_leaves_nothing(entries, tmp_path):
    with pytest.raises(ZeroDivisionError):
        cache.provide("a", tmp_path / "out", lambda package: (package / "half").write_text(str(1 / 0)))
    assert list(entries.iterdir()) == []
    assert not (tmp_path / "out").exists()


def test_without_a_cache_folder_packages_are_still_built(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert [provide("a", tmp_path / "out") for _ in range(2)] == [False, False]


def churn(folder):
    cache.MOST_ENTRIES = 2
    return sum(provide(key, folder) for key in "aabcdbbca" * 10)


def test_processes_share_the_cache(entries, tmp_path):
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        assert sum(pool.map(churn, [tmp_path / f"out{number}" for number in range(3)])) > 0


LAYERS = """model m(x: f32[4, 32]) -> (y, z) {
  w = weight f32[32, 32]
  y = relu(matmul(x, w))
  z = softmax(transpose(x, order=[1, 0]) * SCALE)
}"""


def compile_layers(folder, weight, scale, **options):
    """Checks the package, and gives its library."""
    (folder / "m.sf").write_text(LAYERS.replace("SCALE", str(scale)))
    w, x = np.full((32, 32), weight, np.float32), np.linspace(0, 1, 128, dtype=np.float32).reshape(4, 32)
    np.savez(folder / "w.npz", w=w)
    with load(compile(folder / "m.sf", folder / "out", weights=folder / "w.npz", **options)) as model:
        outputs = model.run({"x": x})
    np.testing.assert_allclose(outputs["y"], x @ w, rtol=1e-5)
    np.testing.assert_allclose(outputs["z"], np.exp(x.T * scale) / np.exp(x.T * scale).sum(1, keepdims=True), rtol=1e-5)
    return (folder / "out/libmodel.so").read_bytes()


def test_only_the_kernels_that_change_are_built_again(entries, tmp_path):
    def kernels_after(weight, scale):
        compile_layers(tmp_path, weight, scale)
        return len(list((entries.parent / "kernels").iterdir()))

    assert [kernels_after(1, 2), kernels_after(3, 2), kernels_after(3, 5)] == [2, 2, 3]


def test_the_number_of_workers_does_not_change_the_package(tmp_path, monkeypatch):
    together = compile_layers(tmp_path, 1, 2, no_cache=True)
    monkeypatch.setattr("sketchfuse.compiler.driver.kernels.MOST_WORKERS", 1)
    assert compile_layers(tmp_path, 1, 2, no_cache=True) == together
