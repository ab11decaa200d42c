"""Runs a program and learns how it ended, whatever this process does about its children."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

# The program that we are part of may ignore SIGCHLD, or reap every child in a handler. `subprocess` then reports
# success for any failure, and a compiler that inherits the setting cannot wait for its own children. So a process of
# our own stands between, and prints the status.
_WAITER = """
import signal, subprocess, sys
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
try:
    print(subprocess.call(sys.argv[1:], stdout=sys.stderr))
except OSError as error:
    sys.exit(error.strerror)
"""


def run_program(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> tuple[int, str]:
    """The exit status, and all that the program printed. Raises `OSError` if it cannot be run."""
    waiter = subprocess.run(
        [sys.executable, "-S", "-P", "-c", _WAITER, *command],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    printed = waiter.stderr.decode(errors="replace").strip()
    if not waiter.stdout:
        raise OSError(printed.rpartition("\n")[2] or "it was killed")
    return int(waiter.stdout), printed
