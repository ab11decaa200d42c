"""The OpenCL host: devices, limits, errors, caches, and arrays that stay on the device."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
import toy_programs as toy

from sketchfuse.codegen.package import write_package
from sketchfuse.ir import index
from sketchfuse.runtime import PackageError, cache_blob, devices, load

pytestmark = pytest.mark.usefixtures("opencl")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opencl")
    write_package(toy.opencl_program(index.symbol("rows", 0, 50)), folder, runner=True)
    return folder


def check(model, rows=5):
    given = toy.inputs(rows, seed=rows)
    np.testing.assert_allclose(model.run(given)["y"], toy.expected(given), rtol=1e-6)


def test_sizes_profile_and_bad_index(package):
    with load(package) as model:
        for rows in (50, 0, 1, 7, 7):
            check(model, rows)
        given = toy.inputs(9)
        assert [(each.name, each.seconds > 0) for each in model.profile(given)] == [("scale", True), ("gather", True)]
        for rows in (9, 0):
            assert [kernel.tasks for kernel in model.profile(toy.inputs(rows))] == [4 * rows, 2]
        with pytest.raises(PackageError, match="index is out of range"):
            model.run(given | {"order": given["order"] - 1})
        check(model)


def test_images_of_weights_and_of_prepared_tensors(tmp_path):
    write_package(toy.opencl_program(1, 5, images=True), tmp_path, embed_weights=True)
    model = load(tmp_path, cache=False)
    check(model, 5)
    check(model, 1)


def test_a_bad_index_follows_its_result_into_another_model(package):
    first, given = load(package), toy.inputs(6)
    second = load(package, share=first)
    good = {name: first.to_device(array) for name, array in given.items()}
    middle = first.enqueue(good | {"order": first.to_device(given["order"] + 1)})
    with pytest.raises(PackageError, match="index is out of range"):
        second.enqueue(good | {"x": middle["y"]})["y"].numpy()
    check(first)


def test_choosing_a_device(package):
    last = devices()[-1]
    assert load(package, device=last["index"]).device == last["name"]
    assert load(package, device=last["name"].upper()).device == last["name"]
    gpus = [each["name"] for each in devices() if each["type"] == "gpu"]
    assert load(package).device in (gpus or [each["name"] for each in devices()])
    with pytest.raises(PackageError, match="no OpenCL device matches 'abacus'; choose by number or name from 0: "):
        load(package, device="abacus")
    with pytest.raises(PackageError, match=r"threads.*do not apply"):
        load(package, threads=2)


def test_no_platform(package, tmp_path):
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    result = subprocess.run([package / "model-runner"], env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "no OpenCL device was found; install" in result.stderr


def test_arrays_stay_on_the_device_between_models(package):
    first = load(package)
    second = load(package, share=first)
    given = toy.inputs(6)
    resident = {name: first.to_device(array) for name, array in given.items()}
    middle = first.enqueue(resident)
    result = second.enqueue(resident | {"x": middle["y"]})["y"]
    np.testing.assert_allclose(result.numpy(), toy.expected(given | {"x": toy.expected(given)}), rtol=1e-6)
    check(first)

    resident["x"].write(-given["x"])
    assert first.enqueue(resident, middle)["y"] is middle["y"]
    np.testing.assert_allclose(middle["y"].numpy(), toy.expected(given | {"x": -given["x"]}), rtol=1e-6)

    with pytest.raises(PackageError, match="share the model's OpenCL context"):
        load(package).enqueue(resident)
    with pytest.raises(PackageError, match="must not be an input"):
        first.enqueue(resident, {"y": resident["x"]})
    with pytest.raises(PackageError, match="make one with to_device"):
        first.enqueue(given)
    resident["order"].write(given["order"] + 1)
    first.enqueue(resident)
    with pytest.raises(PackageError, match="index is out of range"):
        first.finish()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_changes": {"group_size": (1 << 20, 1)}}, "scale needs 1048576 work-items in a group, but .* allows"),
        ({"scale_changes": {"local_bytes": 1 << 30}}, "scale needs 1073741824 bytes of local memory"),
        ({"scale_changes": {"arguments": toy.SCALE * 2000}}, "bytes of arguments"),
        ({"scale_changes": {"images": (toy.Image(1, 1 << 24, 1, False),)}}, "pixels of width"),
        ({"extensions": ("cl_khr_fp",)}, "needs cl_khr_fp, which"),
        ({"text": "__kernel void scale() { nonsense = 1; }"}, r"(?s)CL_BUILD_PROGRAM_FAILURE.*log.*nonsense"),
        ({"text": "__kernel void other() {}"}, "kernel twice failed with CL_INVALID_KERNEL_NAME"),
    ],
)
def test_what_the_device_cannot_run_is_explained(tmp_path, options, message):
    write_package(toy.opencl_program(5, **options), tmp_path)
    with pytest.raises(PackageError, match=message):
        load(tmp_path, cache=False)


def test_binaries_are_cached_and_rebuilt_when_damaged(package, tmp_path):
    blob = load(package).cache_blob()
    assert len(blob) > len(cache_blob(package))
    check(load(blob, cache=False))

    def run():
        subprocess.run([package / "model-runner", "--cache", tmp_path, "--runs", "0"], check=True)
        (entry,) = tmp_path.iterdir()
        return entry, entry.stat().st_ino

    entry, written = run()
    assert run() == (entry, written)
    entry.write_bytes(entry.read_bytes()[:-100] + bytes(range(100)))
    assert run() != (entry, written)


def test_the_runner_writes_what_devices_lists(package, tmp_path):
    subprocess.run([package / "model-runner", "--device", "0", "--device-profile", tmp_path / "p.json"], check=True)
    # PoCL works these out from the memory that is free at the time.
    varying = dict.fromkeys(("global_memory_bytes", "max_allocation_bytes", "image_max_width", "image_max_height"))
    assert json.loads((tmp_path / "p.json").read_text()) | varying == devices()[0] | varying


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_of_fork_gets_an_error_in_place_of_a_hang(package):
    model = load(package)
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            for action in (lambda: check(model), lambda: load(package), lambda: model.to_device(np.ones(3))):
                with pytest.raises(PackageError, match="fork"):
                    action()
            os._exit(0)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
