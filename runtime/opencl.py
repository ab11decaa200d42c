"""The few OpenCL calls that Python makes itself: listing devices, and moving arrays to and from them."""

import contextlib
import ctypes
import functools
import itertools
import os
import re
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from .errors import PackageError

C_SOURCES = Path(__file__).parent / "c"

_ALL_DEVICES = c_uint64(0xFFFFFFFF)
_PLATFORM_NAME = 0x0902
_DEVICE_TYPE = 0x1000
_HOST_UNIFIED_MEMORY = 0x1035
_TYPE_NAMES = {4: "gpu", 2: "cpu", 8: "accelerator"}


@functools.cache
def driver() -> ctypes.CDLL | None:
    """The library that packages find too: the process's own if it has one, as under Oclgrind."""
    for name in (None, "libOpenCL.so.1", "libOpenCL.so"):
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(name), "clGetPlatformIDs"):
                return library
    return None


@functools.cache
def _first_process() -> int:
    return os.getpid()


def check_process() -> None:
    """A driver that started in the parent has no threads in a child of fork(), and would hang there."""
    if _first_process() != os.getpid():
        raise PackageError("OpenCL does not survive fork(); start processes with multiprocessing's 'spawn' method")


@functools.cache
def _table(name: str) -> list[list[str]]:
    """The rows of a list that the C runtime includes too."""
    return [row.split(", ") for row in re.findall(r"^X\((.*?)\)", (C_SOURCES / name).read_text("utf-8"), re.M)]


def check(code: int, action: str) -> None:
    if code:
        names = {int(number): name for name, number in _table("opencl_errors.h")}
        raise PackageError(f"{action} failed with {names.get(code, 'an unknown error')} ({code})")


def _handles(function: Any, *arguments: Any) -> list[c_void_p]:
    count = c_uint()
    if function(*arguments, 0, None, byref(count)) or not count.value:
        return []
    handles = (c_void_p * count.value)()
    check(function(*arguments, count, handles, None), function.__name__)
    return [c_void_p(handle) for handle in handles]


def query(function: Any, handle: c_void_p, parameter: int, kind: str) -> Any:
    """A property of an OpenCL object; zero or empty if the driver does not know of it."""
    size = c_size_t()
    function(handle, parameter, c_size_t(0), None, byref(size))
    value = ctypes.create_string_buffer(size.value)
    function(handle, parameter, size, value, None)
    if kind in ("TEXT", "WORDS"):
        text = value.value.decode(errors="replace").strip()
        return text if kind == "TEXT" else text.split()
    if kind == "SIZES":
        return list(memoryview(value.raw).cast("P"))
    number = int.from_bytes(value.raw, "little")
    return bool(number) if kind == "FLAG" else number


class _Device(NamedTuple):
    properties: dict[str, Any]
    type_bits: int
    has_own_memory: bool


def _devices() -> Iterator[_Device]:
    library = driver()
    if library is None:
        return
    _first_process()
    indices = itertools.count()
    for platform in _handles(library.clGetPlatformIDs):
        for device in _handles(library.clGetDeviceIDs, platform, _ALL_DEVICES):
            ask = functools.partial(query, library.clGetDeviceInfo, device)
            bits = ask(_DEVICE_TYPE, "NUMBER")
            properties = {
                "index": next(indices),
                "platform": query(library.clGetPlatformInfo, platform, _PLATFORM_NAME, "TEXT"),
                "type": next((name for bit, name in _TYPE_NAMES.items() if bits & bit), "other"),
                **{name: ask(int(parameter, 16), kind) for name, parameter, kind in _table("opencl_properties.h")},
            }
            yield _Device(properties, bits, not ask(_HOST_UNIFIED_MEMORY, "FLAG"))


def devices() -> list[dict[str, Any]]:
    """Every OpenCL device, with its limits as plain data; none if OpenCL is not installed."""
    return [device.properties for device in _devices()]


def default_device() -> dict[str, Any] | None:
    """The entry of `devices` on which a package runs unless it is told otherwise."""
    found = list(_devices())
    for types, needs_own_memory in _table("opencl_preference.h"):
        for device in found:
            if device.type_bits & int(types, 16) and (device.has_own_memory or needs_own_memory == "false"):
                return device.properties
    return None
