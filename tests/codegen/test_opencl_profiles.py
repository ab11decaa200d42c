"""Device profiles, their limits, and how OpenCL schedules meet a convolution's settings."""

import json
from dataclasses import replace

import pytest
from kernels import plan_of, templates
from opencl_cases import NETWORK, NHWC, convolution, model

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.opencl.profiles import device_profile, profile_of, profile_text
from sketchfuse.codegen.target.device import ADRENO, CPU, DESKTOP, MALI, PROFILES
from sketchfuse.ir import DType
from sketchfuse.ir.errors import UserError
from sketchfuse.runtime import devices

PHONE = {
    "type": "gpu",
    "name": "Mali-G78",
    "vendor": "ARM",
    "compute_units": 24,
    "max_work_group_size": 512,
    "max_work_item_sizes": [128, 512, 512],
    "local_memory_type": 2,
    "local_memory_bytes": 32768,
    "max_allocation_bytes": 1 << 28,
    "max_parameter_bytes": 1024,
    "single_precision_features": 63,
    "image_support": True,
    "image_max_width": 4096,
    "image_max_height": 2048,
    "extensions": ["cl_khr_fp16"],
}
LAYER = convolution("1, 28, 28, 64", "64, 3, 3, 64", NHWC)


def variant_of(text, profile=DESKTOP, **settings):
    return build_variant(plan_of(text, profile, **settings), "model")


def launches(variant):
    return [launch for kernel in variant.kernels for launch in kernel.launches]


def test_a_profile_file_gives_the_devices_limits(tmp_path):
    (tmp_path / "phone.json").write_text(profile_text(PHONE), encoding="utf-8-sig")
    profile = device_profile(tmp_path / "phone.json")
    assert (profile.max_group_size, profile.max_image_size, profile.compute_units) == (128, (4096, 2048), 24)
    assert profile.half_arithmetic
    assert not (profile.fast_local_memory or profile.double_precision or profile.exact_division)


def test_native_is_a_device_of_this_machine(opencl):
    assert device_profile("native") in map(profile_of, devices())


def test_untried_profiles_say_so():
    assert device_profile() is DESKTOP
    assert (MALI.tried_on, ADRENO.tried_on) == ("", "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file.*desktop, nvidia, hopper, intel, mali"),
        ("{", "not JSON"),
        (json.dumps([PHONE]), "one device"),
        (json.dumps({**PHONE, "format": 2}), "format is 2"),
        (json.dumps({**PHONE, "compute_units": 0}), "'compute_units' must be a whole number from 1, not 0"),
        (json.dumps({**PHONE, "image_support": "yes"}), "'image_support' must be true or false"),
    ],
)
def test_a_bad_profile_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "phone.json").write_text(content)
    with pytest.raises(UserError, match=f"phone.json: .*{message}"):
        device_profile(tmp_path / "phone.json")


@pytest.mark.parametrize("name", PROFILES)
def test_the_profile_chooses_the_family(name):
    profile = PROFILES[name]
    plan = plan_of(LAYER, profile, disable=frozenset(["winograd"]))
    assert templates(plan) == ["tiled" if profile.fast_local_memory else "direct"]
    assert (plan.steps[0].schedule.local_bytes(plan.steps[0].job) > 0) == profile.fast_local_memory


@pytest.mark.parametrize(("items", "local_bytes"), [(64, 4096), (1, 0)])
def test_kernels_keep_within_small_limits(items, local_bytes):
    profile = replace(DESKTOP, max_group_size=items, local_memory_bytes=local_bytes)
    for launch in launches(variant_of(NETWORK, profile)):
        assert launch.group_size[0] <= items
        assert launch.local_bytes <= local_bytes


def test_a_sketch_stops_at_the_limit_on_arguments():
    names = [f"x{number}" for number in range(20)]
    text = model(", ".join(f"{name}: f32[8]" for name in names), f"y = {' + '.join(names)}")
    assert len(plan_of(text, DESKTOP).steps) == 1
    found = launches(variant_of(text, replace(DESKTOP, max_parameter_bytes=160)))
    assert len(found) > 1
    assert all(12 * (len(launch.arguments) + 1) <= 160 for launch in found)


@pytest.mark.parametrize(
    ("text", "profile", "message"),
    [
        (model("x: u8[65536, 32768]", "y = x + x"), DESKTOP, "32 bits"),
        (model("x: f32[1024, 1024]", "y = x + x"), replace(MALI, max_allocation_bytes=1 << 20), "bytes in one buffer"),
        (model("x: f64[4]", "y = x + x"), MALI, "is f64"),
        (
            model("x: f32[1, 4, 5, 5], w: f32[4, 4, 3, 3]", "y = conv2d(x, w, export_to_cl_image=true)"),
            MALI,
            "weights must be constant",
        ),
        (convolution("1, 4, 5, 5", "4, 4, 3, 3", "export_to_cl_image=true, descriptor=[2, 2, 4]"), MALI, "n0 must be"),
        (
            convolution("1, 4, 5, 5", "4, 4, 3, 3", "export_to_cl_image=true"),
            replace(MALI, max_image_size=(0, 0)),
            "has no images",
        ),
        (
            convolution("1, 4, 5, 5", "4, 4, 3, 3", "export_to_cl_image=true"),
            replace(MALI, max_image_size=(32, 32)),
            "image of 1 by 36 pixels",
        ),
    ],
)
def test_what_the_device_cannot_do_is_refused_with_the_reason(text, profile, message):
    with pytest.raises(UserError, match=message):
        plan_of(text, profile)


@pytest.mark.parametrize("profile", [DESKTOP, MALI, CPU], ids=lambda profile: profile.name)
def test_the_descriptor_is_the_tile(profile):
    (step,) = plan_of(convolution("1, 9, 9, 16", "32, 3, 3, 16", f"{NHWC}, descriptor=[5, 8, 16]"), profile).steps
    assert (step.schedule.m0, step.schedule.n0, step.schedule.k0) == (5, 8, 16)


def test_settings_reach_only_their_own_kernel():
    text = model(
        "x: f32[1, 8, 6, 6]",
        "w = weight f32[8, 8, 3, 3] seeded;"
        "y = conv2d(conv2d(x, w, fast_relaxed_math=true, export_to_cl_image=true), w)",
    )
    variant = variant_of(text, MALI)
    relaxed, strict = variant.sources
    assert (relaxed.options, strict.options) == ("-cl-fast-relaxed-math", "")
    assert ("read_imagef" in relaxed.text, "read_imagef" in strict.text) == (True, False)
    assert [len(launch.images) for launch in launches(variant)] == [1, 0]


@pytest.mark.parametrize(("profile", "extensions"), [(MALI, ("cl_khr_fp16",)), (DESKTOP, ())])
def test_f16_uses_half_arithmetic_only_where_the_profile_has_it(profile, extensions):
    (source,) = variant_of(NETWORK, profile, precision=DType.F16).sources
    assert source.extensions == extensions
