"""Finds the profile that `--device-profile` names, and writes one for a real device."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sketchfuse.ir.errors import UserError
from sketchfuse.runtime.opencl import default_device

from ..target.device import ADRENO, CPU, DESKTOP, HOPPER, INTEL, MALI, NVIDIA, PROFILES, DeviceProfile

FORMAT = 1
NATIVE = "native"

_DEDICATED_LOCAL_MEMORY = 1
_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7
_INTEL_UNITS_SHARING_LOCAL_MEMORY = 16
_INTEGER_DOT_PRODUCTS = ("cl_khr_integer_dot_product", "cl_arm_integer_dot_product_int8")


def device_profile(name_or_file: str | os.PathLike[str] | None = None) -> DeviceProfile:
    """A built-in profile, a file from `profile_text`, or `native`: the device that packages choose here."""
    if name_or_file is None:
        return DESKTOP
    if isinstance(name_or_file, str) and name_or_file in PROFILES:
        return PROFILES[name_or_file]
    if name_or_file == NATIVE:
        found = default_device()
        if found is None:
            raise UserError(f"--device-profile native: this machine has no OpenCL device; name {', '.join(PROFILES)}")
        return profile_of(found)
    place, remedy = f"--device-profile {name_or_file}", "a file that `sketchfuse devices` wrote"
    try:
        device = json.loads(Path(name_or_file).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"{place}: {error.strerror}; give {', '.join(PROFILES)}, {NATIVE} or {remedy}") from None
    except ValueError as error:
        raise UserError(f"{place}: this is not JSON ({error}); give {remedy}") from None
    if not isinstance(device, dict):
        raise UserError(f"{place}: it must describe one device, as a JSON object; give {remedy}")
    if device.get("format", FORMAT) != FORMAT:
        raise UserError(f"{place}: its format is {device['format']!r}, but this version of sketchfuse reads {FORMAT}")
    try:
        return profile_of(device)
    except UserError as error:
        raise UserError(f"{place}: {error}; give {remedy}") from None


def with_tf32(profile: DeviceProfile) -> DeviceProfile:
    if not profile.compute_capability:
        raise UserError(
            f"--precision tf32 needs tensor cores, which the device profile {profile.name} does not use; "
            f"give --device-profile {NVIDIA.name} or {HOPPER.name}"
        )
    return replace(profile, allows_tf32=True)


def profile_text(device: Mapping[str, Any]) -> str:
    """The content of a profile file, for one entry of `sketchfuse.runtime.devices()`."""
    return json.dumps({"format": FORMAT, **device}, indent=2) + "\n"


def profile_of(device: Mapping[str, Any]) -> DeviceProfile:
    """The device's own limits, with the style and speeds of the built-in profile that is most like it."""

    def field(name: str, kind: type, least: int = 1) -> Any:
        value = device.get(name)
        if type(value) is not kind or (kind is int and value < least):  # type: ignore[operator]
            wanted = {int: f"a whole number from {least}", str: "text", list: "a list", bool: "true or false"}[kind]
            raise UserError(f"{name!r} must be {wanted}, not {json.dumps(value)}")
        return value

    name, extensions, units = field("name", str), field("extensions", list), field("compute_units", int)
    like = _most_like(field("type", str), f"{field('vendor', str)} {name}".lower(), field("local_memory_type", int, 0))
    # Files from release 1 do not have these keys.
    major = field("nvidia_capability_major", int, 0) if "nvidia_capability_major" in device else 0
    twins = "twins" in device and field("twins", bool)
    if 10 * major >= NVIDIA.compute_capability:
        like = HOPPER if 10 * major == HOPPER.compute_capability else NVIDIA
    elif twins:
        raise UserError("'twins' stand in for tensor cores, so 'nvidia_capability_major' must be 8 or more")
    # Hopper's driver reports 48 KiB of local memory, but gives a kernel what the hardware has.
    is_understated = like is HOPPER and not twins
    if like is INTEL:
        units = max(units // _INTEL_UNITS_SHARING_LOCAL_MEMORY, 1)
    along_first_axis = [size for size in field("max_work_item_sizes", list)[:1] if type(size) is int and size > 0]
    group_size = min([field("max_work_group_size", int), *along_first_axis])
    has_images = field("image_support", bool)
    return replace(
        like,
        name=name,
        rates=replace(like.rates, operations=like.rates.operations * units / like.compute_units),
        compute_units=units,
        max_group_size=group_size,
        local_memory_bytes=like.local_memory_bytes if is_understated else field("local_memory_bytes", int, 0),
        max_parameter_bytes=field("max_parameter_bytes", int),
        max_allocation_bytes=field("max_allocation_bytes", int),
        max_image_size=(field("image_max_width", int), field("image_max_height", int)) if has_images else (0, 0),
        half_arithmetic="cl_khr_fp16" in extensions,
        integer_dot=bool(like.compute_capability) or any(name in extensions for name in _INTEGER_DOT_PRODUCTS),
        double_precision="cl_khr_fp64" in extensions,
        exact_division=bool(field("single_precision_features", int, 0) & _CORRECTLY_ROUNDED_DIVIDE_SQRT),
        tried_on="",
        twins=twins,
        stretch_items=like.stretch_items if group_size >= like.stretch_items else 0,
    )


def _most_like(kind: str, maker: str, local_memory_type: int) -> DeviceProfile:
    if kind == "cpu":
        return CPU
    if "adreno" in maker or "qualcomm" in maker:
        return ADRENO
    if "mali" in maker or local_memory_type != _DEDICATED_LOCAL_MEMORY:
        return MALI
    return INTEL if "intel" in maker else DESKTOP
