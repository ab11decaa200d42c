"""The command's own process: its standard error, signals and exit statuses. This needs no library."""

import faulthandler
import gc
import math
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..system.children import end_with_parent, open_standard_streams
from ..system.memory import tightest_limit

USER_AT_FAULT = 2
BUG = 70
INTERRUPTED = 130
_STANDARD_OUTPUT, _STANDARD_ERROR = 1, 2
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000
"""Imports and planning make many objects and few cycles. Python's default of 700 spends a tenth of their time."""
_ECHO_SECONDS = 0.5
"""One Ctrl-C can arrive twice, from the terminal and from a parent. The second must not stop the tidying up."""


def printable(text: str) -> str:
    """With control characters, which a terminal would obey, spelled out."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)


def notify(text: str) -> None:
    """Write a line to standard error. The work goes on even if nobody can read it."""
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        _discard(_STANDARD_ERROR)


def flush_results() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        _discard(_STANDARD_OUTPUT)  # The write that left this text has reported the error.


def _discard(descriptor: int) -> None:
    """Python would try the buffered text again as it exits, and change the status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def prepare_process() -> None:
    """Undo what a parent may have left to this process."""
    open_standard_streams()
    sys.stdout = sys.stdout or os.fdopen(_STANDARD_OUTPUT, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(_STANDARD_ERROR, "w", errors="backslashreplace", closefd=False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no child's status can be had.
    faulthandler.enable(_STANDARD_ERROR)  # A crash in native code would otherwise leave nothing to report.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)


class Interrupts:
    """Ctrl-C. A library that is loading may turn `KeyboardInterrupt` into another error, or print it and go on."""

    def __init__(self) -> None:
        self.arrived = self._raises = False
        self._latest = -math.inf

    def install(self) -> None:
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._handle)
            sys.unraisablehook = self._raise_again

    @contextmanager
    def raised(self) -> Iterator[None]:
        """Within, there may be files to remove. Outside, Ctrl-C ends the process at once."""
        self._raises = True
        try:
            yield
        finally:
            self._raises = False

    def _handle(self, *_: object) -> None:
        if time.monotonic() < self._latest + _ECHO_SECONDS:
            return
        self.arrived, self._latest = True, time.monotonic()
        if self._raises:
            raise KeyboardInterrupt
        try:
            os.write(_STANDARD_ERROR, b"Interrupted.\n")
        finally:
            os._exit(INTERRUPTED)

    def _raise_again(self, unraisable: Any) -> None:
        """Python drops an exception that comes up in a finaliser, and each import runs one."""
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            self._latest = -math.inf
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            sys.__unraisablehook__(unraisable)


def watched(work: Callable[[], int]) -> int:
    """The exit status that `work` gives. Under a limit on memory it runs in a child, which libraries may end."""
    if (limit := tightest_limit()) is None:
        return work()
    # OpenBLAS would reserve memory for each core, and raises SIGINT if it cannot start a thread.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    has_finished, parent = mmap.mmap(-1, 1), os.getpid()
    if not (child := os.fork()):
        end_with_parent(parent)
        try:
            return work()
        except MemoryError:
            os._exit(1)  # Even the report of an error found no memory.
        finally:
            has_finished[0] = True
    was_interrupted = False

    def pass_on(number: int, _: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        with suppress(ProcessLookupError):
            os.kill(child, number)

    signal.signal(signal.SIGINT, pass_on)
    _, ending, usage = os.wait4(child, 0)
    status = os.waitstatus_to_exitcode(ending)
    if has_finished[0] or was_interrupted or not limit.is_near(usage.ru_maxrss << 10):
        return status if status >= 0 else 128 - status
    symptom = signal.strsignal(-status) if status < 0 else f"a library ended the process with status {status}"
    notify(f"error: {limit.blame(str(symptom))}")
    return USER_AT_FAULT
