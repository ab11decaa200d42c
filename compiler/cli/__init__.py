"""The `sketchfuse` command. docs/cli.md describes it.

Loading the commands takes a while and may run out of memory, so it waits until `main` is ready for both.
"""

import gc
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from ..system.memory import shortage
from .process import BUG, INTERRUPTED, USER_AT_FAULT, Interrupts, flush_results, notify, prepare_process, watched


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """With `arguments`, the process is the caller's, and its signals and streams are left alone."""
    interrupts = Interrupts()
    if arguments is not None:
        sys.exit(_status(arguments, interrupts))
    interrupts.install()
    prepare_process()
    status = watched(lambda: _status(None, interrupts))
    flush_results()
    gc.freeze()  # Python would search all of TVM for cycles, several times over, as it exits.
    sys.exit(status)


def _status(arguments: Sequence[str] | None, interrupts: Interrupts) -> int:
    try:
        from .commands import run_command

        with interrupts.raised():
            return run_command(arguments)
    except SystemExit:
        raise
    except BaseException as error:  # A panic in a library written in Rust is no `Exception`.
        if interrupts.arrived or isinstance(error, KeyboardInterrupt):
            notify("Interrupted.")
            return INTERRUPTED
        if message := shortage(error):
            notify(f"error: {message}")
            return USER_AT_FAULT
        notify(f"{traceback.format_exc()}\nThis is a bug in sketchfuse. Please report it, with the text above.")
        return BUG


def __getattr__(name: str) -> Any:
    if name != "sketchfuse":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .commands import sketchfuse

    return sketchfuse
