"""What a process that has just started, or been forked, must see to. This needs no library."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1


def open_standard_streams() -> None:
    """Put /dev/null in place of those that are closed. The next file opened would otherwise receive their text."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def end_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
