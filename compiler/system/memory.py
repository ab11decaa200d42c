"""Tells a lack of memory from a bug. The command uses this before NumPy is loaded, so it needs no library."""

import os
import re
import resource
from dataclasses import dataclass
from pathlib import Path

_LIMITS = {resource.RLIMIT_AS: ("ulimit -v", "VmPeak"), resource.RLIMIT_DATA: ("ulimit -d", "VmData")}
"""The command that sets each, and the line of /proc/self/status that counts against it."""
_LIBRARY_BYTES, _THREAD_BYTES = 768 << 20, 96 << 20
"""What native code may ask for at once: the largest library, and a stack and a heap for each core's thread."""


@dataclass(frozen=True)
class MemoryLimit:
    command: str
    bytes: int
    used: int
    """By this process."""

    def is_near(self, used_elsewhere: int = 0) -> bool:
        """Whether native code may have been refused memory, here or in a copy of this process that used more.

        Such code seldom says so: a library fails to load, a thread to start, or the process aborts.
        """
        return self.bytes - self.used - used_elsewhere < _LIBRARY_BYTES + _THREAD_BYTES * len(os.sched_getaffinity(0))

    def blame(self, symptom: str) -> str:
        return (
            f"out of memory, it seems, under `{self.command}` of {self.bytes >> 20} MiB; raise that limit ({symptom})"
        )


def tightest_limit() -> MemoryLimit | None:
    limits = []
    for kind, (command, counter) in _LIMITS.items():
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            (kibibytes,) = re.findall(rb"^%b:\s*(\d+)" % counter.encode(), Path("/proc/self/status").read_bytes(), re.M)
            limits.append(MemoryLimit(command, allowed, int(kibibytes) << 10))
    return min(limits, key=lambda limit: limit.bytes - limit.used, default=None)


def shortage(error: BaseException) -> str | None:
    """The message for an unexpected error, if a lack of memory is its likely cause."""
    symptom = f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ").rpartition("\n")[2]
    if (limit := tightest_limit()) and limit.is_near():
        return limit.blame(symptom)
    return "out of memory; try smaller shapes" if isinstance(error, MemoryError) else None
