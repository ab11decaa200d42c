"""A package's shared library and one instance in it, through ctypes. It mirrors c/types.h and c/package.h."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from .contents import Contents
from .errors import PackageError
from .interrupts import Interrupts

Message = ctypes.c_char * 4096
_BAD_WEIGHTS = 4
_INTERRUPTED = 9
_CLOSE_ON_EXEC = 1


class Options(ctypes.Structure):
    _fields_ = (
        ("weights_path", c_char_p),
        ("weights", c_void_p),
        ("weights_bytes", c_size_t),
        ("threads", c_int),
        ("copy_weights", c_int),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("pool", c_void_p),
        ("device", c_char_p),
        ("queue", c_void_p),
        ("cache_folder", c_char_p),
        ("binaries", c_char_p),
        ("binaries_bytes", c_size_t),
        ("reserved", c_int64 * 8),
    )


class Timing(ctypes.Structure):
    _fields_ = (("kernel", c_char_p), ("seconds", c_double))


class LaunchTiming(ctypes.Structure):
    _fields_ = (("kernel", c_size_t), ("tasks", c_int64), ("seconds", c_double))


class LaunchTime(NamedTuple):
    seconds: float
    tasks: int | None


def _error(message: "ctypes.Array[ctypes.c_char]") -> PackageError:
    return PackageError(message.value.decode(errors="replace"))


def shape_pointers(shapes: Sequence[Sequence[int]]) -> Any:
    """An array of pointers to extents, which keeps them alive."""
    extents: list[Any] = [(c_int64 * len(shape))(*shape) for shape in shapes]
    return (POINTER(c_int64) * len(shapes))(*extents)


def when_collected(owner: object, release: Callable[..., object], *arguments: object) -> None:
    """Unlike `__del__`, this keeps what `release` needs alive even when the owner dies as part of a cycle.

    Nothing is released at exit, when a daemon thread may still be running the model.
    """
    weakref.finalize(owner, release, *arguments).atexit = False


class Library:
    """Loads a private copy from memory: given a path, dlopen would return whatever it last loaded from there."""

    def __init__(self, contents: Contents) -> None:
        built_for, machine = contents.manifest["architecture"], os.uname().machine
        if built_for != machine:
            raise PackageError(f"{contents.place} is for {built_for}, but this machine is {machine}; change --arch")
        self._prefix = contents.manifest["name"]
        self._system = ctypes.CDLL(None, use_errno=True)
        has_loops = any(variant.get("loops") for variant in contents.manifest["variants"])
        self.interrupts = Interrupts() if has_loops else None
        with contextlib.ExitStack() as cleanup:
            try:
                # Conda's and uv's builds of Python may lack os.memfd_create.
                descriptor = self._system.memfd_create(f"lib{self._prefix}.so".encode(), _CLOSE_ON_EXEC)
                if descriptor < 0:
                    raise OSError(os.strerror(ctypes.get_errno()))
                # Held open, so that no other library gets the same name while this one is loaded.
                cleanup.callback(os.close, descriptor)
                with os.fdopen(descriptor, "wb", closefd=False) as file:
                    file.write(contents.library)
                self._handle = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
            except OSError as error:
                raise PackageError(f"{contents.place}: cannot load the library: {error}") from None
            cleanup.callback(self._system.dlclose, c_void_p(self._handle._handle))
            when_collected(self, cleanup.pop_all().close)

    def function(self, name: str, result: Any = c_int) -> Any:
        """No argument types are declared, since checking them is slow: pass ctypes objects only."""
        function = getattr(self._handle, f"{self._prefix}_{name}")
        function.restype = result
        return function

    def has(self, name: str) -> bool:
        """A package carries the runtime of the release that made it, which may lack a later function."""
        return hasattr(self._handle, f"{self._prefix}_{name}")

    def call(self, name: str, *arguments: Any) -> None:
        message = Message()
        if status := self.function(name)(*arguments, message):
            raise self.failure(status, message)

    def failure(self, status: int, message: "ctypes.Array[ctypes.c_char]") -> BaseException:
        return self.interrupts.caught() if status == _INTERRUPTED and self.interrupts else _error(message)

    def free(self, memory: c_void_p) -> None:
        self._system.free(memory)


class Instance:
    """Destroyed when the last reference goes, so closing a model cannot pull it from under a running call."""

    def __init__(self, contents: Contents, options: Options, lender: "Instance | None") -> None:
        self.handle = c_void_p()
        self.contents = contents
        self.library = Library(contents)
        self.computes_shapes = any(variant.get("computed_symbols") for variant in contents.manifest["variants"])
        self.run = self.library.function("run")
        if lender is not None:
            options.pool, options.queue = lender.ask("pool", c_void_p), lender.ask("queue", c_void_p)
        if len(contents.weights):
            options.weights = np.frombuffer(contents.weights, np.uint8).ctypes.data
            options.weights_bytes = len(contents.weights)
        options.binaries, options.binaries_bytes = contents.binaries, len(contents.binaries)
        message = Message()
        status = self.library.function("create")(ctypes.byref(options), ctypes.byref(self.handle), message)
        if status == _BAD_WEIGHTS:
            raise PackageError(str(_error(message)).replace("the weights in memory", contents.place))
        if status:
            raise _error(message)
        when_collected(self, _destroy, self.library, self.handle, contents, lender)
        if self.library.interrupts:
            self.library.function("set_interrupt", None)(self.handle, self.library.interrupts.should_stop, None)

    def ask(self, name: str, result: Any) -> Any:
        return self.library.function(name, result)(self.handle)

    def profile(self, *arguments: Any) -> tuple[int, dict[int, list[LaunchTime]]]:
        """Runs once. Gives the variant that ran, and its launches by the position of their kernel."""
        variants, variant = [entry["kernels"] for entry in self.contents.manifest["variants"]], c_size_t()
        if not self.library.has("profile_launches"):
            # Release 1 times whole kernels, and counts no tasks.
            timings = (Timing * max(map(len, variants)))()
            self.library.call("profile", self.handle, *arguments, timings, ctypes.byref(variant))
            return variant.value, {kernel: [LaunchTime(timing.seconds, None)] for kernel, timing in enumerate(timings)}
        count = c_size_t(max(sum(kernel["launches"] for kernel in kernels) for kernels in variants))
        launches = (LaunchTiming * count.value)()
        self.library.call("profile_launches", self.handle, *arguments, launches, *map(ctypes.byref, (count, variant)))
        by_kernel: dict[int, list[LaunchTime]] = {}
        for launch in launches[: count.value]:
            by_kernel.setdefault(launch.kernel, []).append(LaunchTime(launch.seconds, launch.tasks))
        return variant.value, by_kernel

    def binaries(self) -> bytes:
        start, size = c_void_p(), c_size_t()
        self.library.call("binaries", self.handle, ctypes.byref(start), ctypes.byref(size))
        try:
            return ctypes.string_at(start, size.value)
        finally:
            self.library.free(start)


def _destroy(library: Library, handle: c_void_p, *_still_needed: object) -> None:
    library.function("destroy", None)(handle)
