"""The commands that compile and run, with input as people really have it."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_models
import pytest
from command_line import refusal, sketchfuse, written

from sketchfuse.compiler import compile
from sketchfuse.compiler.driver import api
from sketchfuse.ir import UserError
from sketchfuse.runtime import load

ODD_NAME = "in/put:0=a"
SCALE = f"""model m("{ODD_NAME}": f32[1, 3, 4, 5], k: i32[2]) -> (y, file) {{
  y = "{ODD_NAME}" * 2 + 1
  file = k + k
}}"""
OPEN = "model m(x: f32[N, 5]) -> (y) { y = relu(x) * 3 }"
X = onnx_models.random(1, 3, 4, 5)
K = np.array([3, -4], np.int32)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my modèles")
    sketchfuse("compile", written(folder / "Scale Me.SF", SCALE), "-o", folder / "the package")
    return folder / "the package"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "open.sf", OPEN)
    np.save("k.npy", K)
    return tmp_path


def assert_right(path):
    with np.load(path) as outputs:
        assert list(outputs) == ["y", "file"]
        np.testing.assert_allclose(outputs["y"], X * 2 + 1, atol=1e-6)
        np.testing.assert_array_equal(outputs["file"], [6, -8])


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f4")], ids=["plain", "fortran", "big-endian"])
def test_run_reads_arrays_however_they_are_stored(package, here, array):
    np.save("x=1.npy", array)
    result = sketchfuse("run", package, "--input", f"{ODD_NAME}=x=1.npy", "--input", "k=k.npy", "-o", "out.npz")
    assert_right("out.npz")
    assert "file i32[2]: 6 -8" in result.out
    assert result.err == ""


def test_run_takes_one_archive_and_converts_with_a_notice(package, here):
    np.savez("all.npz", **{"k": K.astype(np.int64), ODD_NAME: X.astype(np.float64)})
    result = sketchfuse("run", package, "--input", "all.npz", "-o", "out.npz")
    assert_right("out.npz")
    assert "from float64 to float32" in result.err
    assert "from int64 to int32" in result.err


def test_run_without_inputs_seeds_them_and_says_so(package):
    first, second = sketchfuse("run", package), sketchfuse("run", package)
    assert "seeded" in first.err
    assert first.out == second.out


@pytest.mark.parametrize(
    ("x", "k", "message"),
    [
        (X.transpose(0, 2, 3, 1), K, "NHWC given for NCHW; use array.transpose(0, 3, 1, 2)"),
        (X[0], K, "lacks the batch axis"),
        (X[..., :4], K, "[1, 3, 4, 5]"),
        (X.astype(np.uint8), K, "is uint8, but the model takes float32"),
        (X.astype(np.float64) * 1e300, K, "cannot hold all of its values"),
        (X, np.array([1 << 40, 0]), "cannot hold all of its values"),
        (X, np.array(["a", "b"]), "not real numbers"),
        (X, np.array([{}, 1], object), "more than plain arrays"),
    ],
)
def test_wrong_arrays_are_refused(package, here, x, k, message):
    np.savez("all.npz", **{ODD_NAME: x, "k": k})
    assert message in refusal("run", package, "--input", "all.npz", "-o", "out.npz")
    assert not (here / "out.npz").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "k=k.npy"], f"missing input '{ODD_NAME}'"),
        (["--input", "z=k.npy"], "there is no input 'z'"),
        (["--input", "k.npy"], "say which input"),
        (["--input", "k=gone.npy"], "cannot read gone.npy"),
        (["--input", "k=open.sf"], "not a .npy or .npz file"),
        (["--input", "k=cut.npy"], "cut.npy is damaged"),
        (["--input", "k=k.npy", "--input", "k=k.npy"], "given twice"),
        (["--fusion", "none"], "--fusion is for compiling"),
        (["--threads", "0"], "threads must be"),
        (["-o", "open.sf"], "the name of a model's file"),
        (["-o", "out.npy"], "name a .npz file"),
    ],
)
def test_wrong_run_options_are_refused(package, here, arguments, message):
    (here / "cut.npy").write_bytes((here / "k.npy").read_bytes()[:-3])
    assert message in refusal("run", package, *arguments)


@pytest.mark.parametrize("text", ["7x5", "7,5", "7X5", "[7, 5]", "(7, 5)", "7\u00d75"])
def test_shapes_may_be_typed_in_several_ways(here, text):
    assert sketchfuse("explain", "open.sf", "--shape", f"x={text}", "--json").json["inputs"] == {"x": "f32[7, 5]"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["open.sf"], "--dim N=1"),
        (["gone.onnx"], "gone.onnx"),
        (["."], "is a folder"),
        (["open.sf", "--shape", "1x5"], "has no name"),
        (["open.sf", "--shape", "x=1xN"], "not whole numbers"),
        (["open.sf", "--shape", "x=-1x5"], "from 0 to"),
        (["open.sf", "--shape", "x=1x5", "--shape", "x=2x5"], "given twice"),
        (["open.sf", "--dim", "M=1"], "no named dimension 'M'"),
        (["open.sf", "--dim", "N=9..2"], "LOW..HIGH"),
        (["open.sf", "--dim", "N=" + ",".join(map(str, range(1, 70)))], "use a range"),
        (["open.sf", "--dim", "N=1", "--fusion", "costs"], "neither a plan file nor one of cost"),
        (["open.sf", "--dim", "N=1", "--disable", "all"], "not one of"),
        (["open.sf", "--dim", "N=1", "--name", "my-net"], "cannot name a package"),
        (["open.sf", "--dim", "N=1", "--arch", "x86-64-v3,aarch64"], "cannot hold both"),
        (["open.sf", "--dim", "N=1", "--device-profile", "generic"], "add --target opencl"),
        (["open.sf", "--target", "cuda"], "'cuda' is not one of"),
        (["k.npy", "--weights", "k.npy"], "--weights is for .sf files"),
    ],
)
def test_wrong_compile_options_are_refused_and_write_nothing(here, arguments, message):
    before = sorted(here.iterdir())
    assert message in refusal("compile", *arguments, "-o", "package")
    assert sorted(here.iterdir()) == before


PACKAGING = ("--cc=cc", "--runner", "--embed-weights", "--name=net", "--no-cache")


@pytest.mark.parametrize(
    ("arguments", "idle"),
    [
        (["explain", *PACKAGING], ["--cc", "--embed-weights", "--name", "--no-cache", "--runner"]),
        (["explain", "--target=opencl", "--arch=aarch64"], ["--arch"]),
        (["explain", "--profile", "--embed-weights", "--runner"], ["--runner"]),
        (["explain", "--fusion=", "--name="], ["--fusion", "--name"]),
        (["run", "--name=net"], ["--name"]),
        (["verify", "--name=net"], ["--name"]),
        (["ablate", "--rounds=1", "--variant=--name=net"], ["--name"]),
        (["tune", "-o", "log", "--report", "--embed-weights"], ["--embed-weights"]),
        (["compile", "-o", "package", "--runner", "--embed-weights", "--name=net"], []),
    ],
)
def test_an_option_with_no_effect_is_named_and_the_command_goes_on(here, arguments, idle):
    written(here / "log", "format = 1")
    lines = sketchfuse(*arguments, "open.sf", "--dim", "N=1").err.splitlines()
    assert sorted(line.split()[1] for line in lines if line.startswith("warning: --")) == idle


def test_ablate_says_what_it_leaves_out(here):
    said = sketchfuse(
        "ablate", "open.sf", "--dim", "N=1,4", "--dump-ir", "ir", "--rounds=1", "--variant=--no-cache"
    ).err
    assert "only the first is timed" in said
    assert "writes over the last one's --dump-ir" in said


def test_a_profile_is_shown_beside_a_plan(here):
    assert "Measured" in sketchfuse("explain", "open.sf", "--dim", "N=1", "--profile", "--plan", "plan.toml").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "-o", "package", "--embed-weights"], "--embed-weights: a library can embed 1 MiB"),
        (["compile", "-o", "package", "--embed-weights", "--pack-at-load"], "a library can embed"),
        (["tune", "-o", "log", "--embed-weights"], "a library can embed"),
        (["run", "--cc", "no-such-cc"], "no C compiler 'no-such-cc'"),
        (["run", "--cc", "cc 'open"], "not a command as a shell reads it"),
        (["run", "--name", "my-net"], "cannot name a package"),
    ],
)
def test_what_no_package_can_hold_is_refused_before_a_kernel_is_built(here, monkeypatch, arguments, message):
    monkeypatch.setattr("sketchfuse.codegen.package.writer._MOST_EMBEDDED_BYTES", 1 << 20)
    monkeypatch.setattr("sketchfuse.compiler.driver.kernels.build_code", None)
    # Each of the weights fits alone: one is packed, and the other is read as it is.
    body = "w = weight f32[400, 400] seeded; b = weight f32[400, 400] seeded; y = x @ w + b"
    assert message in refusal(*arguments, written(here / "m.sf", f"model m(x: f32[400, 400]) -> (y) {{ {body} }}"))


def test_a_weight_counts_once_against_what_a_library_can_embed(here, monkeypatch):
    """Though each variant has it, both as the model holds it and packed."""
    monkeypatch.setattr("sketchfuse.codegen.package.writer._MOST_EMBEDDED_BYTES", 1 << 20)
    written(here / "m.sf", "model m(x: f32[N, 400]) -> (y) { w = weight f32[400, 512] seeded; y = x @ w }")
    sketchfuse("compile", "m.sf", "-o", "package", "--embed-weights", "--dim", "N=48,96", "--no-cache")
    assert (here / "package/libmodel.so").stat().st_size > 400 * 512 * 4


def test_lists_of_sizes_and_of_levels_make_a_variant_each(here):
    sketchfuse("compile", "open.sf", "-o", "package", "--dim", "N=1,4", "--arch", "x86-64-v2", "--arch", "x86-64-v4")
    variants = json.loads((here / "package/manifest.json").read_text())["variants"]
    found = sorted((variant["inputs"]["x"][0], variant["target"]) for variant in variants)
    assert found == [(1, "x86-64-v2"), (1, "x86-64-v4"), (4, "x86-64-v2"), (4, "x86-64-v4")]
    assert "y f32[4, 5]" in sketchfuse("run", "package", "--shape", "x=4x5").out
    assert "x[1|4, 5]" in refusal("run", "package", "--shape", "x=3x5")


def test_a_range_serves_any_size_within_it(here, target):
    x = onnx_models.random(7, 5)
    np.save("x.npy", x)
    sketchfuse("run", "open.sf", "--target", target, "--dim", "N=1..9", "--input", "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.maximum(x, 0) * 3)


def test_python_compiles_with_progress_and_then_from_the_cache(here, monkeypatch):
    stages = []
    compile("open.sf", "first", dims={"N": range(2, 6)}, no_cache=True, progress=lambda stage, *_: stages.append(stage))
    assert "Building kernels" in stages
    compile("open.sf", "first", dims={"N": range(2, 6)})
    monkeypatch.setattr(api, "plan_graph", None)
    with load(compile("open.sf", "second", dims={"N": "2..5"})) as model:
        assert model.run({"x": np.ones((5, 5), np.float32)})["y"].sum() == 75
    assert "y f32[3, 5]" in sketchfuse("run", "second", "--dim", "N=3").out
    with pytest.raises(TypeError, match="not callable"):
        compile("open.sf", "third", dims={"N": "2..5"}, fusion="none", name="never_built")
    with pytest.raises(UserError, match="not one of cpu, opencl"):
        compile("open.sf", "third", target="gpu")


def test_an_imported_model_gives_onnx_runtimes_outputs(here):
    text = "g (float[N, 6] x) => (float[N, 4] y) { p = MatMul(x, w)\n y = Tanh(p) }"
    model = onnx_models.parse(text, w=onnx_models.random(6, 4))
    onnx.save(model, "Net.ONNX", "protobuf")
    inputs = onnx_models.inputs_for(model, N=3)
    np.savez("x.npz", **inputs)
    np.savez("y.npz", **onnx_models.expected(model, inputs))
    assert "net.safetensors" in sketchfuse("import", "Net.ONNX", "-o", "net.sf", "--dim", "N=3").out
    sketchfuse("verify", "net.sf", "--input", "x.npz", "--expect", "y.npz")


def test_bench_profiles_each_kernel(here, target):
    sketchfuse("compile", "open.sf", "-o", "package", "--dim", "N=64", "--fusion", "none", "--target", target)
    report = sketchfuse("bench", "package", "--profile", "--json", "--rounds", "1").json
    assert report["call_seconds"]["calls"] >= 5
    assert ("resident_seconds" in report) == (target == "opencl")
    assert [kernel["bytes"] for kernel in report["kernels"]] == [2 * 64 * 5 * 4] * 2
    assert all(kernel["estimated_seconds"] > 0 and kernel["tasks"] >= 1 for kernel in report["kernels"])
    assert "Tasks" in sketchfuse("bench", "package", "--profile", "--rounds", "1").out


@pytest.mark.parametrize("command", [["bench", "--rounds=1"], ["explain"]])
@pytest.mark.parametrize(("sizes", "warns"), [("N=1..64", True), ("N=1,64", False)])
def test_a_profile_warns_that_rates_over_a_range_are_for_one_size(here, command, sizes, warns):
    said = sketchfuse(*command, "open.sf", "--dim", sizes, "--profile").err
    assert ("sizes that kernels were priced for" in said) == warns


def test_devices_lists_opencl_and_writes_a_profile(here, opencl):
    first = sketchfuse("devices", "--json").json[0]
    assert first["name"].split()[0] in sketchfuse("devices").out
    sketchfuse("devices", "--device", "0", "-o", "board.json")
    options = "--dim", "N=1", "--target", "opencl", "--device-profile", "board.json", "--json"
    assert sketchfuse("explain", "open.sf", *options).json["target"] == first["name"]
    assert "no OpenCL device 99" in refusal("devices", "--device", "99", "-o", "board.json")


def test_names_cannot_steer_the_terminal(here):
    written(here / "m.sf", 'model m(x: f32[2]) -> ("\\u001b[2J[bold]y") { "\\u001b[2J[bold]y" = relu(x) }')
    for command in ("run", "explain"):
        out = sketchfuse(command, "m.sf").out
        assert "\\x1b[2J[bold]y" in out
        assert "\x1b" not in out


def test_running_a_package_loads_no_tvm(package):
    command = [sys.executable, "-X", "importtime", "-m", "sketchfuse.compiler", "run", package]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "y f32[1, 3, 4, 5]" in result.stdout
    assert not {"tvm", "onnx"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
