"""Compiled models, linked by the system's C compiler and run on other processors, against ONNX Runtime."""

import platform

import numpy as np
import onnx
import onnx_models
import pytest
from c_tools import LIBRARIES, need, qemu_aarch64, run

from benchmarks.engines import reference, relative_error
from sketchfuse.compiler import compile
from sketchfuse.runtime import PackageError, load

NETWORK = """
network (float[N, 5, 9, 7] image, int64[N, T] ids) => (float[N, T, 19] scores, float16[N, 19] pooled) {
    features = Conv <pads = [1, 1, 1, 1]> (image, filters)
    active = Sigmoid(features)
    mean = ReduceMean <keepdims = 0> (active, spatial)
    pooled = Cast <to = 10> (mean)
    embedded = Gather(table, ids)
    mixed = MatMul(embedded, projection)
    lifted = Unsqueeze(mean, middle)
    logits = Add(mixed, lifted)
    scores = Softmax(logits)
}
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "network.onnx"
    shapes = {"filters": (19, 5, 3, 3), "table": (50, 11), "projection": (11, 19)}
    weights = {name: onnx_models.random(*shape) for name, shape in shapes.items()}
    onnx.save(onnx_models.parse(NETWORK, spatial=[2, 3], middle=[1], **weights), path)
    return path


def inputs(batch, length):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    return {"image": onnx_models.random(batch, 5, 9, 7), "ids": ids}


def checking(network, package, batch, length):
    """The runner's command line. Only float32 is compared, since rounding to float16 can fall either way."""
    given = inputs(batch, length)
    command = [package / "model-runner", "--runs", "1"]
    for name, array in (given | {"scores": reference(network, given)["scores"]}).items():
        np.save(package.parent / name, array)
        command += ["--input" if name in given else "--expect", f"{name}={package.parent / name}.npy"]
    return command


def test_listed_and_ranged_sizes_from_python_and_c(network, target, tmp_path):
    package = compile(network, tmp_path / "package", target=target, dims={"N": "1,3", "T": "1..40"}, runner=True)
    with load(package, cache=False) as model:
        for batch, length in ((1, 1), (3, 33), (1, 40)):
            given = inputs(batch, length)
            outputs, expected = model.run(given), reference(network, given)
            assert relative_error(outputs, {"scores": expected["scores"]}) < 1e-5
            np.testing.assert_allclose(outputs["pooled"], expected["pooled"], rtol=2**-10)
        with pytest.raises(PackageError, match=r"'image' has shape \[2, 5, 9, 7\], but axis 0 must be 1 or 3"):
            model.run(inputs(2, 5))
        with pytest.raises(PackageError, match="index is out of range"):
            model.run(given | {"ids": given["ids"] + 50})

    run("cc", "-Wl,--fatal-warnings", "example.c", "libmodel.a", *LIBRARIES, cwd=package)
    assert "scores: 19 elements" in run("./a.out", cwd=package)
    symbols = run("nm", "-g", "--defined-only", "--format=just-symbols", package / "libmodel.a").split()
    assert [symbol for symbol in symbols if not symbol.startswith("model_")] == []
    assert ", ok" in run(*checking(network, package, 3, 17))


def test_two_x86_levels_in_one_package(network, tmp_path):
    need("qemu-x86_64")
    arch = "x86-64-v3,x86-64-v4"
    package = compile(network, tmp_path / "package", arch=arch, dims={"N": 2, "T": 9}, runner=True)
    command = checking(network, package, 2, 9)
    assert ", ok" in run("qemu-x86_64", "-cpu", "Haswell", *command)
    assert "this CPU lacks avx2" in run("qemu-x86_64", "-cpu", "Nehalem", *command, status=2)


def test_aarch64_under_qemu(network, tmp_path):
    qemu = (*qemu_aarch64(), "-cpu", "cortex-a53")
    package = compile(network, tmp_path / "package", arch="aarch64", dims={"N": 3, "T": "1..40"}, runner=True)
    assert ", ok" in run(*qemu, *checking(network, package, 3, 33))
    run("aarch64-linux-gnu-gcc", "example.c", "libmodel.a", *LIBRARIES, cwd=package)
    assert "scores: 57 elements" in run(*qemu, "a.out", cwd=package)
    if platform.machine() != "aarch64":
        with pytest.raises(PackageError, match="is for aarch64"):
            load(package)
