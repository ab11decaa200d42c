"""What users stored under format 1 must open for ever. The code here follows docs/packages.md, not the writer.

Plans are pinned in compiler/test_workbench.py, tuning logs in compiler/test_tuning_command.py, and seeded weights in
compiler/test_sf_language.py.
"""

import json
import platform
import shutil
import struct
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from c_tools import need, run
from command_line import sketchfuse, written
from onnx_models import random

from sketchfuse.compiler import compile
from sketchfuse.compiler.frontends.sf import read_sf
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import PackageError, cache_blob, load

PINNED = Path(__file__).parent / "format1"
MANIFEST = json.loads((PINNED / "manifest.json").read_text())
WEIGHTS = np.float32([3, -5]).tobytes().ljust(1024, b"\0")


def mix(n):
    n = (n + 1) * 0x9E3779B97F4A7C15 % 2**64
    n = (n ^ n >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    n = (n ^ n >> 27) * 0x94D049BB133111EB % 2**64
    return n ^ n >> 31


def weights_file(block):
    words = [(word + mix(i)) % 2**64 for i, word in enumerate(struct.unpack("<128Q", block))]
    checksum = mix(sum(word % 2**32 * (word >> 32) for word in words) + mix(1))
    return struct.pack("<8s3Q", b"SFWEIGHT", 1, 2048, checksum).ljust(1024, b"\0") + block


def blob_of(folder, id):
    sections = [id.encode(), (folder / "manifest.json").read_bytes(), (folder / "libold.so").read_bytes(), b""]
    digest = sha256(b"".join(sections)).digest()
    sections.append((folder / "old.weights").read_bytes())
    return b"".join((b"SFBLOB\r\n", struct.pack("<Q32s5Q", 1, digest, *map(len, sections)), *sections))


def outline(entry):
    """The keys and the kinds of their values."""
    if isinstance(entry, dict):
        return {key: outline(each) for key, each in entry.items()}
    return list(map(outline, entry)) if isinstance(entry, list) else type(entry)


def test_an_old_package_and_its_blob_load(tmp_path):
    need("cc")
    run("cc", "-shared", "-fPIC", PINNED / "library.c", "-o", tmp_path / "libold.so")
    library = MANIFEST["library"] | {"sha256": sha256((tmp_path / "libold.so").read_bytes()).hexdigest()}
    manifest = MANIFEST | {"architecture": platform.machine(), "library": library}
    del manifest["id"]
    manifest["id"] = sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "old.weights").write_bytes(weights_file(WEIGHTS))
    for package in (tmp_path, blob_of(tmp_path, "an id")):
        with load(package, threads=3) as model:
            assert model.run({"x": np.float32([2, 4])})["y"].tolist() == [6, -20]
            (kernel,) = model.profile({"x": np.float32([2, 4])})
            assert (model.threads, kernel.seconds, kernel.tasks) == (3, 0.25, None)
            with pytest.raises(PackageError, match=r"it takes x\[2\]"):
                model.run({"x": np.float32([1])})
    assert "y f32[2]" in sketchfuse("run", tmp_path).out
    assert " - " in sketchfuse("bench", tmp_path, "--profile", "--rounds", "1").out


def test_a_new_package_has_the_same_form(tmp_path):
    text = 'metadata author = "nobody"\nmodel m(x: f32[2]) -> (y) { w = constant f32[2] [3, -5]; y = x * w }'
    folder = compile(written(tmp_path / "m.sf", text), tmp_path / "package", name="old")
    manifest = json.loads((folder / "manifest.json").read_text())
    assert outline(manifest) == outline(MANIFEST)
    assert (manifest["format"], manifest["files"]) == (1, MANIFEST["files"])
    assert (folder / "old.weights").read_bytes() == weights_file(WEIGHTS)
    assert cache_blob(folder, "an id") == blob_of(folder, "an id")


@pytest.mark.parametrize("as_windows_saves_it", [False, True])
def test_the_language_keeps_its_meaning(tmp_path, as_windows_saves_it):
    path = Path(shutil.copy(PINNED / "model.sf", tmp_path))
    if as_windows_saves_it:
        path.write_text(path.read_text("utf-8").replace("  ", "\t").rstrip(), "utf-8-sig", newline="\r\n")
    weights = {"h.0.w": random(4, 3), "h.1.w": random(5, 4), "h.w": random(2, 5)}
    np.savez(tmp_path / "model.npz", **weights)
    graph, x = read_sf(path), random(3, 3)
    outputs = interpret(graph, {"in:0": x, "k": np.int32([5, 0])})

    raw = np.maximum(np.maximum(x @ weights["h.0.w"].T, 0) @ weights["h.1.w"].T, 0) @ weights["h.w"].T
    m = np.array([[1, 2.5], [-0.3, 0.5]])
    assert (list(outputs), graph.metadata) == (["out:0", "raw", "picked"], {"author": 'né "nobody"'})
    np.testing.assert_allclose(outputs["raw"], raw, atol=1e-5)
    np.testing.assert_allclose(outputs["out:0"], np.minimum(-(-np.tanh(raw) @ m + 4) @ m / 2 + 4, 6.5), atol=1e-5)
    assert outputs["picked"].tolist() == [9, 7]


def test_an_old_plugin_works(tmp_path):
    source = written(tmp_path / "m.sf", "model m(x: f32[2, 3, 21]) -> (y) { y = tanh(exp(x * x)) + x }")
    flags = ("--plugin", PINNED / "plugin.py", "--fusion", "old")
    report = sketchfuse("explain", source, "--json", *flags).json
    assert [each["schedule"] for each in report["sketches"]] == ["old", "old"]
    assert [each["rule"] for each in report["unfused"]] == ["old"]
    assert "Agrees" in sketchfuse("verify", source, *flags).out
