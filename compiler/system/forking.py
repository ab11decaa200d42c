"""Runs functions in copies of this process: to use every core, and so that a crash in native code ends only a copy."""

import contextlib
import ctypes
import fcntl
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn, TypeVar

from sketchfuse.runtime.measuring import ending

from .blas import use_one_blas_thread
from .children import end_with_parent, open_standard_streams

Result = TypeVar("Result")
Report = Callable[[object], None]
"""Sends a message from a child to its parent."""

_TICKET_BYTES = 8


class ChildEnded(Exception):
    """The child gave no result. `status` is its exit status, or minus the signal that ended it."""

    def __init__(self, status: int, task: int | None = None) -> None:
        super().__init__(ending(status))
        self.status = status
        self.task = task
        """Which of `share_out`'s tasks it was at."""


class _Started(NamedTuple):
    task: int


class _Finished(NamedTuple):
    task: int
    result: Any


class _Returned(NamedTuple):
    """A child's last message."""

    result: Any


def in_child(work: Callable[[], Result], patience: float = 0, quiet: bool = False) -> Result:
    """What `work` returns, which must pickle.

    With `patience`, the child has that many seconds. A `quiet` one has no standard error. It ends with this process.
    """
    with contextlib.closing(_Child(lambda _: work(), patience, quiet)) as child:
        result: Result = child.result()
        return result


def share_out(work: Callable[[int], Result], tasks: int, workers: int, deliver: Callable[[int, Result], None]) -> None:
    """Calls `work` in children for each number below `tasks`, and `deliver` here with each result as it comes.

    A child takes the next task when it is free. If one dies, or `deliver` raises, all are stopped.
    """
    # The pipe holds one ticket, the next task's number. Whoever takes it puts the following one back.
    taking, returning = _pipe()

    def put_ticket(task: int) -> None:
        os.write(returning.fileno(), task.to_bytes(_TICKET_BYTES))

    def serve(report: Report) -> None:
        while True:
            task = int.from_bytes(os.read(taking.fileno(), _TICKET_BYTES))
            put_ticket(task + 1)
            if task >= tasks:
                return
            report(_Started(task))
            report(_Finished(task, work(task)))

    with taking, returning, contextlib.ExitStack() as stack:
        put_ticket(0)
        current: dict[Any, int | None] = {}  # Each child's task, or None between two.
        for _ in range(min(workers, tasks)):
            try:
                current[stack.enter_context(contextlib.closing(_Child(serve)))] = None
            except OSError:
                if not current:
                    raise
                break  # Those that the system allowed do it all.
        left = tasks
        while left:
            ready: list[Any] = wait(list(current))
            for child in ready:
                try:
                    message = child.receive()
                except ChildEnded as end:
                    raise ChildEnded(end.status, current[child]) from None
                match message:
                    case _Returned():
                        del current[child]
                    case _Started(task):
                        current[child] = task
                    case _Finished(task, result):
                        current[child], left = None, left - 1
                        deliver(task, result)


@contextlib.contextmanager
def ahead(work: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Starts `work` in a child, and yields a function that waits for its result.

    If the child fails in any way, that function does the work itself, so an error comes up as if there were no child.
    The end of the block stops the child, and any program that it runs.
    """

    def serve(_: Report) -> Result:
        use_one_blas_thread()
        return work()

    try:
        child = _Child(serve, quiet=True, own_group=True)
    except OSError:
        child = None

    def result() -> Result:
        if child:
            with contextlib.suppress(ChildEnded, OSError), contextlib.closing(child):
                done: Result = child.result()
                return done
        return work()

    try:
        yield result
    finally:
        if child:
            child.close()


class _Child:
    # The program that we are part of may ignore SIGCHLD, or reap every child in a handler, and the status is then
    # lost. So a watcher stands between, and sends it.

    def __init__(
        self, work: Callable[[Report], Any], patience: float = 0, quiet: bool = False, own_group: bool = False
    ) -> None:
        (self._messages, messages), (self._statuses, statuses) = _pipe(), _pipe()
        self._watcher, self._own_group, self._is_running = 0, own_group, True
        parent = os.getpid()
        try:
            # In a copy that has only just begun, Ctrl-C would unwind the caller's stack a second time.
            with messages, statuses, _interrupts_blocked():
                self._watcher = os.fork()
                if own_group:
                    # Both sides do this, since either may run first.
                    with contextlib.suppress(OSError):
                        os.setpgid(self._watcher, 0)
                if not self._watcher:
                    _watch(parent, lambda: _serve(work, messages, patience, quiet), statuses)
        except BaseException:
            self.close()
            raise

    def fileno(self) -> int:
        return self._messages.fileno()

    def receive(self) -> object:
        """The next report, or the `_Returned`."""
        if (message := _next(self._messages)) is not None:
            self._is_running = not isinstance(message, _Returned)
            return message
        outcome = _next(self._statuses)
        self._is_running = self._own_group  # A program that the child ran may have outlived it.
        if isinstance(outcome, OSError):
            raise outcome
        if outcome == -signal.SIGINT:
            raise KeyboardInterrupt
        raise ChildEnded(-signal.SIGKILL if outcome is None else outcome)

    def result(self) -> Any:
        while True:
            if isinstance(message := self.receive(), _Returned):
                return message.result

    def close(self) -> None:
        watcher, self._watcher = self._watcher, 0
        if watcher:
            if self._is_running:
                with contextlib.suppress(ProcessLookupError):
                    (os.killpg if self._own_group else os.kill)(watcher, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(watcher, 0)
        self._messages.close()
        self._statuses.close()


@contextlib.contextmanager
def _interrupts_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _pipe() -> tuple[Connection, Connection]:
    """Its ends lie above the standard streams. If one of those is closed, its text must not arrive here."""
    ends = os.pipe()
    try:
        reader, writer = (fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3) for end in ends)
    finally:
        for end in ends:
            os.close(end)
    return Connection(reader, writable=False), Connection(writer, readable=False)


def _next(reader: Connection) -> Any:
    try:
        return reader.recv()
    except (EOFError, OSError):
        return None


def _watch(parent: int, serve: Callable[[], None], statuses: Connection) -> NoReturn:
    """Serves in a child, and sends that child's status, or why there could be no child."""
    try:
        end_with_parent(parent)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        # Collecting what was inherited would copy its pages, and run the caller's finalisers a second time.
        gc.freeze()
        watcher = os.getpid()
        try:
            child = os.fork()
        except OSError as error:
            statuses.send(error)
            raise
        if child:
            statuses.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            end_with_parent(watcher)
            serve()
    finally:
        os._exit(1)  # The child's status counts only if no result arrived.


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
    writer.send(_Returned(work(writer.send)))
