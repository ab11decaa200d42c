"""Runs a function in a copy of this process, so that a crash in native code ends only the copy."""

import contextlib
import ctypes
import fcntl
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

from sketchfuse.runtime.measuring import ending

from .children import end_with_parent, open_standard_streams

Result = TypeVar("Result")
Report = Callable[..., None]


class ChildEnded(Exception):
    """The child gave no result. `status` is its exit status, or minus the signal that ended it."""

    def __init__(self, status: int) -> None:
        super().__init__(ending(status))
        self.status = status


def in_child(
    work: Callable[[Report], Result], report: Report | None = None, patience: float = 0, quiet: bool = False
) -> Result:
    """What `work` returns, which must pickle. The calls that it makes to its argument reach `report` here.

    With `patience`, the child has that many seconds. A `quiet` one has no standard error. It ends with this process.
    """
    # The program that we are part of may ignore SIGCHLD, or reap every child in a handler, and the status is then
    # lost. So a watcher stands between, and sends it.
    (messages, message_writer), (statuses, status_writer) = Pipe(duplex=False), Pipe(duplex=False)
    parent = os.getpid()
    if not (watcher := os.fork()):
        messages.close()
        statuses.close()
        _watch(parent, lambda writer: _serve(work, writer, patience, quiet), message_writer, status_writer)
    try:
        message_writer.close()
        status_writer.close()
        while (message := _next(messages)) is not None:
            is_result, content = message
            if is_result:
                result: Result = content
                return result
            if report:
                report(*content)
        outcome = _next(statuses)
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.kill(watcher, signal.SIGKILL)
        raise
    finally:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(watcher, 0)
        messages.close()
        statuses.close()
    if isinstance(outcome, OSError):
        raise outcome
    if outcome == -signal.SIGINT:
        raise KeyboardInterrupt
    raise ChildEnded(-signal.SIGKILL if outcome is None else outcome)


def _next(reader: Connection) -> Any:
    try:
        return reader.recv()
    except (EOFError, OSError):
        return None


def _watch(parent: int, serve: Callable[[Connection], None], messages: Connection, statuses: Connection) -> NoReturn:
    """Serves in a child, and sends that child's status, or why there could be no child."""
    try:
        end_with_parent(parent)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        messages, statuses, watcher = _above_standard_streams(messages), _above_standard_streams(statuses), os.getpid()
        try:
            child = os.fork()
        except OSError as error:
            statuses.send(error)
            raise
        if child:
            statuses.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            end_with_parent(watcher)
            serve(messages)
    finally:
        os._exit(1)  # The child's status counts only if no result arrived.


def _above_standard_streams(writer: Connection) -> Connection:
    """If standard error was closed, the pipe may have taken its number."""
    with writer:
        return Connection(fcntl.fcntl(writer, fcntl.F_DUPFD_CLOEXEC, 3), readable=False)


def _serve(work: Callable[[Report], Any], writer: Connection, patience: float, quiet: bool) -> None:
    for number in (signal.SIGINT, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, patience)
    # LLVM calls exit() on a fatal error, and libraries would then wait for threads that the copy does not have.
    system = ctypes.CDLL(None)
    system["__cxa_atexit"](system["_exit"], ctypes.c_void_p(1), None)
    open_standard_streams()
    if quiet:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    # Another thread, such as the progress bar's, may have held the lock of these.
    sys.stdout = sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    writer.send((True, work(lambda *arguments: writer.send((False, arguments)))))
