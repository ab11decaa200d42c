"""Packages on devices that differ from this machine's. callers/other_device.c disguises the one that is here."""

import sys
from pathlib import Path

import numpy as np
import pytest
import toy_programs as toy
from c_tools import run
from command_line import written
from kernels import model

from sketchfuse.codegen.package import write_package
from sketchfuse.compiler import compile
from sketchfuse.runtime import devices

pytestmark = pytest.mark.usefixtures("opencl")

CPU, GPU, ACCELERATOR = 2, 4, 8
INVALID_WORK_GROUP_SIZE, OUT_OF_RESOURCES = -54, -5


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_package(toy.opencl_program(5), folder, runner=True)
    return folder / "model-runner"


def disguise(folder, **macros):
    """The environment in which a program sees the other device."""
    source = Path(__file__).parent / "callers" / "other_device.c"
    flags = [f"-D{name}={value}" for name, value in macros.items()]
    libraries = ("-Wl,--no-as-needed", "-l:libOpenCL.so.1", "-ldl")
    run("gcc", "-shared", "-fPIC", *flags, source, "-o", folder / "device.so", *libraries)
    return {"LD_PRELOAD": str(folder / "device.so")}


def test_the_default_package_runs_without_exact_division(tmp_path):
    source = written(tmp_path / "m.sf", model("x: f32[64]", "y = sqrt(x) / (x + 3)"))
    package = compile(source, tmp_path / "package", target="opencl", runner=True)
    assert b"-cl-fp32-correctly-rounded-divide-sqrt" in (package / "libmodel.so").read_bytes()
    x = np.arange(64, dtype="f4")
    np.save(tmp_path / "x", x)
    np.save(tmp_path / "y", np.sqrt(x) / (x + 3))
    (tmp_path / "cache").mkdir()
    command = (package / "model-runner", "--input", "x=x.npy", "--expect", "y=y.npy", "--tolerance", "1e-6")
    environment = disguise(tmp_path, INEXACT_DIVISION=1)

    def cached_program():
        assert ", ok" in run(*command, "--cache", "cache", cwd=tmp_path, **environment)
        (entry,) = (tmp_path / "cache").iterdir()
        return entry.stat().st_ino

    assert cached_program() == cached_program()


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        ({"KERNEL_ITEMS": 16, "REFUSES_LAUNCHES": INVALID_WORK_GROUP_SIZE}, "twice needs 32 work-items in a group"),
        ({"KERNEL_LOCAL_BYTES": 1 << 30, "REFUSES_LAUNCHES": OUT_OF_RESOURCES}, "1073741824 bytes of local memory"),
    ],
)
def test_a_kernels_own_limits_are_checked_at_load(runner, tmp_path, macros, message):
    output = run(runner, status=2, **disguise(tmp_path, **macros))
    assert message in output
    assert "--device-profile" in output


def test_a_driver_may_run_more_than_it_reports(runner, tmp_path):
    environment = disguise(tmp_path, KERNEL_ITEMS=4, KERNEL_LOCAL_BYTES=1 << 30)
    assert ", ok" in run(runner, *toy.runner_arguments(tmp_path, 5), **environment)


@pytest.mark.parametrize(
    ("kinds", "chosen"),
    [
        ([(GPU, True), (GPU, False), (GPU, False)], 1),
        ([(CPU, False), (ACCELERATOR, False), (GPU, True)], 2),
        ([(CPU, False), (ACCELERATOR, True)], 1),
        ([(CPU, True), (CPU, False)], 0),
    ],
)
def test_native_describes_the_device_that_a_package_chooses(runner, tmp_path, kinds, chosen):
    if {device["platform"] for device in devices()} != {"Portable Computing Language"}:
        pytest.skip("only PoCL can show one device several times")
    rows = ",".join(f'{{{kind}, {int(is_unified)}, "unit {at}"}}' for at, (kind, is_unified) in enumerate(kinds))
    environment = disguise(tmp_path, DEVICES=rows) | {"POCL_DEVICES": " ".join(["pthread"] * len(kinds))}
    script = "from sketchfuse.codegen.opencl.profiles import device_profile; print(device_profile('native').name)"
    assert run(sys.executable, "-c", script, **environment) == f"unit {chosen}\n"
    assert f"profile of unit {chosen} " in run(runner, "--device-profile", tmp_path / "device.json", **environment)
