"""Kernels for NVIDIA's GPUs, run through the twins of their instructions; and the profiles that ask for them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from kernels import ONE_KERNEL, assert_close, model, plan_of, random_inputs, templates
from opencl_cases import NETWORK, NHWC, Built, convolution
from tensor_core_cases import APART, BRANCHES, CASES, ENCODER, EXPANSION, LAYER, STRETCHING

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.emission import tile_listing
from sketchfuse.codegen.opencl import Fragments, Mma
from sketchfuse.codegen.opencl.profiles import profile_of
from sketchfuse.codegen.opencl.stretches import stretches_of
from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Program
from sketchfuse.codegen.target.device import HOPPER, NVIDIA
from sketchfuse.compiler import compile
from sketchfuse.compiler.workbench.report import describe
from sketchfuse.ir import DType
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import devices, load
from sketchfuse.runtime.errors import PackageError

SIMULATED = ("mma-stem", "mma-siblings-sliced", "mma-transposed", "shuffles", "stretch-overlapping")
"""Oclgrind takes ten seconds or more over each of the larger cases."""
LARGE = convolution("8, 28, 28, 128", "128, 3, 3, 128", NHWC)
LONG_ATTENTION = model(
    "q: f16[64, 2000, 64], k: f16[64, 2000, 64], v: f16[64, 2000, 64]",
    "y = matmul(softmax(matmul(q, transpose(k, order=[0, 2, 1]))), v)",
)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(CASES, tmp_path_factory.mktemp("twins"))


def edited(plan, folder, change):
    """The plan's package, with each program's source changed."""
    variant = build_variant(plan, "model")
    write_package(Program("model", {}, (replace(variant, sources=tuple(map(change, variant.sources))),)), folder)
    return folder


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_matches_the_interpreter(opencl, built, name):
    built.check_on_device(name)


def test_oclgrind_finds_no_race_or_bad_access(built):
    built.check_under_oclgrind(SIMULATED)


def test_wgmma_gives_way_to_mma_on_a_driver_that_has_no_ptx(opencl, tmp_path):
    def asking(source):
        assert "#define sf_has_wgmma() true" in source.text
        choice = "#ifdef SF_WGMMA\n#define sf_has_wgmma() (__builtin_trap(), true)\n#else\n#define sf_has_wgmma() false"
        text = source.text.replace("#define sf_has_wgmma() true", f"{choice}\n#endif")
        return replace(source, text=text, options=f"{source.options} -DSF_WGMMA")

    case = CASES["wgmma-tf32"]
    plan = plan_of(LAYER, case.profile, schedules=lambda job: case.schedule)
    inputs = random_inputs(plan.graph, {})
    with load(edited(plan, tmp_path, asking), cache=False) as package:
        assert_close(package.run(inputs), interpret(plan.graph, inputs), case.tolerance)


def test_a_stretch_repeats_its_bits_times_each_kernel_and_checks_indices(opencl, built):
    with load(built.folder("stretch-bounded") / "package", cache=False) as package:
        inputs = {"at": np.arange(37) % 5}
        first = package.run(inputs)["y"]
        times = package.profile(inputs)
        assert len(times) > 1
        assert all(time.seconds > 0 for time in times)
        with pytest.raises(PackageError, match="out of range"):
            package.run({"at": np.array([1, 5])})
        np.testing.assert_array_equal(package.run(inputs)["y"], first)


def test_a_stretch_that_loses_count_ends_with_an_error(opencl, tmp_path):
    def forgetful(source):
        text = source.text.replace("sf_release(&progress->done)", "(void)0")
        return replace(source, text=text.replace("SF_PATIENCE (1 << 27)", "SF_PATIENCE 1000"))

    plan = plan_of(BRANCHES, STRETCHING, **APART)
    with load(edited(plan, tmp_path, forgetful), cache=False) as package:
        for _ in range(2):
            with pytest.raises(PackageError, match=r"gave up waiting .* --disable stretches"):
                package.run(random_inputs(plan.graph, {}))


def test_only_independent_steps_overlap():
    launches = [kernel.launches[0] for kernel in build_variant(plan_of(BRANCHES, NVIDIA, **APART), "model").kernels]
    assert [launch.overlaps for launch in launches] == [False, True, False]
    assert len({launch.function for launch in launches}) == 1


def test_explain_shows_stretches_and_disable_removes_them():
    plan = plan_of(NETWORK, NVIDIA)
    assert describe(plan)["stretches"] == [[step.name for step in plan.steps]]
    assert describe(plan_of(NETWORK, NVIDIA, disable=frozenset(["stretches"])))["stretches"] == []


def test_there_is_no_stretch_where_one_buffer_cannot_hold_its_weights():
    plan = plan_of(ENCODER, replace(NVIDIA, max_allocation_bytes=5200), disable=frozenset(["depth-first"]))
    assert sum(storage.bytes for storage in plan.weights) > 5200
    assert stretches_of(plan.steps, plan.views) == []


@pytest.mark.parametrize("profile", [NVIDIA, HOPPER], ids=lambda profile: profile.name)
def test_tensor_cores_are_used_only_at_a_lower_precision(profile):
    assert "mma" not in templates(plan_of(LARGE, profile))
    for plan in (plan_of(LARGE, profile, precision=DType.F16), plan_of(LARGE, replace(profile, allows_tf32=True))):
        (step,) = plan.steps
        assert isinstance(step.schedule, Mma)
        assert profile is HOPPER or not step.schedule.wgmma
    assert templates(plan_of(LONG_ATTENTION, profile, precision=DType.F16)) == ["fragments"]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (Mma(24, 16, 1, 1, 1, 1, 2), "multiples of 16"),
        (Mma(128, 64, 1, 1, 1, 1, 2), "256 sums"),
        (Mma(16, 16, 1, 1, 1, 1, 1), "one step must cover the depth"),
        (Mma(16, 16, 1, 4, 1, 1, 2, wgmma=True), "needs the profile hopper"),
        (Mma(64, 64, 4, 2, 2, 1, 4), "bytes of local memory"),
    ],
)
def test_a_config_that_cannot_be_built_is_refused(schedule, message):
    with pytest.raises(UserError, match=message):
        plan_of(LAYER, NVIDIA, precision=DType.F16, schedules=lambda job: schedule)


def test_fragments_of_tf32_get_the_buffers_that_their_config_names():
    device, config = replace(HOPPER, allows_tf32=True), Fragments((2, 3, 7, 24), 16, 2, 3)
    listing = tile_listing(plan_of(EXPANSION, device, fusion=ONE_KERNEL, schedules=lambda job: config))
    assert listing.count("row_warps=2, buffers=3") == 2


def test_fragments_that_cannot_widen_for_huge_weights_are_refused_while_compiling(tmp_path):
    body = """up = weight f32[128, 512] seeded(scale=1e7); down = weight f32[512, 128] seeded
        y = relu(x @ up) @ down"""
    (tmp_path / "m.sf").write_text(model("x: f32[60000, 128]", body))
    with pytest.raises(UserError, match="use --precision tf32"):
        compile(tmp_path / "m.sf", tmp_path / "package", target="opencl", device_profile="nvidia", precision="f16")


def test_one_query_keeps_off_the_tensor_cores_but_one_row_of_weights_does_not():
    scores = model("q: f32[288, 1, 64], k: f32[288, 64, 128]", "y = q @ k")
    layer = model("x: f32[1, 576]", "w = weight f32[576, 1536] seeded; y = x @ w")
    chosen = ["mma" in templates(plan_of(text, HOPPER, precision=DType.F16)) for text in (scores, layer)]
    assert chosen == [False, True]


def test_a_device_gets_the_profile_of_its_compute_capability(opencl):
    def profile(major, **others):
        own = {"type": "gpu", "local_memory_type": 1, "local_memory_bytes": 48 << 10, "vendor": "NVIDIA"}
        return profile_of({**devices()[0], **own, "name": "GPU", "nvidia_capability_major": major, **others})

    assert [profile(major).compute_capability for major in (0, 7, 8, 9, 12)] == [0, 0, 80, 90, 80]
    assert profile(9).local_memory_bytes == HOPPER.local_memory_bytes
    with pytest.raises(UserError, match="must be 8 or more"):
        profile(7, twins=True)


def test_tf32_needs_tensor_cores_or_their_twins(opencl, tmp_path):
    source = tmp_path / "m.sf"
    source.write_text(model("a: f32[40, 64], b: f32[64, 48]", "y = matmul(a, b)"))
    for options, message in (({}, "add --target opencl"), ({"target": "opencl"}, "give --device-profile nvidia")):
        with pytest.raises(UserError, match=message):
            compile(source, tmp_path / "refused", precision="tf32", **options)
    (tmp_path / "twins.json").write_text(json.dumps({**devices()[0], "nvidia_capability_major": 8, "twins": True}))
    (tmp_path / "plan.toml").write_text('format = 2\n[[sketch]]\ncomponents = ["y"]\nschedule = "mma"\n')
    options = {"target": "opencl", "device_profile": tmp_path / "twins.json", "fusion": tmp_path / "plan.toml"}
    generator = np.random.default_rng(0)
    with load(compile(source, tmp_path / "package", precision="tf32", **options), cache=False) as package:
        a, b = (generator.integers(-99, 99, shape).astype("f4") for shape in ((40, 64), (64, 48)))
        np.testing.assert_array_equal(package.run({"a": a, "b": b})["y"], a @ b)
        # Cutting the operands short, as the hardware does, would make every sum about 7e-4 too small.
        a, b = (np.exp(generator.uniform(-3, 3, shape)).astype("f4") for shape in ((40, 64), (64, 48)))
        errors = package.run({"a": a, "b": b})["y"] / (a.astype("f8") @ b) - 1
        assert abs(errors.mean()) < 5e-5
        assert 1e-5 < errors.std() < 3e-4


@pytest.mark.parametrize(("profile", "needed"), [("nvidia", "8.0 or later"), ("hopper", "9.0")])
def test_a_package_is_refused_on_another_device(opencl, tmp_path, profile, needed):
    others = [device["index"] for device in devices() if not device["nvidia_capability_major"]]
    if not others:
        pytest.skip("every OpenCL device here is NVIDIA's")
    (tmp_path / "m.sf").write_text(model("x: f32[8]", "y = relu(x)"))
    package = compile(tmp_path / "m.sf", tmp_path / "package", target="opencl", device_profile=profile)
    with pytest.raises(PackageError, match=f"compute capability {needed}, .* --device-profile desktop"):
        load(package, device=others[0])
